//! Drives a run from start to finish: creates the topic, opens the connections, checks the logs and cleans up.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::checks::{AcknowledgedOffsets, Cursor, check_count};
use super::cluster_info::ClusterInfo;
use super::connection::NonblockingConnection;
use super::consumer::{AssignedPartition, Consumer, ReadMode, UnreceivedByProducer};
use super::fetch_connection::FetchConnection;
use super::groups::{Positions, with_groups};
use super::leader_changes::with_stable_leaders;
use super::node_metrics::MetricsSources;
use super::pacer::{Pacer, Schedule};
use super::plan::ConnectionPlan;
use super::producer::Producer;
use super::rate::OfferedLoad;
use super::report::Conditions;
use super::stats::ThreadStats;
use super::template::{Batch, RequestTemplate};
use super::window::MeasurementWindow;
use super::worker::{Fetcher, ProducerSet, Worker};
use super::{
    BenchError, CommonSettings, Consume, EndToEnd, FetchSettings, Produce, Report, Result, Workload, plan,
    queue, system,
};
use crate::client::{self, Cluster, Options, Topic, new_topic};
use crate::protocol::ids::Offset;
use crate::protocol::wire::special_timestamp::{EARLIEST, LATEST};
use crate::protocol::wire::{ErrorCode, FetchRequest, ProduceRequest};

/// A broker remembers only this many batches of a producer, so an idempotent producer may have no more in flight.
const MAX_IDEMPOTENT_IN_FLIGHT: u32 = 5;
/// The time limit for filling a topic. It is meant never to be reached, since the fill ends by its number of records.
const MAX_FILL_DURATION: Duration = Duration::from_secs(24 * 3600);

/// Runs `workload` against the cluster at `bootstrap`. Setting `interrupted` ends it early, with an error.
pub fn run(
    bootstrap: &str,
    options: Options,
    workload: &Workload,
    interrupted: &AtomicBool,
) -> Result<Report> {
    let settings = workload.common();
    validate(workload)?;
    let options = Options {
        request_timeout: settings.timeout,
        retry_timeout: settings.timeout,
        ..options
    };
    let mut cluster = Cluster::connect(bootstrap, options.clone())?;
    let name = settings
        .topic
        .clone()
        .unwrap_or_else(|| format!("raudal-bench-{:016x}", fastrand::u64(..)));
    let created = create_topic_if_missing(&mut cluster, &name, settings)?;
    let mut needs_fill = created;
    let result = with_stable_leaders(&mut cluster, &name, interrupted, |cluster, topic| {
        let mut run = Run {
            inputs: inputs(bootstrap, &options, workload),
            metrics: MetricsSources::find(cluster, settings),
            cluster,
            topic,
            interrupted,
        };
        let connect = || Cluster::connect(bootstrap, options.clone());
        match workload {
            Workload::Produce(produce) => run.produce(produce, None, &[]),
            Workload::E2e(end_to_end) => with_groups(
                end_to_end.fetching.groups.unwrap_or(0),
                connect,
                topic,
                |groups| run.produce(&end_to_end.produce, Some(end_to_end), groups),
            ),
            Workload::Consume(consume) => {
                if needs_fill {
                    run.produce(&fill_settings(&consume.common, consume.fill, topic), None, &[])?;
                    needs_fill = false;
                }
                with_groups(consume.fetching.groups.unwrap_or(0), connect, topic, |groups| {
                    run.consume(consume, groups)
                })
            }
            Workload::Queue(settings) => {
                if needs_fill {
                    let common = queue::fill_settings(settings)?;
                    run.produce(&fill_settings(&common, settings.fill, topic), None, &[])?;
                    needs_fill = false;
                }
                run.queue(settings)
            }
        }
    });
    if created
        && !settings.keep_topic
        && let Err(error) = cluster.delete_topic(&name)
    {
        eprintln!("warning: topic {name} is left behind: {error}");
    }
    result
}

/// Returns the run's flags as a JSON object. It leaves out the password.
fn inputs(bootstrap: &str, options: &Options, workload: &Workload) -> serde_json::Value {
    let mut inputs = serde_json::to_value(workload).expect("the flags have only string keys");
    inputs["bootstrap"] = bootstrap.into();
    inputs["client_id"] = options.client_id.as_str().into();
    inputs["tls"] = options.tls.is_some().into();
    inputs["sasl_user"] = options
        .login
        .as_ref()
        .and_then(|login| Some(login.password()?.user.as_str()))
        .into();
    inputs["sasl_mechanism"] = options.login.as_ref().map(|login| login.mechanism_name()).into();
    inputs
}

