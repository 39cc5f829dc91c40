//! A run from start to finish: the topic, the connections, the final checks and the clean-up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::checks::{Acknowledged, Cursor, check_count};
use super::consumer::{Consumer, Reading, Transits};
use super::link::Link;
use super::pace::Pacer;
use super::producer::Producer;
use super::tally::Tally;
use super::template::{Batch, Template};
use super::window::Window;
use super::worker::{Sending, Worker};
use super::{
    BenchError, Common, Consume, EndToEnd, Fetching, Produce, Report, Result, Workload, plan, system,
};
use crate::client::{self, Cluster, Options, Topic, new_topic};
use crate::protocol::ids::Offset;
use crate::protocol::wire::special_timestamp::{EARLIEST, LATEST};
use crate::protocol::wire::{ErrorCode, FetchRequest, ProduceRequest};

/// A broker remembers this many batches of a producer, so idempotence allows no more in flight.
const MAX_IDEMPOTENT_IN_FLIGHT: u32 = 5;
const LONGEST_FILL: Duration = Duration::from_secs(24 * 3600);

/// Runs `workload` against the cluster at `bootstrap`. Setting `interrupted` ends it early, with an error.
pub fn run(
    bootstrap: &str,
    options: Options,
    workload: &Workload,
    interrupted: &AtomicBool,
) -> Result<Report> {
    let settings = workload.common();
    validate(workload)?;
    let options = Options { request_timeout: settings.timeout, retry_timeout: settings.timeout, ..options };
    let mut cluster = Cluster::connect(bootstrap, options)?;
    let name = settings.topic.clone().unwrap_or_else(|| format!("raudal-bench-{:016x}", fastrand::u64(..)));
    let created = create_unless_there(&mut cluster, &name, settings)?;
    let outcome = cluster.wait_for_leaders(&name).map_err(BenchError::from).and_then(|topic| {
        let mut run = Run { cluster: &mut cluster, topic, interrupted };
        match workload {
            Workload::Produce(produce) => run.produce(produce, None),
            Workload::E2e(end_to_end) => run.produce(&end_to_end.produce, Some(end_to_end)),
            Workload::Consume(consume) => run.consume(consume, created),
        }
    });
    if created && !settings.keep_topic {
        match (cluster.delete_topic(&name), &outcome) {
            (Err(error), Ok(_)) => return Err(error.into()),
            (Err(error), Err(_)) => eprintln!("warning: topic {name} is left behind: {error}"),
            (Ok(()), _) => {}
        }
    }
    outcome
}

fn validate(workload: &Workload) -> Result<()> {
    let settings = workload.common();
    settings.broker_pid.map(system::process_cpu_s).transpose()?;
    let problem = match workload {
        _ if settings.duration.is_zero() || settings.timeout.is_zero() => {
            "--duration and --timeout must be above 0"
        }
        Workload::Produce(produce) | Workload::E2e(EndToEnd { produce, .. })
            if produce.is_idempotent() && produce.in_flight > MAX_IDEMPOTENT_IN_FLIGHT =>
        {
            "--in-flight above 5 needs --no-idempotence"
        }
        Workload::E2e(end_to_end) if end_to_end.fetching.fetch_wait >= settings.timeout => {
            "--fetch-wait must be shorter than --timeout"
        }
        _ => return system::allow_connections(settings.connections.into()),
    };
    Err(BenchError::Settings(problem.to_owned()))
}

