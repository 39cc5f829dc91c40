//! Runs the worker threads, and samples their counters together with the CPU clocks during the measurement window.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::node_metrics::{MetricsSources, NodeLoads};
use super::rate::OfferedLoad;
use super::stats::Traffic;
use super::system::{self, now_ns};
use super::worker::{Worker, WorkerStatus};
use super::{BenchError, CommonSettings, Result, pacer, timeline};

/// How often the progress line is updated.
const PROGRESS_NS: u64 = 200_000_000;
/// How often to check whether the consumers have caught up, once the producers are done.
const CATCH_UP_NS: u64 = 1_000_000;
/// With `--rate`, how long after the window's end the consumers may go on catching up. Consumers that are still reading
/// then have missed the rate.
const CONSUMER_OVERTIME_NS: u64 = 3 * pacer::OVERTIME_NS;

/// The counters of all workers and the CPU clocks at one moment.
#[derive(Clone, Copy)]
pub struct Sample {
    pub time_ns: u64,
    pub traffic: Traffic,
    pub generator_cpu_s: f64,
    pub broker_cpu_s: Option<f64>,
}

/// The samples of the measurement window.
pub struct WindowSamples {
    /// One sample from the start of the window, and one from the end of each interval of the timeline.
    pub samples: Vec<Sample>,
    /// Whether the run ended while its consumers were still catching up.
    pub has_unread_records: bool,
}

/// The period of a run that is measured, which follows the warm-up.
pub struct MeasurementWindow<'a> {
    pub settings: &'a CommonSettings,
    pub span_ns: Range<u64>,
    pub interrupted: &'a AtomicBool,
    pub produces: bool,
    /// Whether the consumers acknowledge each record, which makes them wait for the broker's writes.
    pub acknowledges: bool,
    /// How many times each record is read, which is 0 if the run does not consume.
    pub readers: u32,
    /// The load that `--rate` asks for.
    pub offered: Option<OfferedLoad>,
}

