//! Summarises repeated runs by their median and range, and compares saved runs with each other.
//!
//! It works on the runs' JSON, so that it can read files from any release that has the figures.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::{BenchError, Report, Result};
use crate::util::text::printable;
use crate::util::words::count;

/// A figure that is compared.
struct FigureSource {
    name: &'static str,
    /// The figure's place in a run's JSON.
    pointer: &'static str,
    /// The factor that turns the JSON's unit into the name's.
    scale: f64,
}

const fn figure(name: &'static str, pointer: &'static str, scale: f64) -> FigureSource {
    FigureSource { name, pointer, scale }
}

const FIGURES: [FigureSource; 15] = [
    figure("produced MB/s", "/produced/mb_per_s", 1.0),
    figure("produced records/s", "/produced/records_per_s", 1.0),
    figure("consumed MB/s", "/consumed/mb_per_s", 1.0),
    figure("consumed records/s", "/consumed/records_per_s", 1.0),
    figure("broker CPU µs per record", "/broker/cpu_us_per_record", 1.0),
    figure("broker CPU s per GiB", "/broker/cpu_s_per_gib", 1.0),
    figure("ack p50 ms", "/latency_us/ack/p50", 1e-3),
    figure("ack p99 ms", "/latency_us/ack/p99", 1e-3),
    figure("ack p99.9 ms", "/latency_us/ack/p99_9", 1e-3),
    figure("e2e p50 ms", "/latency_us/e2e/p50", 1e-3),
    figure("e2e p99 ms", "/latency_us/e2e/p99", 1e-3),
    figure("e2e p99.9 ms", "/latency_us/e2e/p99_9", 1e-3),
    figure("fetch p50 ms", "/latency_us/fetch/p50", 1e-3),
    figure("fetch p99 ms", "/latency_us/fetch/p99", 1e-3),
    figure("fetch p99.9 ms", "/latency_us/fetch/p99_9", 1e-3),
];

/// The objects in a run's JSON that say what was measured, each with the prefix for its entries' names.
const CONDITIONS: [(&str, &str); 3] = [
    ("/inputs", ""),
    ("/cluster/broker_settings", "broker "),
    ("/cluster/topic_settings", "topic "),
];
/// A longer text is cut off in the table.
const MAX_CELL_CHARS: usize = 100;

/// The runs of one file or of one command.
pub struct Runs {
    name: String,
    runs: Vec<Value>,
}

impl Runs {
    pub fn of(name: &str, reports: &[Report]) -> Self {
        let to_json = |report| serde_json::to_value(report).expect("a report has only string keys");
        Self {
            name: name.to_owned(),
            runs: reports.iter().map(to_json).collect(),
        }
    }

    /// Reads a file with one run's JSON after another, or with an array of them.
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let invalid =
            |problem: &dyn fmt::Display| BenchError::Settings(format!("cannot compare {name}: {problem}"));
        let bytes = std::fs::read(path).map_err(|error| invalid(&error))?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            return Err(invalid(&"it is not UTF-8"));
        }
        let mut runs = Vec::new();
        for value in serde_json::Deserializer::from_str(&text).into_iter() {
            let not_json = |error| invalid(&format_args!("it is not the output of `bench --json`: {error}"));
            match value.map_err(not_json)? {
                Value::Array(values) => runs.extend(values),
                value => runs.push(value),
            }
        }
        if runs.iter().any(|run| run.get("steps").is_some()) {
            return Err(invalid(
                &"it holds a search, and only runs at one rate can be compared",
            ));
        }
        if runs.is_empty() || runs.iter().any(|run| run.get("duration_s").is_none()) {
            return Err(invalid(&"it is not the output of `bench --json`"));
        }
        Ok(Self { name, runs })
    }

    fn spread(&self, source: &FigureSource) -> Option<Spread> {
        let read = |run: &Value| Some(run.pointer(source.pointer)?.as_f64()? * source.scale);
        let mut values: Vec<f64> = self.runs.iter().filter_map(read).collect();
        values.sort_by(f64::total_cmp);
        Some(Spread {
            min: *values.first()?,
            median: (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0,
            max: *values.last()?,
            runs: values.len(),
        })
    }

    /// Returns each input and setting, with every value that it had in these runs.
    fn conditions(&self) -> BTreeMap<String, BTreeSet<String>> {
        let mut conditions = BTreeMap::<_, BTreeSet<_>>::new();
        for run in &self.runs {
            let entries = CONDITIONS.iter().flat_map(|&(pointer, prefix)| {
                let object = run.pointer(pointer).and_then(Value::as_object);
                object
                    .into_iter()
                    .flatten()
                    .map(move |(name, value)| (format!("{prefix}{name}"), value))
            });
            let version = run
                .pointer("/cluster/version")
                .map(|version| ("version".to_owned(), version));
            for (name, value) in entries.chain(version) {
                let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                conditions.entry(name).or_default().insert(text);
            }
        }
        conditions
    }

    fn missed_rate_count(&self) -> usize {
        let has_missed = |run: &&Value| run.pointer("/rate/held") == Some(&Value::Bool(false));
        self.runs.iter().filter(has_missed).count()
    }
}

/// One figure over the runs of one file.
#[derive(Clone, Copy, Serialize)]
struct Spread {
    median: f64,
    min: f64,
    max: f64,
    runs: usize,
}

/// One figure of one file, beside the same figure of the first file.
#[derive(Serialize)]
struct Cell {
    #[serde(flatten)]
    spread: Spread,
    /// The median divided by the first file's.
    ratio: Option<f64>,
    /// Whether the two ranges overlap, so that the difference may be noise.
    overlaps: bool,
}

