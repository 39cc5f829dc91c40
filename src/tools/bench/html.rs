//! Writes the report as one HTML page, which holds its charts and loads nothing.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::{Chart, Line};
use super::rate::Rate;
use super::report::Report;
use super::search::{SearchReport, Step};
use super::stats::Latency;
use super::timeline::{Interval, IntervalLatency};
use super::{Comparison, Runs};

const STYLE: &str = "body{font:15px system-ui,sans-serif;max-width:62em;margin:2em auto;padding:0 1em}\
                     pre{background:#f4f4f4;padding:1em;white-space:pre-wrap}svg{max-width:100%;height:auto}";

/// Returns the page for the repeats of one workload.
pub fn runs_page(reports: &[Report]) -> String {
    page(html! {
        @if reports.len() > 1 {
            h2 { "All runs" }
            pre { (Comparison::new(&[Runs::of("median (range)", reports)])) }
        }
        @for (index, report) in reports.iter().enumerate() {
            h2 { "Run " (index + 1) }
            pre { (report) }
            (run_details(report))
        }
    })
}

/// Returns the page for a search, with the details of its best run.
pub fn search_page(search: &SearchReport) -> String {
    let best = search.best_step();
    let (x_label, divisor) = match best.rate {
        Rate::Records(_) => ("records/s", 1.0),
        Rate::Bytes(_) => ("MB/s", 1e6),
    };
    let line = |name: String, latency_ms: &dyn Fn(&Step) -> f64| Line {
        name,
        points: (search.steps.iter())
            .map(|step| (step.rate.amount() as f64 / divisor, latency_ms(step)))
            .collect(),
    };
    let curve = Chart::of_latency(
        x_label,
        vec![
            line(format!("p{}", search.percentile), &|step| step.latency_ms),
            line("p50".to_owned(), &|step| {
                step.deciding_run().latency_ms(search.latency, 50.0)
            }),
            line("limit".to_owned(), &|_| search.limit_ms),
        ],
    );
    page(html! {
        pre { (search) }
        (section("Latency by rate", &curve))
        h2 { "The run at " (best.rate) }
        (run_details(best.deciding_run()))
    })
}

fn page(body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                title { "raudal bench" }
                style { (PreEscaped(STYLE)) }
            }
            body { h1 { "raudal bench" } (body) }
        }
    };
    page.into_string()
}

fn section(title: &str, chart: &Chart) -> Markup {
    html! {
        h3 { (title) }
        @match chart.to_svg() {
            Some(svg) => (PreEscaped(svg)),
            None => p { "Nothing was measured." },
        }
    }
}

fn run_details(report: &Report) -> Markup {
    let conditions = serde_json::json!({
        "started_at": report.started_at,
        "inputs": report.inputs,
        "cluster": report.cluster,
    });
    html! {
        (section("Throughput over time", &throughput_over_time(report)))
        (section("Latency over time", &latency_over_time(report)))
        (section("Latency by percentile", &latency_by_percentile(report)))
        details { summary { "Inputs and settings" } pre { (format!("{conditions:#}")) } }
    }
}

fn over_time(report: &Report, name: String, value: impl Fn(&Interval) -> Option<f64>) -> Line {
    let point = |interval: &Interval| Some((interval.end_s, value(interval)?));
    Line {
        name,
        points: report.timeline.iter().filter_map(point).collect(),
    }
}

fn throughput_over_time(report: &Report) -> Chart {
    let produced = over_time(report, "produced".to_owned(), |interval| {
        report.produced.as_ref().map(|_| interval.produced_mb_per_s)
    });
    let consumed = over_time(report, "consumed".to_owned(), |interval| {
        report.consumed.as_ref().map(|_| interval.consumed_mb_per_s)
    });
    Chart::linear("seconds", "MB/s", vec![produced, consumed])
}

/// Charts the latency that says most about the workload.
fn latency_over_time(report: &Report) -> Chart {
    let kind = match (&report.produced, &report.consumed) {
        (Some(_), Some(_)) => Latency::EndToEnd,
        (Some(_), None) => Latency::Ack,
        (None, _) => Latency::Fetch,
    };
    let line = |name: &str, read_us: fn(&IntervalLatency) -> f64| {
        over_time(report, format!("{} {name}", kind.name()), |interval| {
            Some(read_us(interval.latency_us.get(kind.name())?) / 1e3)
        })
    };
    let lines = vec![
        line("p50", |latency| latency.p50),
        line("p99", |latency| latency.p99),
        line("max", |latency| latency.max),
    ];
    Chart::of_latency("seconds", lines)
}

fn latency_by_percentile(report: &Report) -> Chart {
    // The axis counts the nines in the percentile, so that the tail gets as much room as the rest.
    let point =
        |&(percentile, latency_us): &(f64, f64)| (-(1.0 - percentile / 100.0).log10(), latency_us / 1e3);
    let lines = report.latency_us.iter().map(|(&name, percentiles)| Line {
        name: name.to_owned(),
        points: percentiles.curve.iter().map(point).collect(),
    });
    Chart {
        format_x: |nines| format!("{}", (1e4 - 1e4 * 0.1f64.powf(*nines)).round() / 100.0),
        ..Chart::of_latency("percentile", lines.collect())
    }
}