impl MeasurementWindow<'_> {
    /// Runs each worker on a thread of its own, and returns the window's samples and the nodes' load in it.
    pub fn measure(
        &self,
        workers: &mut [Worker],
        sources: &MetricsSources,
    ) -> Result<(WindowSamples, NodeLoads)> {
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
            // The metrics have a thread of their own, because a slow node must not delay a sample.
            let (running, ended) = flume::bounded(0);
            let node_loads = scope.spawn(move || self.read_node_loads(sources, &ended));
            let progress = progress_line();
            let samples = self.watch(at_start, &statuses, &failed, &progress);
            drop(running);
            progress.finish_and_clear();
            statuses
                .iter()
                .for_each(|status| status.stop.store(true, Ordering::Relaxed));
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("a generator thread panicked"))?;
            Ok((
                samples?,
                node_loads.join().expect("the thread for the metrics panicked"),
            ))
        })
    }

    /// Reads the nodes' metrics at the start and at the end of the window, or earlier if `ended` is disconnected.
    fn read_node_loads(&self, sources: &MetricsSources, ended: &flume::Receiver<()>) -> NodeLoads {
        let wait_until = |time_ns: u64| {
            let _ = ended.recv_timeout(Duration::from_nanos(time_ns.saturating_sub(now_ns())));
        };
        sources.measure(|| wait_until(self.span_ns.start), || wait_until(self.span_ns.end))
    }

    /// Waits until the run is over, and returns the window's samples. It also returns if a worker has failed, and then
    /// the samples are meaningless.
    fn watch(
        &self,
        at_start: Sample,
        statuses: &[WorkerStatus],
        failed: &AtomicBool,
        progress: &ProgressBar,
    ) -> Result<WindowSamples> {
        let end_ns = self.span_ns.end;
        let mut sampler = Sampler::new(self.span_ns.clone());
        sampler.offer(at_start);
        let mut shown = at_start;
        loop {
            // The flags are read before the counters. Otherwise a worker could finish in between, and the sample would
            // lack its last records although the flags say that it is done.
            let ended = statuses.iter().all(|status| status.ended.load(Ordering::Acquire));
            let produced_all = statuses
                .iter()
                .all(|status| status.produced_all.load(Ordering::Acquire));
            let now = self.sample(statuses)?;
            sampler.offer(now);
            let Traffic {
                produced, consumed, ..
            } = now.traffic;
            let is_awaiting_consumers = self.produces && self.readers > 0 && produced_all;
            let expected_records = produced.records * u64::from(self.readers);
            let caught_up = is_awaiting_consumers && consumed.records == expected_records;
            // Consumers that have stopped getting records are not slow: they have lost some, and run into the timeout.
            let are_consumers_too_slow = is_awaiting_consumers
                && self.offered.is_some()
                && now.time_ns >= end_ns + CONSUMER_OVERTIME_NS
                && consumed.records > shown.traffic.consumed.records;
            // A run that only consumes may loop over its topic for ever, so it ends with the window.
            let is_consume_over = !self.produces && now.time_ns >= end_ns;
            if ended
                || caught_up
                || are_consumers_too_slow
                || is_consume_over
                || failed.load(Ordering::Relaxed)
            {
                return Ok(WindowSamples {
                    samples: sampler.finish(now),
                    has_unread_records: are_consumers_too_slow && !caught_up,
                });
            }
            if self.interrupted.load(Ordering::Relaxed) {
                return Err(BenchError::Interrupted);
            }
            if now.time_ns > end_ns + self.overtime_ns() + self.settings.timeout.as_nanos() as u64 {
                return Err(BenchError::Stalled(if is_awaiting_consumers {
                    format!(
                        "the consumers should have got {expected_records} records, but got {}",
                        consumed.records
                    )
                } else {
                    "requests were still open --timeout after the end".to_owned()
                }));
            }
            if now.time_ns - shown.time_ns >= PROGRESS_NS {
                progress.set_message(self.progress(&shown, &now));
                shown = now;
            }
            // Wake up when the next sample is due, so that it is taken on time.
            let edge_ns = sampler.due_ns.map(|due_ns| due_ns.saturating_sub(now.time_ns));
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

    /// Returns how long a run that is behind its `--rate` may go on after the window.
    fn overtime_ns(&self) -> u64 {
        self.offered.map_or(0, |_| CONSUMER_OVERTIME_NS)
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
            traffic.spinning_ns += worker_traffic.spinning_ns;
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

/// Keeps the first sample at or after each boundary of the timeline's intervals.
struct Sampler {
    window_ns: Range<u64>,
    /// The next boundary, or `None` once the window's end has been sampled.
    due_ns: Option<u64>,
    samples: Vec<Sample>,
}

impl Sampler {
    fn new(window_ns: Range<u64>) -> Self {
        Self {
            due_ns: Some(window_ns.start),
            window_ns,
            samples: Vec::new(),
        }
    }

    fn offer(&mut self, sample: Sample) {
        if self.due_ns.is_some_and(|due_ns| sample.time_ns >= due_ns) {
            self.samples.push(sample);
            let Range { start, end } = self.window_ns;
            let next_ns =
                start + (sample.time_ns - start + 1).next_multiple_of(timeline::interval_ns(&self.window_ns));
            self.due_ns = (sample.time_ns < end).then_some(next_ns.min(end));
        }
    }

    /// Returns the samples, of which there is at least one. A run that ends early ends with `last`.
    fn finish(mut self, last: Sample) -> Vec<Sample> {
        if self.due_ns.is_some() {
            self.samples.push(last);
        }
        self.samples
    }
}

/// Returns the progress line, which is drawn on stderr and only if that is a terminal.
fn progress_line() -> ProgressBar {
    ProgressBar::new_spinner()
        .with_style(ProgressStyle::with_template("{msg}").expect("the template is valid"))
}
