//! Takes one sample of one broker: whether it can be reached, and its settings, offsets, disks and groups.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::groups::{self, GroupSample};
use super::worker_pool::JobContext;
use crate::client::{self, ClientError, Connection, PartitionName, by_topic, check};
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::special_timestamp::{EARLIEST, LATEST};
use crate::protocol::wire::{
    ConfigResource, DescribeConfigsRequest, DescribeLogDirsRequest, DescribedResource, ErrorCode,
    ListOffsetsPartition, ListOffsetsRequest, ListOffsetsTopic, MetadataRequest, SizedPartition,
    resource_type,
};
use crate::tools::doctor::report::Cause;
use crate::tools::doctor::snapshot::{RECENT_S, Settings, Uploads};

const PARTITIONS_PER_REQUEST: usize = 2000;
const BROKER_SETTINGS: [&str; 4] = [
    "message.max.bytes",
    "socket.request.max.bytes",
    "raudal.max.decompressed.bytes",
    "raudal.disk.reserve.bytes",
];

/// The doctor samples the brokers in two rounds, and works out rates from the difference. The second round skips a
/// broker whose address was unusable in the first.
#[derive(Clone, Copy, PartialEq)]
pub enum Round {
    First,
    Second,
}

/// The broker to sample, and what to ask it about.
pub struct SampleTarget {
    pub id: BrokerId,
    pub address: String,
    pub cluster_id: Arc<str>,
    pub led_partitions: Vec<PartitionName>,
    /// The number of brokers in the cluster. [`groups::read`] divides its limits on groups and offsets by this number.
    pub broker_count: usize,
    pub round: Round,
}

/// The answers of one broker in one round.
#[derive(Default)]
pub struct BrokerSample {
    /// Why a client cannot use the broker's advertised address.
    pub failure: Option<String>,
    pub certificate_expiry_ms: Option<i64>,
    pub settings: Settings,
    /// In the first round, each log's start offset. In the second, the offset of its first record in the last
    /// [`RECENT_S`] seconds, or [`Offset::NONE`] if it has no such record.
    pub starts: BTreeMap<PartitionName, Offset>,
    pub ends: BTreeMap<PartitionName, Offset>,
    /// When the end offsets were read.
    pub ends_at: Option<Instant>,
    pub dirs: Vec<LogDir>,
    /// When the log directories were read.
    pub dirs_at: Option<Instant>,
    pub groups: BTreeMap<String, GroupSample>,
}

/// One log directory, as DescribeLogDirs reports it.
pub struct LogDir {
    pub path: String,
    pub is_offline: bool,
    /// `None` if the broker does not report its disk space.
    pub space: Option<DiskSpace>,
    /// The size of each replica in bytes.
    pub sizes: BTreeMap<PartitionName, f64>,
    /// The uploads of the tiered partitions that the broker leads.
    pub uploads: BTreeMap<PartitionName, Uploads>,
}

pub struct DiskSpace {
    pub total_bytes: f64,
    pub free_bytes: f64,
}

/// Samples one broker. Whatever cannot be read is left empty, and is added to [`JobContext::unchecked`].
pub fn take(target: SampleTarget, context: &mut JobContext) -> (BrokerId, BrokerSample) {
    let mut sample = BrokerSample::default();
    let connected = connect(&target, context);
    sample.failure = connected
        .as_ref()
        .err()
        .filter(|error| is_port_unusable(error))
        .map(ToString::to_string);
    let Some(mut broker) =
        context
            .unchecked
            .ok_or_add("brokers, with their partitions and groups", 1, connected)
    else {
        return (target.id, sample);
    };
    sample.certificate_expiry_ms = broker
        .certificate_validity()
        .map(|validity| validity.not_after.as_millisecond());
    let start_timestamp = match target.round {
        Round::First => {
            sample.settings = context
                .try_request("settings of brokers", 1, || {
                    describe_settings(&mut broker, target.id)
                })
                .unwrap_or_default();
            EARLIEST
        }
        Round::Second => super::wall_ms() - RECENT_S as i64 * 1000,
    };
    sample.starts = list_offsets(
        &mut broker,
        target.led_partitions.iter(),
        start_timestamp,
        context,
    );
    sample.ends = list_offsets(&mut broker, sample.starts.keys(), LATEST, context);
    sample.ends_at = Some(Instant::now());
    sample.dirs = describe_log_dirs(&mut broker, target.id, context);
    sample.dirs_at = Some(Instant::now());
    sample.groups = groups::read(&mut broker, &target, context);
    (target.id, sample)
}

/// Connects to the broker, and verifies that it is the advertised one, of the cluster that is being examined.
fn connect(target: &SampleTarget, context: &JobContext) -> client::Result<Connection> {
    let mut broker = context.open(&target.address)?;
    let request = MetadataRequest {
        topics: Some(Vec::new()),
        ..Default::default()
    };
    let found = broker.call(&request)?.cluster_id.unwrap_or_default();
    if found != *target.cluster_id {
        let problem = format!("belongs to another cluster, {found}");
        return Err(ClientError::Protocol {
            address: target.address.clone(),
            problem,
        });
    }
    broker.check_identity(&target.cluster_id, target.id)?;
    Ok(broker)
}

/// Returns whether the error shows that clients cannot use the port. An error code from the broker, or a certificate
/// that this host does not trust, shows that the port works. If this process is out of file descriptors, the error says
/// nothing about the port.
fn is_port_unusable(error: &ClientError) -> bool {
    match error {
        ClientError::Connect { cause, .. } => {
            !matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
        }
        ClientError::Security { .. } => false,
        error => error.code().is_none(),
    }
}

