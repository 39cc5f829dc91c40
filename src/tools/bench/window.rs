//! Runs the threads, and samples their counts and the CPU clocks together at both ends of the window.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::system::{self, now_ns};
use super::tally::Traffic;
use super::worker::{Status, Worker};
use super::{BenchError, Common, Result};

const PROGRESS_NS: u64 = 200_000_000;
/// How often to look whether the consumers have caught up, once the producers are done.
const CATCH_UP_NS: u64 = 1_000_000;

#[derive(Clone, Copy)]
pub struct Sample {
    pub time_ns: u64,
    pub traffic: Traffic,
    pub generator_cpu_s: f64,
    pub broker_cpu_s: Option<f64>,
}

pub struct Window<'a> {
    pub settings: &'a Common,
    pub span_ns: Range<u64>,
    pub interrupted: &'a AtomicBool,
    pub produces: bool,
    pub consumes: bool,
}

impl Window<'_> {
    /// Runs each worker on a thread of its own, and returns the samples that open and close the window.
    pub fn measure(&self, workers: &mut [Worker]) -> Result<(Sample, Sample)> {
        let statuses: Vec<_> = workers.iter().map(|_| Status::default()).collect();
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
                    let outcome =
                        cpu.map_or(Ok(()), system::pin_this_thread).and_then(|()| worker.run(status));
                    failed.fetch_or(outcome.is_err(), Ordering::Relaxed);
                    status.ended.store(true, Ordering::Release);
                    watcher.unpark();
                    outcome
                }));
            }
            let progress = progress_line();
            let samples = self.watch(at_start, &statuses, &failed, &progress);
            progress.finish_and_clear();
            statuses.iter().for_each(|status| status.stop.store(true, Ordering::Relaxed));
            threads.into_iter().try_for_each(|thread| thread.join().expect("a generator thread panicked"))?;
            samples
        })
    }

    /// Returns when the run is over or a thread has failed, in which case the samples mean nothing.
    fn watch(
        &self,
        at_start: Sample,
        statuses: &[Status],
        failed: &AtomicBool,
        progress: &ProgressBar,
    ) -> Result<(Sample, Sample)> {
        let Range { start: start_ns, end: end_ns } = self.span_ns;
        let mut first = (at_start.time_ns >= start_ns).then_some(at_start);
        let mut last = None;
        let mut shown = at_start;
        loop {
            // The flags are read first, so that the sample holds all that they vouch for.
            let ended = statuses.iter().all(|status| status.ended.load(Ordering::Acquire));
            let produced_all = statuses.iter().all(|status| status.produced_all.load(Ordering::Acquire));
            let now = self.sample(statuses)?;
            first = first.or((now.time_ns >= start_ns).then_some(now));
            last = last.or((now.time_ns >= end_ns).then_some(now));
            let Traffic { produced, consumed, .. } = now.traffic;
            let following = self.produces && self.consumes && produced_all;
            let caught_up = following && consumed.records == produced.records;
            if ended || caught_up || (!self.produces && last.is_some()) || failed.load(Ordering::Relaxed) {
                return Ok((first.unwrap_or(now), last.unwrap_or(now)));
            }
            if self.interrupted.load(Ordering::Relaxed) {
                return Err(BenchError::Interrupted);
            }
            if now.time_ns > end_ns + self.settings.timeout.as_nanos() as u64 {
                return Err(BenchError::Stalled(if following {
                    format!("{} records were sent, but {} came back", produced.records, consumed.records)
                } else {
                    "requests were still open --timeout after the end".to_owned()
                }));
            }
            if now.time_ns - shown.time_ns >= PROGRESS_NS {
                progress.set_message(self.progress(&shown, &now));
                shown = now;
            }
            let edge_ns = [start_ns, end_ns].into_iter().find_map(|edge_ns| edge_ns.checked_sub(now.time_ns));
            let pause_ns = if following { CATCH_UP_NS } else { PROGRESS_NS };
            thread::park_timeout(Duration::from_nanos(edge_ns.map_or(pause_ns, |ns| ns.min(pause_ns))));
        }
    }

    fn sample(&self, statuses: &[Status]) -> Result<Sample> {
        let mut traffic = Traffic::default();
        for status in statuses {
            let more = *status.traffic.lock().expect("no holder panics");
            traffic.produced = traffic.produced.plus(more.produced);
            traffic.consumed = traffic.consumed.plus(more.consumed);
            traffic.throttled += more.throttled;
        }
        Ok(Sample {
            time_ns: now_ns(),
            traffic,
            broker_cpu_s: self.settings.broker_pid.map(system::process_cpu_s).transpose()?,
            generator_cpu_s: system::process_cpu_s(0)?,
        })
    }

    fn progress(&self, then: &Sample, now: &Sample) -> String {
        let side =
            |sample: &Sample| if self.produces { sample.traffic.produced } else { sample.traffic.consumed };
        let moved = side(now).since(side(then));
        let elapsed_s = (now.time_ns - then.time_ns) as f64 / 1e9;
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

/// Draws on stderr, and only if that is a terminal.
fn progress_line() -> ProgressBar {
    ProgressBar::new_spinner()
        .with_style(ProgressStyle::with_template("{msg}").expect("the template is valid"))
}
