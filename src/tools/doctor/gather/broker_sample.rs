//! One sample of one broker: whether it can be reached, its offsets, its disks and its groups.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::groups::{self, Commits};
use super::worker_pool::Shift;
use crate::client::{self, ClientError, Connection, PartitionName, by_topic, check};
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::special_timestamp::{EARLIEST, LATEST};
use crate::protocol::wire::{
    ConfigResource, DescribeConfigsRequest, DescribeLogDirsRequest, DescribedResource, ErrorCode,
    ListOffsetsPartition, ListOffsetsRequest, ListOffsetsTopic, MetadataRequest, resource_type,
};
use crate::tools::doctor::observed::{RECENT_S, Settings};
use crate::tools::doctor::report::Cause;

const PARTITIONS_PER_REQUEST: usize = 2000;
const BROKER_SETTINGS: [&str; 4] = [
    "message.max.bytes",
    "socket.request.max.bytes",
    "raudal.max.decompressed.bytes",
    "raudal.disk.reserve.bytes",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Round {
    First,
    Second,
}

pub struct Stop {
    pub id: BrokerId,
    pub address: String,
    pub cluster_id: Arc<str>,
    pub led: Vec<PartitionName>,
    /// How many brokers share the bounds.
    pub brokers: usize,
    pub round: Round,
}

#[derive(Default)]
pub struct Visit {
    pub failure: Option<String>,
    pub certificate_expiry_ms: Option<i64>,
    pub settings: Settings,
    /// Where each log starts, or in the second round where its recent records do.
    pub marks: BTreeMap<PartitionName, Offset>,
    pub ends: BTreeMap<PartitionName, Offset>,
    pub ends_at: Option<Instant>,
    pub dirs: Vec<Dir>,
    pub dirs_at: Option<Instant>,
    pub groups: BTreeMap<String, Commits>,
}

pub struct Dir {
    pub path: String,
    /// Total and free bytes.
    pub space: Option<(f64, f64)>,
    pub sizes: BTreeMap<PartitionName, f64>,
}

pub fn visit(stop: Stop, shift: &mut Shift) -> (BrokerId, Visit) {
    let mut visit = Visit::default();
    let reached = reach(&stop, shift);
    visit.failure = reached.as_ref().err().filter(|error| is_the_ports_fault(error)).map(ToString::to_string);
    let Some(mut broker) = shift.gaps.take("brokers, with their partitions and groups", 1, reached) else {
        return (stop.id, visit);
    };
    visit.certificate_expiry_ms = broker.certificate_validity().map(|it| it.not_after.as_millisecond());
    let mark = match stop.round {
        Round::First => {
            visit.settings =
                shift.ask("settings of brokers", 1, || settings(&mut broker, stop.id)).unwrap_or_default();
            EARLIEST
        }
        Round::Second => super::wall_ms() - RECENT_S as i64 * 1000,
    };
    visit.marks = offsets(&mut broker, stop.led.iter(), mark, shift);
    visit.ends = offsets(&mut broker, visit.marks.keys(), LATEST, shift);
    visit.ends_at = Some(Instant::now());
    visit.dirs = dirs(&mut broker, stop.id, shift);
    visit.dirs_at = Some(Instant::now());
    visit.groups = groups::read(&mut broker, &stop, shift);
    (stop.id, visit)
}

fn reach(stop: &Stop, shift: &Shift) -> client::Result<Connection> {
    let mut broker = shift.open(&stop.address)?;
    let request = MetadataRequest { topics: Some(Vec::new()), ..Default::default() };
    let found = broker.call(&request)?.cluster_id.unwrap_or_default();
    if found != *stop.cluster_id {
        let problem = format!("belongs to another cluster, {found}");
        return Err(ClientError::Protocol { address: stop.address.clone(), problem });
    }
    Ok(broker)
}

/// A refusal, or a certificate that is not trusted here, shows that the port works, and a lack of descriptors here shows nothing.
fn is_the_ports_fault(error: &ClientError) -> bool {
    match error {
        ClientError::Connect { cause, .. } => {
            !matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
        }
        ClientError::Security { .. } => false,
        error => error.code().is_none(),
    }
}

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
    DescribeConfigsRequest { resources: names.map(resource).collect(), ..Default::default() }
}

pub fn settings_in(found: DescribedResource) -> client::Result<Settings> {
    check(found.error_code, found.error_message.as_deref(), || {
        format!("read the settings of {}", found.resource_name)
    })?;
    Ok(Settings(found.configs.into_iter().filter_map(|config| Some((config.name, config.value?))).collect()))
}

fn settings(broker: &mut Connection, id: BrokerId) -> client::Result<Settings> {
    let request = settings_request(resource_type::BROKER, [id.to_string()].iter(), &BROKER_SETTINGS);
    settings_in(broker.call(&request)?.results.pop().unwrap_or_default())
}

const OFFSETS: &str = "offsets of partitions";

fn offsets<'a>(
    broker: &mut Connection,
    names: impl Iterator<Item = &'a PartitionName>,
    timestamp: i64,
    shift: &mut Shift,
) -> BTreeMap<PartitionName, Offset> {
    let mut offsets = BTreeMap::new();
    for names in Vec::from_iter(names).chunks(PARTITIONS_PER_REQUEST) {
        let asked = names.iter().map(|&name| {
            (name, ListOffsetsPartition { partition_index: name.partition, timestamp, ..Default::default() })
        });
        let request = ListOffsetsRequest {
            replica_id: BrokerId::NONE,
            isolation_level: 0,
            topics: by_topic(asked).map(|(name, partitions)| ListOffsetsTopic { name, partitions }).collect(),
            timeout_ms: shift.options.request_timeout.as_millis().try_into().unwrap_or(i32::MAX),
        };
        for topic in shift.ask(OFFSETS, names.len(), || broker.call(&request)).unwrap_or_default().topics {
            // A topic that has been deleted since is no gap.
            let is_there = |code| code != ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
            for found in topic.partitions.iter().filter(|found| is_there(found.error_code)) {
                let name = PartitionName::new(&topic.name, found.partition_index);
                let listed = check(found.error_code, None, || format!("list the offsets of {name}"));
                offsets.extend(shift.gaps.take(OFFSETS, 1, listed).map(|()| (name, found.offset)));
            }
        }
    }
    offsets
}

fn dirs(broker: &mut Connection, id: BrokerId, shift: &mut Shift) -> Vec<Dir> {
    const WHAT: &str = "disks of brokers";
    let action = || format!("describe the log directories of broker {id}");
    let found = shift.ask(WHAT, 1, || {
        let response = broker.call(&DescribeLogDirsRequest { topics: None })?;
        check(response.error_code, None, action).map(|()| response.results)
    });
    let mut dirs = Vec::new();
    for dir in found.unwrap_or_default() {
        if shift.gaps.take(WHAT, 1, check(dir.error_code, None, action)).is_none() {
            continue;
        }
        let space = (dir.total_bytes > 0).then_some((dir.total_bytes as f64, dir.usable_bytes as f64));
        if space.is_none() {
            shift.gaps.note(WHAT, Cause::Failed, 1, format!("broker {id} does not tell its free space"));
        }
        let sizes = dir.topics.iter().flat_map(|topic| {
            let current = topic.partitions.iter().filter(|found| !found.is_future_key);
            current.map(|found| {
                (PartitionName::new(&topic.name, found.partition_index), found.partition_size as f64)
            })
        });
        dirs.push(Dir { sizes: sizes.collect(), path: dir.log_dir, space });
    }
    dirs
}
