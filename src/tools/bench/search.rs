//! Finds the highest rate at which a cluster holds a latency, by running at one rate after another.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::limit::Limit;
use super::rate::Rate;
use super::report::Report;
use super::stats::Latency;
use super::{BenchError, Result, Search, Workload};

const FIRST_RATE: Rate = Rate::Bytes(10_000_000);
/// The default `linger.ms` of Kafka's Java producer.
const DEFAULT_LINGER: Duration = Duration::from_millis(5);
/// The search ends when the lowest rate that failed is within this factor of the highest that held.
const PRECISION: f64 = 1.1;
/// The search gives up if no rate holds down to the first rate divided by this.
const LOWEST_FRACTION: u64 = 32;
const MAX_STEPS: usize = 20;
const BAR_COLUMNS: f64 = 24.0;

/// The result of a search. The field names are the keys of the JSON output.
#[derive(Serialize)]
pub struct SearchReport {
    /// The latency that was limited: `e2e` or `ack`.
    pub(super) latency: &'static str,
    pub(super) percentile: f64,
    pub(super) limit_ms: f64,
    /// The highest rate that held, or `None` if none did.
    pub highest_rate: Option<Rate>,
    /// The error that ended the search before it had its answer, if any did.
    pub failure: Option<String>,
    /// The steps in order of their rate.
    pub(super) steps: Vec<Step>,
}

/// The runs at one rate.
#[derive(Serialize)]
pub struct Step {
    pub(super) rate: Rate,
    /// Whether most of the runs held both the rate and the latency.
    pub(super) held: bool,
    /// The latency of the run that decides the step.
    pub(super) latency_ms: f64,
    limited_by: Option<Limit>,
    /// The runs from the best to the worst. The middle one decides, or the worse of the two in the middle.
    runs: Vec<Report>,
}

impl Step {
    pub(super) fn deciding_run(&self) -> &Report {
        &self.runs[self.runs.len() / 2]
    }
}

/// The highest amount that is known to hold, and the lowest that is known to fail.
#[derive(Default)]
struct Bounds {
    held: Option<u64>,
    failed: Option<u64>,
}

impl Bounds {
    /// Records the outcome at `amount`, and returns the amount to try next, if the search goes on.
    fn next(&mut self, amount: u64, has_held: bool, first: u64) -> Option<u64> {
        *(if has_held {
            &mut self.held
        } else {
            &mut self.failed
        }) = Some(amount);
        match (self.held, self.failed) {
            (Some(held), Some(failed)) => {
                let middle = round_to_three_digits((held as f64 * failed as f64).sqrt());
                (failed as f64 > held as f64 * PRECISION && held < middle && middle < failed)
                    .then_some(middle)
            }
            (Some(held), None) => held.checked_mul(2),
            (None, _) => Some(amount / 2).filter(|&half| half > 0 && half >= first / LOWEST_FRACTION),
        }
    }
}

fn round_to_three_digits(amount: f64) -> u64 {
    let unit = 10f64.powf(amount.log10().floor() - 2.0).max(1.0);
    ((amount / unit).round() * unit) as u64
}

/// Runs the search. `run` makes one run, and `on_step` hears of each step as soon as it is over.
pub fn search(
    settings: &Search,
    mut run: impl FnMut(&Workload) -> Result<Report>,
    mut on_step: impl FnMut(&Step),
) -> Result<SearchReport> {
    let mut end_to_end = settings.end_to_end.clone();
    // Batches fill sooner at higher rates. If their wait took up most of the limit, a low rate could therefore fail
    // where a high one holds, and the search would look in the wrong direction.
    let default_linger = DEFAULT_LINGER.min(settings.latency / 4);
    let linger = *end_to_end.produce.linger.get_or_insert(default_linger);
    if linger >= settings.latency && !settings.produce_only {
        return Err(BenchError::Settings(format!(
            "records wait up to {linger:?} for their batch, so choose a --linger below the --latency"
        )));
    }
    let first = end_to_end.produce.rate.unwrap_or(FIRST_RATE);
    let mut report = SearchReport {
        latency: if settings.produce_only {
            Latency::Ack
        } else {
            Latency::EndToEnd
        }
        .name(),
        percentile: settings.percentile,
        limit_ms: settings.latency.as_secs_f64() * 1e3,
        highest_rate: None,
        failure: None,
        steps: Vec::new(),
    };
    let mut bounds = Bounds::default();
    let mut next = Some(first.amount());
    while let Some(amount) = next.filter(|_| report.steps.len() < MAX_STEPS) {
        let rate = first.with_amount(amount);
        end_to_end.produce.rate = Some(rate);
        let workload = if settings.produce_only {
            Workload::Produce(end_to_end.produce.clone())
        } else {
            Workload::E2e(end_to_end.clone())
        };
        let runs = (0..workload.common().repeats).map(|_| run(&workload));
        let step = match runs.collect() {
            Ok(runs) => report.judge(rate, runs),
            Err(error) if report.steps.is_empty() => return Err(error),
            Err(error) => {
                report.failure = Some(format!("the search ended at {rate}: {error}"));
                break;
            }
        };
        on_step(&step);
        next = bounds.next(amount, step.held, first.amount());
        report.steps.push(step);
    }
    report.highest_rate = bounds.held.map(|amount| first.with_amount(amount));
    report.steps.sort_by_key(|step| step.rate.amount());
    Ok(report)
}