#[derive(Serialize)]
struct Figure {
    name: &'static str,
    /// A cell for each file, or `None` if its runs lack the figure.
    by_file: Vec<Option<Cell>>,
}

#[derive(Serialize)]
struct FileSummary {
    name: String,
    runs: usize,
    missed_rate: usize,
}

/// The figures of several files side by side. The field names are the keys of the JSON output.
#[derive(Serialize)]
pub struct Comparison {
    files: Vec<FileSummary>,
    figures: Vec<Figure>,
    /// The inputs and settings that have different values, with those values for each file. A setting that only some
    /// of the brokers have is left out.
    differences: BTreeMap<String, Vec<BTreeSet<String>>>,
}

impl Comparison {
    /// Compares each of `files` with the first. There must be at least one.
    pub fn new(files: &[Runs]) -> Self {
        let figure = |source: &FigureSource| {
            let base = files[0].spread(source);
            let cell = |(index, runs): (usize, &Runs)| {
                let spread = runs.spread(source)?;
                let base = base.filter(|base| index > 0 && base.median > 0.0);
                Some(Cell {
                    spread,
                    ratio: base.map(|base| spread.median / base.median),
                    overlaps: base.is_some_and(|base| base.min <= spread.max && spread.min <= base.max),
                })
            };
            let by_file: Vec<_> = files.iter().enumerate().map(cell).collect();
            by_file.iter().any(Option::is_some).then_some(Figure {
                name: source.name,
                by_file,
            })
        };
        let conditions: Vec<_> = files.iter().map(Runs::conditions).collect();
        let difference = |name: &String| {
            let values = conditions.iter().map(|of_file| of_file.get(name).cloned());
            let values: Vec<_> = values.collect::<Option<_>>()?;
            let differs = values.iter().flatten().collect::<BTreeSet<_>>().len() > 1;
            differs.then(|| (name.clone(), values))
        };
        let summary = |runs: &Runs| FileSummary {
            name: runs.name.clone(),
            runs: runs.runs.len(),
            missed_rate: runs.missed_rate_count(),
        };
        Self {
            files: files.iter().map(summary).collect(),
            figures: FIGURES.iter().filter_map(figure).collect(),
            differences: conditions[0].keys().filter_map(difference).collect(),
        }
    }
}

/// Formats a figure with three significant digits, or as a whole number if it has more.
fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0]
        .iter()
        .take_while(|&&bound| value < bound)
        .count();
    format!("{value:.decimals$}")
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Spread {
            median,
            min,
            max,
            runs,
        } = self.spread;
        write!(f, "{}", rounded(median))?;
        if runs > 1 {
            write!(f, " ({} to {})", rounded(min), rounded(max))?;
        }
        match self.ratio {
            Some(ratio) => write!(f, "  {ratio:.2}×{}", if self.overlaps { " ~" } else { "" }),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |name: &str, cells: Vec<String>| [vec![name.to_owned()], cells].concat();
        let heading = |file: &FileSummary| format!("{}, {}", file.name, count(file.runs, "run"));
        let mut rows = vec![row("", self.files.iter().map(heading).collect())];
        if self.files.iter().any(|file| file.missed_rate > 0) {
            let missed = self.files.iter().map(|file| count(file.missed_rate, "run"));
            rows.push(row("missed --rate", missed.collect()));
        }
        for Figure { name, by_file } in &self.figures {
            let text = |cell: &Option<Cell>| cell.as_ref().map_or("-".to_owned(), Cell::to_string);
            rows.push(row(name, by_file.iter().map(text).collect()));
        }
        for (name, by_file) in &self.differences {
            let text = |values: &BTreeSet<String>| Vec::from_iter(values.iter().cloned()).join(" or ");
            rows.push(row(name, by_file.iter().map(text).collect()));
        }
        // The names and values come from files and from brokers, so they could hold control characters.
        let shown = |text: &String| String::from_iter(printable(text).chars().take(MAX_CELL_CHARS));
        let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(shown).collect()).collect();
        let width = |column: usize| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        };
        let widths: Vec<_> = (0..=self.files.len()).map(width).collect();
        for row in &rows {
            let cells = row
                .iter()
                .zip(&widths)
                .map(|(text, &width)| format!("{text:width$}"));
            writeln!(f, "{}", Vec::from_iter(cells).join("   ").trim_end())?;
        }
        let mut cells = self
            .figures
            .iter()
            .flat_map(|figure| figure.by_file.iter().flatten());
        if cells.any(|cell| cell.overlaps) {
            writeln!(
                f,
                "\n~ The range overlaps the first file's, so the difference may be noise."
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn runs(name: &str, acks: i16, rates: &[f64]) -> Runs {
        let run = |rate| json!({"produced": {"mb_per_s": rate}, "inputs": {"acks": acks, "partitions": 4}});
        Runs {
            name: name.to_owned(),
            runs: rates.iter().map(run).collect(),
        }
    }

    #[test]
    fn a_comparison_shows_medians_ranges_ratios_and_what_differs() {
        let files = [
            runs("a", -1, &[120.0, 90.0, 100.0]),
            runs("b", -1, &[110.0, 130.0]),
            runs("c", 1, &[250.0]),
        ];
        let text = Comparison::new(&files).to_string();
        let lines: Vec<_> = text
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()).join(" "))
            .collect();
        assert_eq!(
            lines[..4],
            [
                "a, 3 runs b, 2 runs c, 1 run",
                "produced MB/s 100 (90.0 to 120) 120 (110 to 130) 1.20× ~ 250 2.50×",
                "acks -1 -1 1",
                "",
            ]
        );
    }
}