/// Says whether this run created the topic, which alone gives it the right to delete it.
fn create_unless_there(cluster: &mut Cluster, name: &str, settings: &Common) -> Result<bool> {
    if settings.topic.is_some() && cluster.topic(name).is_ok() {
        return Ok(false);
    }
    let topic = new_topic(
        name,
        settings.partitions,
        settings.replication_factor.unwrap_or(-1),
        &settings.topic_config,
    );
    match cluster.create_topic(topic) {
        Ok(_) => Ok(true),
        Err(error) if error.code() == Some(ErrorCode::TOPIC_ALREADY_EXISTS) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

struct Run<'a> {
    cluster: &'a mut Cluster,
    topic: Topic,
    interrupted: &'a AtomicBool,
}

impl Run<'_> {
    fn produce(&mut self, settings: &Produce, end_to_end: Option<&EndToEnd>) -> Result<Report> {
        let common = &settings.common;
        let batch = Batch::new(common)?;
        let starts = self.cluster.list_offsets(&self.topic, LATEST)?;
        let mut producers = self.producers(settings, &batch)?;
        let mut consumers = Vec::new();
        if let Some(end_to_end) = end_to_end {
            let reading = Reading::Following(Arc::new(transits(&mut producers)));
            let ranges: Vec<_> = starts.iter().map(|&start| (start, Offset(i64::MAX))).collect();
            consumers = self.consumers(end_to_end.consumers, &ranges, reading, &end_to_end.fetching)?;
        }

        // All connections share one template, and so the lowest of their versions.
        let version = producers.iter().map(|producer| producer.link.version).min().unwrap_or_default();
        producers.iter_mut().for_each(|producer| producer.link.version = version);
        let timeout_ms = common.timeout.as_millis().min(i32::MAX as u128);
        let width = settings.partitions_per_request;
        let request_records = u64::from(width) * batch.header.record_count as u64;
        let requests = settings.records.map_or(u64::MAX, |records| records.div_ceil(request_records));
        let interval_ns = settings.rate.map(|rate| request_records as f64 * 1e9 / rate as f64);
        let senders = thread_count(common).min(producers.len());
        let templates = (0..senders)
            .map(|_| {
                let client_id = &self.cluster.options().client_id;
                Template::new(
                    &batch,
                    &self.topic,
                    client_id,
                    version,
                    settings.acks,
                    timeout_ms as i32,
                    width as usize,
                )
            })
            .collect::<Result<Vec<_>>>()?;

        let mut workers = workers(common, senders, consumers);
        let start_ns = system::now_ns();
        let window = self.window(common, start_ns, true, end_to_end.is_some());
        for (index, (template, producers)) in templates.into_iter().zip(deal(producers, senders)).enumerate()
        {
            // The threads take turns, so that their requests are evenly spaced together.
            let schedule_ns =
                interval_ns.map(|ns| (start_ns + (ns * index as f64) as u64, ns * senders as f64));
            let pacer =
                Pacer::new(window.span_ns.clone(), schedule_ns, plan::share(requests, index, senders));
            let spin_ns = settings.rate.map(|_| settings.spin.as_nanos() as u64);
            workers[index].sending = Some(Sending { producers, template, pacer, spin_ns });
        }
        let report = measure(&window, &self.topic, &mut workers)?;
        self.check_log(&workers, &starts, settings.acks)?;
        Ok(report)
    }

    fn consume(&mut self, settings: &Consume, created: bool) -> Result<Report> {
        if created {
            self.produce(&filling(settings, self.topic.leaders.len()), None)?;
        }
        let starts = self.cluster.list_offsets(&self.topic, EARLIEST)?;
        let ranges: Vec<_> =
            starts.into_iter().zip(self.cluster.list_offsets(&self.topic, LATEST)?).collect();
        if ranges.iter().all(|(start, end)| start >= end) {
            return Err(BenchError::Settings(format!("topic {} holds no records to read", self.topic.name)));
        }
        let (reading, warmup) = if settings.once {
            (Reading::Once, Duration::ZERO)
        } else {
            (Reading::Repeatedly, settings.common.warmup)
        };
        let common = Common { warmup, ..settings.common.clone() };
        let consumers = self.consumers(common.connections, &ranges, reading, &settings.fetching)?;
        let mut workers = workers(&common, 0, consumers);
        measure(&self.window(&common, system::now_ns(), false, true), &self.topic, &mut workers)
    }

    fn producers(&mut self, settings: &Produce, batch: &Batch) -> Result<Vec<Producer>> {
        let connections = settings.common.connections;
        let width = settings.partitions_per_request;
        let mut producers = Vec::new();
        for (leader, partitions) in plan::assign(&self.topic, connections as usize, width as usize, true)? {
            self.check_interrupt()?;
            let id = settings.is_idempotent().then(|| self.cluster.init_producer_id()).transpose()?;
            let link = Link::new::<ProduceRequest>(self.cluster.open(leader)?)?;
            producers.push(Producer::new(link, partitions, id, batch.header, settings));
        }
        Ok(producers)
    }

    /// `ranges` gives each partition's first offset to read and its end.
    fn consumers(
        &mut self,
        connections: u32,
        ranges: &[(Offset, Offset)],
        reading: Reading,
        settings: &Fetching,
    ) -> Result<Vec<Consumer>> {
        let may_share = matches!(reading, Reading::Repeatedly);
        let cursor = |partition: i32| {
            let (start, end) = ranges[partition as usize];
            (Cursor { partition, start, next: start }, end)
        };
        let mut consumers = Vec::new();
        for (leader, partitions) in plan::assign(&self.topic, connections as usize, 1, may_share)? {
            self.check_interrupt()?;
            let link = Link::new::<FetchRequest>(self.cluster.open(leader)?)?;
            let cursors = partitions.into_iter().map(cursor).collect();
            let client_id = self.cluster.options().client_id.clone();
            consumers.push(Consumer::new(link, client_id, &self.topic, cursors, reading.clone(), settings));
        }
        Ok(consumers)
    }

    fn window<'a>(
        &'a self,
        settings: &'a Common,
        start_ns: u64,
        produces: bool,
        consumes: bool,
    ) -> Window<'a> {
        let from_ns = start_ns + settings.warmup.as_nanos() as u64;
        let span_ns = from_ns..from_ns + settings.duration.as_nanos() as u64;
        Window { settings, span_ns, interrupted: self.interrupted, produces, consumes }
    }

    /// Checks that each partition grew by exactly what was sent, at the offsets that were acknowledged.
    fn check_log(&mut self, workers: &[Worker], starts: &[Offset], acks: i16) -> Result<()> {
        let mut partitions = vec![(0, Acknowledged::default()); starts.len()];
        for lane in workers.iter().flat_map(Worker::producers).flat_map(|producer| &producer.lanes) {
            let (sent_records, acknowledged) = &mut partitions[lane.partition as usize];
            *sent_records += lane.sent_records;
            acknowledged.merge(lane.acknowledged);
        }
        // Only `acks=all` promises that the visible end has reached a record when its request is over.
        let mut ends = Vec::new();
        let listed = self.cluster.retry(|cluster| {
            ends = cluster.list_offsets(&self.topic, LATEST)?;
            let short = ends
                .iter()
                .zip(starts)
                .zip(&partitions)
                .any(|((&end, &start), (sent, _))| end - start < *sent);
            let code = if short && acks != -1 { ErrorCode::OFFSET_NOT_AVAILABLE } else { ErrorCode::NONE };
            client::check(code, None, || "find every record that was sent".to_owned())
        });
        for (partition, ((&end, &start), (sent, acknowledged))) in
            (0..).zip(ends.iter().zip(starts).zip(partitions))
        {
            check_count(partition, sent, start, end)?;
            acknowledged.check_offsets(partition, start)?;
        }
        Ok(listed?)
    }

    fn check_interrupt(&self) -> Result<()> {
        if self.interrupted.load(Ordering::Relaxed) { Err(BenchError::Interrupted) } else { Ok(()) }
    }
}