/// Rejects settings that cannot work before anything is created, and raises the limit on open files.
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
        Workload::Produce(produce) | Workload::E2e(EndToEnd { produce, .. })
            if produce.linger.is_some() && produce.rate.is_none() =>
        {
            "--linger needs --rate"
        }
        Workload::E2e(end_to_end) if end_to_end.fetching.fetch_wait >= settings.timeout => {
            "--fetch-wait must be shorter than --timeout"
        }
        Workload::Queue(queue) => return system::allow_connections(queue.consumers.into()),
        _ => return system::allow_connections(settings.connections.into()),
    };
    Err(BenchError::Settings(problem.to_owned()))
}

/// Creates the topic unless it exists, and returns whether it did. A run may delete only a topic that it created.
fn create_topic_if_missing(cluster: &mut Cluster, name: &str, settings: &CommonSettings) -> Result<bool> {
    if settings.topic.is_some() && cluster.topic(name).is_ok() {
        // The report lists the flags, so it would otherwise claim copies that the run did not write.
        let actual = cluster.replication_factor(name)?;
        if let Some(asked) = settings
            .replication_factor
            .filter(|&asked| asked as usize != actual)
        {
            return Err(BenchError::Settings(format!(
                "topic {name} exists with replication factor {actual}, not {asked}"
            )));
        }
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

/// A run whose topic exists and has its leaders.
pub(super) struct Run<'a> {
    pub cluster: &'a mut Cluster,
    pub topic: &'a Topic,
    inputs: serde_json::Value,
    metrics: MetricsSources,
    pub interrupted: &'a AtomicBool,
}

impl<'a> Run<'a> {
    /// Runs the produce workload. With `end_to_end`, consumers read the records as they are written, once for each of
    /// `groups` if there are any.
    fn produce(
        &mut self,
        settings: &Produce,
        end_to_end: Option<&EndToEnd>,
        groups: &[Arc<Positions>],
    ) -> Result<Report> {
        let common = &settings.common;
        let plans = plan::assign(
            self.topic,
            common.connections as usize,
            settings.partitions_per_request as usize,
            true,
        )?;
        let batch = lingering_batch(settings, plans.len())?;
        let conditions = self.conditions()?;
        let starts = self.cluster.list_offsets(self.topic, LATEST)?;
        let mut producers = self.producers(settings, plans, &batch)?;
        let mut consumers = Vec::new();
        if let Some(EndToEnd {
            consumers: connections,
            fetching,
            ..
        }) = end_to_end
        {
            let ranges: Vec<_> = starts.iter().map(|&start| start..Offset(i64::MAX)).collect();
            let read_mode = || ReadMode::Following(Arc::new(track_unreceived_batches(&mut producers)));
            consumers = self.consumers(*connections, &ranges, read_mode, groups, fetching)?;
        }

        let sender_threads = thread_count(common).min(producers.len());
        let templates = self.templates(settings, &batch, &mut producers, sender_threads)?;
        let request_records = u64::from(settings.partitions_per_request) * batch.header.record_count as u64;
        let offered = settings.rate.map(|rate| OfferedLoad {
            records_per_s: rate.records_per_s(&batch.header),
            step_records: request_records * sender_threads as u64,
        });
        if let Some(offered) = offered
            && request_records as f64 / offered.records_per_s > common.duration.as_secs_f64()
        {
            let problem = "at this --rate, filling one request takes longer than --duration; pass --linger";
            return Err(BenchError::Settings(problem.to_owned()));
        }
        let start_ns = system::now_ns();
        let window = MeasurementWindow {
            produces: true,
            offered,
            ..self.window(
                common,
                start_ns,
                end_to_end.map_or(0, |end_to_end| end_to_end.fetching.readers()),
            )
        };
        let mut workers = workers(&window, sender_threads, consumers);
        let requests = settings
            .records
            .map_or(u64::MAX, |records| records.div_ceil(request_records));
        let interval_ns = offered.map(|offered| request_records as f64 * 1e9 / offered.records_per_s);
        let producers_by_thread = distribute(producers, sender_threads);
        for (index, (template, producers)) in templates.into_iter().zip(producers_by_thread).enumerate() {
            // The threads' schedules are staggered, so that their requests together are evenly spaced.
            let schedule = interval_ns.map(|interval_ns| Schedule {
                first_ns: start_ns + (interval_ns * index as f64) as u64,
                interval_ns: interval_ns * sender_threads as f64,
            });
            let pacer = Pacer::new(
                window.span_ns.clone(),
                schedule,
                producers.len(),
                plan::share(requests, index, sender_threads),
            );
            let spin_ns = settings.rate.map(|_| settings.spin.as_nanos() as u64);
            workers[index].producer_set = Some(ProducerSet {
                producers,
                template,
                pacer,
                spin_ns,
            });
        }
        let report = self.measure(&window, conditions, &mut workers)?;
        self.check_log(&workers, &starts, settings.acks)?;
        Ok(report)
    }

    /// Builds a request template for each of `threads`. Connections share a template, so this also sets all producers
    /// to the lowest of their Produce versions.
    fn templates<'b>(
        &self,
        settings: &Produce,
        batch: &'b Batch,
        producers: &mut [Producer],
        threads: usize,
    ) -> Result<Vec<RequestTemplate<'b>>> {
        let version = producers
            .iter()
            .map(|producer| producer.connection.version)
            .min()
            .unwrap_or_default();
        for producer in producers {
            producer.connection.version = version;
        }
        let client_id = &self.cluster.options().client_id;
        let timeout_ms = settings.common.timeout.as_millis().min(i32::MAX as u128) as i32;
        let batches = settings.partitions_per_request as usize;
        (0..threads)
            .map(|_| {
                RequestTemplate::new(
                    batch,
                    self.topic,
                    client_id,
                    version,
                    settings.acks,
                    timeout_ms,
                    batches,
                )
            })
            .collect()
    }

    /// Returns the offsets that each partition has. Fails if the topic is empty.
    pub(super) fn stored_offsets(&mut self) -> Result<Vec<Range<Offset>>> {
        let starts = self.cluster.list_offsets(self.topic, EARLIEST)?;
        let ends = self.cluster.list_offsets(self.topic, LATEST)?;
        let ranges: Vec<_> = starts
            .into_iter()
            .zip(ends)
            .map(|(start, end)| start..end)
            .collect();
        if ranges.iter().all(Range::is_empty) {
            return Err(BenchError::Settings(format!(
                "topic {} holds no records to read",
                self.topic.name
            )));
        }
        Ok(ranges)
    }

    /// Runs the consume workload, once for each of `groups` if there are any.
    fn consume(&mut self, settings: &Consume, groups: &[Arc<Positions>]) -> Result<Report> {
        let conditions = self.conditions()?;
        let ranges = self.stored_offsets()?;
        let read_mode = if settings.once {
            ReadMode::Once
        } else {
            ReadMode::Repeatedly
        };
        let warmup = if settings.once {
            Duration::ZERO
        } else {
            settings.common.warmup
        };
        let common = CommonSettings {
            warmup,
            ..settings.common.clone()
        };
        let fetching = &settings.fetching;
        let consumers = self.consumers(
            common.connections,
            &ranges,
            || read_mode.clone(),
            groups,
            fetching,
        )?;
        let window = self.window(&common, system::now_ns(), fetching.readers());
        self.measure(&window, conditions, &mut workers(&window, 0, consumers))
    }

    pub(super) fn conditions(&mut self) -> Result<Conditions<'a>> {
        Ok(Conditions {
            inputs: self.inputs.clone(),
            cluster: ClusterInfo::read(self.cluster, self.topic)?,
            topic: self.topic,
        })
    }

    /// Runs the workers to the end of the window, and returns the report.
    pub(super) fn measure(
        &self,
        window: &MeasurementWindow,
        conditions: Conditions,
        workers: &mut [Worker],
    ) -> Result<Report> {
        let (samples, loads) = window.measure(workers, &self.metrics)?;
        Ok(Report::new(window, conditions, workers, samples, loads))
    }

    /// Opens the producers' connections. Each idempotent producer gets a producer id of its own.
    fn producers(
        &mut self,
        settings: &Produce,
        plans: Vec<ConnectionPlan>,
        batch: &Batch,
    ) -> Result<Vec<Producer>> {
        let mut producers = Vec::new();
        for ConnectionPlan { leader, partitions } in plans {
            self.check_interrupt()?;
            let id = settings
                .is_idempotent()
                .then(|| self.cluster.init_producer_id())
                .transpose()?;
            let connection = NonblockingConnection::new::<ProduceRequest>(self.cluster.open(leader)?)?;
            producers.push(Producer::new(connection, partitions, id, batch.header, settings));
        }
        Ok(producers)
    }

    /// Opens the consumers' connections: one set for each of `groups`, or a single set if there are none. `ranges` has
    /// the offsets to read in each partition, and `read_mode` is called once for each set.
    fn consumers(
        &mut self,
        connections: u32,
        ranges: &[Range<Offset>],
        mut read_mode: impl FnMut() -> ReadMode,
        groups: &[Arc<Positions>],
        settings: &FetchSettings,
    ) -> Result<Vec<Box<dyn Fetcher>>> {
        let mut consumers = Vec::new();
        for index in 0..settings.readers() as usize {
            consumers.extend(self.consumer_set(
                connections,
                ranges,
                read_mode(),
                groups.get(index),
                settings,
            )?);
        }
        Ok(consumers)
    }

    /// Opens the connections that together read every partition.
    fn consumer_set(
        &mut self,
        connections: u32,
        ranges: &[Range<Offset>],
        read_mode: ReadMode,
        group: Option<&Arc<Positions>>,
        settings: &FetchSettings,
    ) -> Result<Vec<Box<dyn Fetcher>>> {
        let may_share = matches!(read_mode, ReadMode::Repeatedly);
        let assign = |partition: i32| {
            let Range { start, end } = ranges[partition as usize];
            AssignedPartition {
                cursor: Cursor {
                    partition,
                    start,
                    next: start,
                },
                end,
            }
        };
        let mut consumers = Vec::<Box<dyn Fetcher>>::new();
        for ConnectionPlan { leader, partitions } in
            plan::assign(self.topic, connections as usize, 1, may_share)?
        {
            self.check_interrupt()?;
            let connection = NonblockingConnection::new::<FetchRequest>(self.cluster.open(leader)?)?;
            let assigned = partitions.into_iter().map(assign).collect();
            let client_id = self.cluster.options().client_id.clone();
            consumers.push(Box::new(Consumer::new(
                FetchConnection::new(connection, client_id),
                self.topic,
                assigned,
                read_mode.clone(),
                group.cloned(),
                settings,
            )));
        }
        Ok(consumers)
    }

    /// Returns the measurement window of a run that starts at `start_ns` and does not produce. The window opens after
    /// the warm-up.
    pub(super) fn window<'w>(
        &self,
        settings: &'w CommonSettings,
        start_ns: u64,
        readers: u32,
    ) -> MeasurementWindow<'w>
    where
        'a: 'w,
    {
        let from_ns = start_ns + settings.warmup.as_nanos() as u64;
        let span_ns = from_ns..from_ns + settings.duration.as_nanos() as u64;
        MeasurementWindow {
            settings,
            span_ns,
            interrupted: self.interrupted,
            produces: false,
            acknowledges: false,
            readers,
            offered: None,
        }
    }

    /// Checks that each partition grew by exactly what was sent, at the offsets that were acknowledged.
    fn check_log(&mut self, workers: &[Worker], starts: &[Offset], acks: i16) -> Result<()> {
        let mut totals = vec![PartitionTotals::default(); starts.len()];
        for progress in workers
            .iter()
            .flat_map(Worker::producers)
            .flat_map(|producer| &producer.partitions)
        {
            let total = &mut totals[progress.partition as usize];
            total.sent_records += progress.sent_records;
            total.acknowledged.merge(progress.acknowledged);
        }
        // With `acks=0` or `acks=1`, the high watermark may not have reached the last records yet. So a log that
        // is too short is listed again until the timeout. With `acks=all` it fails the check at once.
        let mut ends = Vec::new();
        let listed = self.cluster.retry(|cluster| {
            ends = cluster.list_offsets(self.topic, LATEST)?;
            let grown_by = ends.iter().zip(starts).map(|(&end, &start)| end - start);
            let is_short = grown_by
                .zip(&totals)
                .any(|(records, total)| records < total.sent_records);
            let code = if is_short && acks != -1 {
                ErrorCode::OFFSET_NOT_AVAILABLE
            } else {
                ErrorCode::NONE
            };
            client::check(code, None, || "find every record that was sent".to_owned())
        });
        for (index, (&end, &start)) in ends.iter().zip(starts).enumerate() {
            let partition = index as i32;
            check_count(partition, totals[index].sent_records, start, end)?;
            totals[index].acknowledged.check_offsets(partition, start)?;
        }
        Ok(listed?)
    }

    fn check_interrupt(&self) -> Result<()> {
        if self.interrupted.load(Ordering::Relaxed) {
            Err(BenchError::Interrupted)
        } else {
            Ok(())
        }
    }
}

