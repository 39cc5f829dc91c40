//! Draws a line chart as SVG.

use std::error::Error;

use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

const SIZE: (u32, u32) = (900, 320);
/// These colours of Okabe and Ito's palette can be told apart with any kind of colour blindness.
const COLORS: [RGBColor; 4] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
];
/// A logarithmic axis cannot reach zero, so shorter latencies are drawn as this many milliseconds.
const SHORTEST_LATENCY_MS: f64 = 0.01;

pub struct Line {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub struct Chart {
    pub x_label: &'static str,
    pub format_x: fn(&f64) -> String,
    pub y_label: &'static str,
    pub has_logarithmic_y: bool,
    pub lines: Vec<Line>,
}

/// Formats an axis label without the digits that rounding errors add.
fn format_number(number: &f64) -> String {
    ((number * 1e3).round() / 1e3).to_string()
}

impl Chart {
    pub fn linear(x_label: &'static str, y_label: &'static str, mut lines: Vec<Line>) -> Self {
        lines.retain(|line| !line.points.is_empty());
        Self {
            x_label,
            format_x: format_number,
            y_label,
            has_logarithmic_y: false,
            lines,
        }
    }

    /// Returns a chart of milliseconds on a logarithmic axis.
    pub fn of_latency(x_label: &'static str, mut lines: Vec<Line>) -> Self {
        for line in &mut lines {
            line.points.retain(|(_, ms)| ms.is_finite());
            line.points
                .iter_mut()
                .for_each(|(_, ms)| *ms = ms.max(SHORTEST_LATENCY_MS));
        }
        Self {
            has_logarithmic_y: true,
            ..Self::linear(x_label, "ms", lines)
        }
    }

    /// Returns the chart as an `<svg>` element, or `None` if there is nothing to draw.
    pub fn to_svg(&self) -> Option<String> {
        let heights = || self.points().map(|(_, y)| y);
        let highest = heights().reduce(f64::max).filter(|&highest| highest > 0.0)?;
        let mut svg = String::new();
        let drawn = if self.has_logarithmic_y {
            let lowest = heights().fold(highest, f64::min);
            // The space above the lines is for the legend.
            self.draw(&mut svg, (lowest / 1.5..highest * 3.0).log_scale())
        } else {
            self.draw(&mut svg, 0.0..highest * 1.25)
        };
        drawn.expect("drawing into a string cannot fail");
        Some(svg)
    }

    fn points(&self) -> impl Iterator<Item = (f64, f64)> {
        self.lines.iter().flat_map(|line| line.points.iter().copied())
    }

    fn draw<Y>(&self, svg: &mut String, y_axis: Y) -> Result<(), Box<dyn Error>>
    where
        Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
        let last_x = self.points().map(|(x, _)| x).fold(0.0, f64::max);
        let mut chart = ChartBuilder::on(&area)
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..last_x, y_axis)?;
        chart
            .configure_mesh()
            .x_desc(self.x_label)
            .y_desc(self.y_label)
            .x_label_formatter(&self.format_x)
            .y_label_formatter(&format_number)
            .label_style(("sans-serif", 16))
            .light_line_style(TRANSPARENT)
            .draw()?;
        for (line, color) in self.lines.iter().zip(COLORS.into_iter().cycle()) {
            let style = color.stroke_width(2);
            chart
                .draw_series(LineSeries::new(line.points.iter().copied(), style).point_size(1))?
                .label(&line.name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 16))
            .background_style(WHITE.mix(0.8))
            .draw()?;
        Ok(area.present()?)
    }
}