fn measure(window: &Window, topic: &Topic, workers: &mut [Worker]) -> Result<Report> {
    workers.iter_mut().for_each(|worker| worker.tally.open(window.span_ns.clone()));
    let (first, last) = window.measure(workers)?;
    Ok(Report::new(window, topic, workers, &first, &last))
}

/// The produce run that writes what a consume run reads.
fn filling(settings: &Consume, partitions: usize) -> Produce {
    let common = &settings.common;
    let record_bytes = (common.record_size + common.key_size.unwrap_or(0)).max(1);
    let connections = partitions.min(4) as u32;
    Produce {
        common: Common { connections, warmup: Duration::ZERO, duration: LONGEST_FILL, ..common.clone() },
        in_flight: MAX_IDEMPOTENT_IN_FLIGHT,
        partitions_per_request: 1,
        acks: -1,
        no_idempotence: false,
        rate: None,
        spin: Duration::ZERO,
        records: Some(settings.fill.div_ceil(record_bytes) as u64),
    }
}

/// Gives each lane the queue through which it tells the consumer what to expect.
fn transits(producers: &mut [Producer]) -> Transits {
    let mut transits = Transits::default();
    for producer in producers {
        let id = producer.id();
        for lane in &mut producer.lanes {
            lane.transit = Some(Arc::clone(transits.entry((lane.partition, id)).or_default()));
        }
    }
    transits
}

fn thread_count(settings: &Common) -> usize {
    settings.cpus.as_ref().map_or(1, |cpus| cpus.0.len())
}

/// The threads that have work. The first `senders` await their producers, so consumers go to the last.
fn workers<'a>(settings: &Common, senders: usize, consumers: Vec<Consumer>) -> Vec<Worker<'a>> {
    let threads = thread_count(settings).min(senders + consumers.len());
    let timeout_ns = settings.timeout.as_nanos() as u64;
    let worker = |consumers| Worker { sending: None, consumers, tally: Tally::new(), timeout_ns };
    deal(consumers, threads).into_iter().rev().map(worker).collect()
}

fn deal<T>(items: Vec<T>, hands: usize) -> Vec<Vec<T>> {
    let mut dealt: Vec<_> = (0..hands).map(|_| Vec::new()).collect();
    items.into_iter().enumerate().for_each(|(index, item)| dealt[index % hands].push(item));
    dealt
}