/// What all producers together sent to one partition, and what was acknowledged.
#[derive(Clone, Default)]
struct PartitionTotals {
    sent_records: i64,
    acknowledged: AcknowledgedOffsets,
}

/// Builds the run's batch. With `--linger`, it holds only as many records as one of the `producers` gets for each
/// partition of a request in that time.
fn lingering_batch(settings: &Produce, producers: usize) -> Result<Batch> {
    let full = Batch::new(&settings.common)?;
    let (Some(rate), Some(linger)) = (settings.rate, settings.linger) else {
        return Ok(full);
    };
    let open_batches = producers as f64 * f64::from(settings.partitions_per_request);
    let records = rate.records_per_s(&full.header) * linger.as_secs_f64() / open_batches;
    Batch::with_at_most((records as i32).max(1), &settings.common)
}

/// Returns the settings of the produce run that writes the records for a consume run or a queue run.
fn fill_settings(common: &CommonSettings, fill_bytes: usize, topic: &Topic) -> Produce {
    let record_bytes = (common.record_size + common.key_size.unwrap_or(0)).max(1);
    let connections = topic.leaders.len().min(4) as u32;
    Produce {
        common: CommonSettings {
            connections,
            warmup: Duration::ZERO,
            duration: MAX_FILL_DURATION,
            ..common.clone()
        },
        in_flight: MAX_IDEMPOTENT_IN_FLIGHT,
        partitions_per_request: 1,
        acks: -1,
        no_idempotence: false,
        rate: None,
        linger: None,
        spin: Duration::ZERO,
        records: Some(fill_bytes.div_ceil(record_bytes) as u64),
    }
}

