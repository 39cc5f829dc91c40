//! Runs the worker threads, and samples their counters together with the CPU clocks at both ends of the measurement
//! window.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::stats::Traffic;
use super::system::{self, now_ns};
use super::worker::{Worker, WorkerStatus};
use super::{BenchError, CommonSettings, Result};

/// How often the progress line is updated.
const PROGRESS_NS: u64 = 200_000_000;
/// How often to check whether the consumers have caught up, once the producers are done.
const CATCH_UP_NS: u64 = 1_000_000;

/// The counters of all workers and the CPU clocks at one moment.
#[derive(Clone, Copy)]
pub struct Sample {
    pub time_ns: u64,
    pub traffic: Traffic,
    pub generator_cpu_s: f64,
    pub broker_cpu_s: Option<f64>,
}

/// The samples from the start and the end of the measurement window.
pub struct WindowSamples {
    pub first: Sample,
    pub last: Sample,
}

/// The period of a run that is measured, which follows the warm-up.
pub struct MeasurementWindow<'a> {
    pub settings: &'a CommonSettings,
    pub span_ns: Range<u64>,
    pub interrupted: &'a AtomicBool,
    pub produces: bool,
    pub consumes: bool,
}

impl MeasurementWindow<'_> {
    /// Runs each worker on a thread of its own, and returns the samples from the start and the end of the window.
    pub fn measure(&self, workers: &mut [Worker]) -> Result<WindowSamples> {
        let statuses: Vec<_> = workers.iter().map(|_| WorkerStatus::default()).collect();
        let mut cpus = self.settings.cpus.iter().flat_map(|cpus| cpus.0.iter().copied());
        let watcher = thread::current();
        let at_start = self.sample(&statuses)?;
        let failed = AtomicBool::new(false);
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for (worker, status) in workers.iter_mut().zip(&statuses) {
                let cpu = cpus.next();
                let watcher = &watcher;
                let failed = &failed;
                threads.push(scope.spawn(move || {
                    let result = cpu
                        .map_or(Ok(()), system::pin_this_thread)
                        .and_then(|()| worker.run(status));
                    failed.fetch_or(result.is_err(), Ordering::Relaxed);
                    status.ended.store(true, Ordering::Release);
                    watcher.unpark();
                    result
                }));
            }
            let progress = progress_line();
            let samples = self.watch(at_start, &statuses, &failed, &progress);
            progress.finish_and_clear();
            statuses
                .iter()
                .for_each(|status| status.stop.store(true, Ordering::Relaxed));
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("a generator thread panicked"))?;
            samples
        })
    }

    /// Waits until the run is over, and returns the samples from the start and the end of the window. It also returns
    /// if a worker has failed, and then the samples are meaningless.
    fn watch(
        &self,
        at_start: Sample,
        statuses: &[WorkerStatus],
        failed: &AtomicBool,
        progress: &ProgressBar,
    ) -> Result<WindowSamples> {
        let Range {
            start: start_ns,
            end: end_ns,
        } = self.span_ns;
        let mut first = (at_start.time_ns >= start_ns).then_some(at_start);
        let mut last = None;
        let mut shown = at_start;
        loop {
            // The flags are read before the counters. Otherwise a worker could finish in between, and the sample would
            // lack its last records although the flags say that it is done.
            let ended = statuses.iter().all(|status| status.ended.load(Ordering::Acquire));
            let produced_all = statuses
                .iter()
                .all(|status| status.produced_all.load(Ordering::Acquire));
            let now = self.sample(statuses)?;
            first = first.or((now.time_ns >= start_ns).then_some(now));
            last = last.or((now.time_ns >= end_ns).then_some(now));
            let Traffic {
                produced, consumed, ..
            } = now.traffic;
            let is_awaiting_consumers = self.produces && self.consumes && produced_all;
            let caught_up = is_awaiting_consumers && consumed.records == produced.records;
            // A run that only consumes may loop over its topic for ever, so it ends with the window.
            let is_consume_over = !self.produces && last.is_some();
            if ended || caught_up || is_consume_over || failed.load(Ordering::Relaxed) {
                return Ok(WindowSamples {
                    first: first.unwrap_or(now),
                    last: last.unwrap_or(now),
                });
            }
            if self.interrupted.load(Ordering::Relaxed) {
                return Err(BenchError::Interrupted);
            }
            if now.time_ns > end_ns + self.settings.timeout.as_nanos() as u64 {
                return Err(BenchError::Stalled(if is_awaiting_consumers {
                    format!(
                        "{} records were sent, but {} came back",
                        produced.records, consumed.records
                    )
                } else {
                    "requests were still open --timeout after the end".to_owned()
                }));
            }
            if now.time_ns - shown.time_ns >= PROGRESS_NS {
                progress.set_message(self.progress(&shown, &now));
                shown = now;
            }
            // Wake up at the next edge of the window, so that its sample is taken on time.
            let edge_ns = [start_ns, end_ns]
                .into_iter()
                .find_map(|edge_ns| edge_ns.checked_sub(now.time_ns));
            let pause_ns = if is_awaiting_consumers {
                CATCH_UP_NS
            } else {
                PROGRESS_NS
            };
            thread::park_timeout(Duration::from_nanos(
                edge_ns.map_or(pause_ns, |ns| ns.min(pause_ns)),
            ));
        }
    }

    fn sample(&self, statuses: &[WorkerStatus]) -> Result<Sample> {
        let mut traffic = Traffic::default();
        for status in statuses {
            let worker_traffic = *status
                .traffic
                .lock()
                .expect("no thread panics while it holds the lock");
            traffic.produced = traffic.produced.plus(worker_traffic.produced);
            traffic.consumed = traffic.consumed.plus(worker_traffic.consumed);
            traffic.throttled += worker_traffic.throttled;
        }
        Ok(Sample {
            time_ns: now_ns(),
            traffic,
            broker_cpu_s: self.settings.broker_pid.map(system::process_cpu_s).transpose()?,
            generator_cpu_s: system::process_cpu_s(0)?,
        })
    }

    /// Returns the text of the progress line, with the rates between the two samples.
    fn progress(&self, earlier: &Sample, now: &Sample) -> String {
        let measured_counts = |sample: &Sample| {
            if self.produces {
                sample.traffic.produced
            } else {
                sample.traffic.consumed
            }
        };
        let moved = measured_counts(now).since(measured_counts(earlier));
        let elapsed_s = (now.time_ns - earlier.time_ns) as f64 / 1e9;
        let phase = match now.time_ns.checked_sub(self.span_ns.start) {
            None => "warming up".to_owned(),
            Some(_) if now.time_ns >= self.span_ns.end => "finishing".to_owned(),
            Some(measured_ns) => format!("{:.0} s", measured_ns as f64 / 1e9),
        };
        let records_per_s = moved.records as f64 / elapsed_s;
        let mb_per_s = moved.bytes as f64 / 1e6 / elapsed_s;
        format!("{phase}: {records_per_s:.0} records/s, {mb_per_s:.1} MB/s")
    }
}

/// Returns the progress line, which is drawn on stderr and only if that is a terminal.
fn progress_line() -> ProgressBar {
    ProgressBar::new_spinner()
        .with_style(ProgressStyle::with_template("{msg}").expect("the template is valid"))
}