/// Builds a DescribeConfigs request for the settings `keys` of each named resource.
pub fn settings_request<'a>(
    resource_type: i8,
    names: impl Iterator<Item = &'a String>,
    keys: &[&str],
) -> DescribeConfigsRequest {
    let resource = |name: &String| ConfigResource {
        resource_type,
        resource_name: name.clone(),
        configuration_keys: Some(keys.iter().map(|&key| key.to_owned()).collect()),
    };
    DescribeConfigsRequest {
        resources: names.map(resource).collect(),
        ..Default::default()
    }
}

/// Returns the settings in one result of DescribeConfigs, or its error.
pub fn parse_settings(found: DescribedResource) -> client::Result<Settings> {
    check(found.error_code, found.error_message.as_deref(), || {
        format!("read the settings of {}", found.resource_name)
    })?;
    Ok(Settings(
        found
            .configs
            .into_iter()
            .filter_map(|config| Some((config.name, config.value?)))
            .collect(),
    ))
}

fn describe_settings(broker: &mut Connection, id: BrokerId) -> client::Result<Settings> {
    let request = settings_request(resource_type::BROKER, [id.to_string()].iter(), &BROKER_SETTINGS);
    parse_settings(broker.call(&request)?.results.pop().unwrap_or_default())
}

const OFFSETS: &str = "offsets of partitions";

/// Returns the offset for `timestamp` in each partition. Partitions for which the broker fails to answer are left out.
fn list_offsets<'a>(
    broker: &mut Connection,
    names: impl Iterator<Item = &'a PartitionName>,
    timestamp: i64,
    context: &mut JobContext,
) -> BTreeMap<PartitionName, Offset> {
    let mut offsets = BTreeMap::new();
    for names in Vec::from_iter(names).chunks(PARTITIONS_PER_REQUEST) {
        let asked = names.iter().map(|&name| {
            (
                name,
                ListOffsetsPartition {
                    partition_index: name.partition,
                    timestamp,
                    ..Default::default()
                },
            )
        });
        let request = ListOffsetsRequest {
            replica_id: BrokerId::NONE,
            isolation_level: 0,
            topics: by_topic(asked)
                .map(|(name, partitions)| ListOffsetsTopic { name, partitions })
                .collect(),
            // A lookup in an object store that hangs must end before the doctor gives up on the whole request.
            timeout_ms: (context.options.request_timeout / 2)
                .as_millis()
                .try_into()
                .unwrap_or(i32::MAX),
        };
        for topic in context
            .try_request(OFFSETS, names.len(), || broker.call(&request))
            .unwrap_or_default()
            .topics
        {
            // A topic that has been deleted since the metadata was read is not reported as unchecked.
            let still_exists = |code| code != ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
            for found in topic
                .partitions
                .iter()
                .filter(|found| still_exists(found.error_code))
            {
                let name = PartitionName::new(&topic.name, found.partition_index);
                let listed = check(found.error_code, None, || format!("list the offsets of {name}"));
                offsets.extend(
                    context
                        .unchecked
                        .ok_or_add(OFFSETS, 1, listed)
                        .map(|()| (name, found.offset)),
                );
            }
        }
    }
    offsets
}

fn describe_log_dirs(broker: &mut Connection, id: BrokerId, context: &mut JobContext) -> Vec<LogDir> {
    const WHAT: &str = "disks of brokers";
    let action = || format!("describe the log directories of broker {id}");
    let found = context.try_request(WHAT, 1, || {
        let response = broker.call(&DescribeLogDirsRequest::default())?;
        check(response.error_code, None, action).map(|()| response.results)
    });
    let mut dirs = Vec::new();
    for dir in found.unwrap_or_default() {
        if dir.error_code == ErrorCode::KAFKA_STORAGE_ERROR {
            dirs.push(LogDir {
                path: dir.log_dir,
                is_offline: true,
                uploads: Default::default(),
                space: None,
                sizes: BTreeMap::new(),
            });
            continue;
        }
        if context
            .unchecked
            .ok_or_add(WHAT, 1, check(dir.error_code, None, action))
            .is_none()
        {
            continue;
        }
        let space = (dir.total_bytes > 0).then_some(DiskSpace {
            total_bytes: dir.total_bytes as f64,
            free_bytes: dir.usable_bytes as f64,
        });
        if space.is_none() {
            context.unchecked.add(
                WHAT,
                Cause::Failed,
                1,
                format!("broker {id} does not tell its free space"),
            );
        }
        let sizes = dir.topics.iter().flat_map(|topic| {
            let current = topic.partitions.iter().filter(|found| !found.is_future_key);
            current.map(|found| {
                (
                    PartitionName::new(&topic.name, found.partition_index),
                    found.partition_size as f64,
                )
            })
        });
        let uploads = dir.topics.iter().flat_map(|topic| {
            let named = |found: &SizedPartition| {
                Some((
                    PartitionName::new(&topic.name, found.partition_index),
                    uploads_of(found)?,
                ))
            };
            topic.partitions.iter().filter_map(named)
        });
        dirs.push(LogDir {
            sizes: sizes.collect(),
            uploads: uploads.collect(),
            path: dir.log_dir,
            is_offline: false,
            space,
        });
    }
    dirs
}

fn uploads_of(found: &SizedPartition) -> Option<Uploads> {
    (found.remote_bytes >= 0).then(|| Uploads {
        remote_bytes: found.remote_bytes as f64,
        unuploaded_bytes: found.unuploaded_bytes as f64,
        overdue_s: found.upload_overdue_ms.max(0) as f64 / 1000.0,
        failure: Some(found.upload_failure.clone()).filter(|failure| !failure.is_empty()),
    })
}