/// Creates a queue for each partition of each producer, through which it tells the consumer which batches to
/// expect. Returns the consumers' side of those queues.
fn track_unreceived_batches(producers: &mut [Producer]) -> UnreceivedByProducer {
    let mut unreceived_by_producer = UnreceivedByProducer::default();
    for producer in producers {
        let id = producer.id();
        for progress in &mut producer.partitions {
            let queue = unreceived_by_producer
                .entry((progress.partition, id))
                .or_default();
            progress.unreceived.push(Arc::clone(queue));
        }
    }
    unreceived_by_producer
}

fn thread_count(settings: &CommonSettings) -> usize {
    settings.cpus.as_ref().map_or(1, |cpus| cpus.0.len())
}

/// Creates a worker for each thread that has work, and spreads the consumers over them. The caller gives producers to
/// the first `senders` workers, so the consumers are assigned starting from the last.
pub(super) fn workers<'a>(
    window: &MeasurementWindow,
    senders: usize,
    consumers: Vec<Box<dyn Fetcher>>,
) -> Vec<Worker<'a>> {
    let settings = window.settings;
    let threads = thread_count(settings).min(senders + consumers.len());
    let timeout_ns = settings.timeout.as_nanos() as u64;
    let worker = |consumers| Worker {
        producer_set: None,
        consumers,
        stats: ThreadStats::new(window.span_ns.clone()),
        timeout_ns,
    };
    distribute(consumers, threads)
        .into_iter()
        .rev()
        .map(worker)
        .collect()
}

/// Distributes the items round-robin into `group_count` groups.
fn distribute<T>(items: Vec<T>, group_count: usize) -> Vec<Vec<T>> {
    let mut groups: Vec<_> = (0..group_count).map(|_| Vec::new()).collect();
    items
        .into_iter()
        .enumerate()
        .for_each(|(index, item)| groups[index % group_count].push(item));
    groups
}