impl SearchReport {
    fn judge(&self, rate: Rate, mut runs: Vec<Report>) -> Step {
        let latency_ms = |run: &Report| run.latency_ms(self.latency, self.percentile);
        runs.sort_by(|one, other| {
            let by_rate = one.has_missed_rate().cmp(&other.has_missed_rate());
            by_rate.then(latency_ms(one).total_cmp(&latency_ms(other)))
        });
        let deciding = &runs[runs.len() / 2];
        let latency_ms = latency_ms(deciding);
        // If requests spend more than half of their latency waiting to be sent, they are queueing behind a limit on
        // throughput. A run that is too slow is then blamed on that limit, even if it did not miss its rate.
        let is_queueing = deciding.latency_ms(Latency::SendLag.name(), self.percentile) > latency_ms / 2.0;
        let limited_by = if deciding.has_missed_rate() || (latency_ms > self.limit_ms && is_queueing) {
            Some(deciding.evidence().throughput_limit())
        } else {
            (latency_ms > self.limit_ms).then(|| deciding.evidence().latency_limit(latency_ms))
        };
        Step {
            rate,
            held: limited_by.is_none(),
            latency_ms,
            limited_by,
            runs,
        }
    }

    pub fn runs(&self) -> impl Iterator<Item = &Report> {
        self.steps.iter().flat_map(|step| &step.runs)
    }

    /// Returns the step at the highest rate that held or, if none did, the step at the lowest rate.
    pub(super) fn best_step(&self) -> &Step {
        self.steps
            .iter()
            .rfind(|step| step.held)
            .unwrap_or(&self.steps[0])
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match (self.held, self.deciding_run().has_missed_rate()) {
            (true, _) => "held",
            (false, false) => "too slow",
            (false, true) => "missed the rate",
        };
        f.pad(&format!(
            "{:>18} {:>10.2} ms  {verdict}",
            self.rate, self.latency_ms
        ))
    }
}

impl fmt::Display for SearchReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let goal = format!(
            "a p{} of {} ms for {}",
            self.percentile, self.limit_ms, self.latency
        );
        writeln!(f, "{:>18} {:>13}", "rate", format!("p{}", self.percentile))?;
        for step in &self.steps {
            // The mark is at the limit, and the bars are cut off at twice the limit.
            let length = (BAR_COLUMNS * step.latency_ms / self.limit_ms)
                .ceil()
                .min(2.0 * BAR_COLUMNS) as usize;
            let within = length.min(BAR_COLUMNS as usize);
            let bar = format!(
                "{:1$}|{2}",
                "#".repeat(within),
                BAR_COLUMNS as usize,
                "#".repeat(length - within)
            );
            writeln!(f, "{step:<51}{bar}")?;
        }
        match self.highest_rate {
            Some(rate) if self.failure.is_some() => {
                writeln!(f, "\nThe search is unfinished. So far, {rate} holds {goal}.")?
            }
            Some(rate) => writeln!(f, "\nThe highest rate that holds {goal} is {rate}.")?,
            None => writeln!(f, "\nNo rate that was tried holds {goal}.")?,
        }
        if let Some((step, limit)) = self
            .steps
            .iter()
            .find_map(|step| Some((step, step.limited_by.as_ref()?)))
        {
            writeln!(f, "At {}, the limit was {}.", step.rate, limit.reason)?;
        }
        let best = self.best_step();
        write!(f, "\nThe run at {}:\n{}", best.rate, best.deciding_run())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the amounts that a search tries on a cluster that holds up to `capacity`, and its answer.
    fn tried(first: u64, capacity: u64) -> (Vec<u64>, Option<u64>) {
        let mut bounds = Bounds::default();
        let next = |&amount: &u64| bounds.next(amount, amount <= capacity, first);
        let amounts = std::iter::successors(Some(first), next).collect();
        (amounts, bounds.held)
    }

    #[test]
    fn a_search_doubles_and_then_narrows_down() {
        assert_eq!(
            tried(100, 500),
            (vec![100, 200, 400, 800, 566, 476, 519], Some(476))
        );
    }

    #[test]
    fn a_search_ends_within_its_precision_from_any_start() {
        for first in [1, 7, 1000, 30_000] {
            for capacity in [1000, 1001, 4321, 99_999] {
                let answer = tried(first, capacity).1.unwrap();
                assert!(answer <= capacity && answer as f64 * PRECISION >= capacity as f64);
            }
        }
    }

    #[test]
    fn a_search_gives_up_if_no_rate_holds() {
        assert_eq!(tried(64, 0), (vec![64, 32, 16, 8, 4, 2], None));
        assert_eq!(tried(2, 0), (vec![2, 1], None));
    }
}
