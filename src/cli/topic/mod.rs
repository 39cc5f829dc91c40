//! `raudal topic`: its subcommands, and the implementation of `create`, `list`, `describe` and `delete`.

mod change;
mod tiered;

use std::collections::BTreeMap;
use std::io::{self, Write};

use clap::{Args, Subcommand, value_parser};
use serde::Serialize;
use serde_json::json;

use super::config::write_settings;
use super::partitions::list_offset;
use super::stdout::{Stdout, print};
use super::text::{cell, joined, write_json, write_line, write_table};
use super::unreadable::{Unreadable, error_cell, fail_on_any, read_once_settled};
use super::{ClientArgs, CommandResult};
use crate::client::{self, Cluster, check, new_topic, was_changed};
use crate::config::is_tiered;
use crate::config::spelling::parse_assignment;
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::special_timestamp::{EARLIEST, LATEST};
use crate::protocol::wire::{ErrorCode, MetadataPartition, MetadataTopic, config_source, resource_type};
use crate::util::words::count;

#[derive(Args)]
pub struct TopicArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Subcommand)]
enum Action {
    /// Create a topic
    Create(CreateArgs),
    /// List the topics
    List,
    /// Show a topic's settings, and each partition's leader and offsets
    Describe { name: String },
    /// Change a topic's settings
    Alter(change::AlterArgs),
    /// Give a topic more partitions, which moves keys
    AddPartitions(change::AddPartitionsArgs),
    /// Delete a topic's oldest records
    Trim(change::TrimArgs),
    /// Delete a topic and its records
    Delete {
        name: String,
        /// Succeed if there is no such topic
        #[arg(long)]
        if_exists: bool,
    },
}

#[derive(Args)]
struct CreateArgs {
    name: String,
    /// The number of partitions [default: the broker's]
    #[arg(long, short, value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// The number of copies, each on a node of its own [default: the broker's]
    #[arg(long, short, value_name = "N", value_parser = value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A topic setting, such as retention.ms=7d; may be repeated
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    config: Vec<(String, String)>,
    /// Succeed if the topic exists already
    #[arg(long)]
    if_not_exists: bool,
}

pub fn run(TopicArgs { action, client }: TopicArgs) -> CommandResult {
    let cluster = &mut client.connect()?;
    print(|out| match action {
        Action::Create(args) => create(cluster, &args, client.json, out),
        Action::List => list(cluster, client.json, out),
        Action::Describe { name } => describe(cluster, name, client.json, out),
        Action::Alter(args) => change::alter(cluster, &args, client.json, out),
        Action::AddPartitions(args) => change::add_partitions(cluster, &args, client.json, out),
        Action::Trim(args) => change::trim(cluster, &args, client.json, out),
        Action::Delete { name, if_exists } => delete(cluster, &name, if_exists, client.json, out),
    })
}

fn create(cluster: &mut Cluster, args: &CreateArgs, json: bool, out: &mut Stdout) -> CommandResult {
    let name = &args.name;
    let topic = new_topic(
        name,
        args.partitions.unwrap_or(-1),
        args.replication_factor.unwrap_or(-1),
        &args.config,
    );
    let created = was_changed(
        cluster.create_topic(topic),
        args.if_not_exists,
        ErrorCode::TOPIC_ALREADY_EXISTS,
    )?;
    let topic = cluster.wait_for_leaders(name)?;
    let id = topic.id.to_string();
    let partition_count = topic.leaders.len();
    let factor = cluster.retry(|cluster| cluster.replication_factor(name))?;
    let shape = format!(
        "{} and replication factor {factor}",
        count(partition_count, "partition")
    );
    if json {
        let summary = json!({
            "name": name, "id": id, "partitions": partition_count, "replication_factor": factor, "created": created,
        });
        writeln!(out, "{summary}")?;
    } else if created {
        writeln!(out, "Created topic {name} with {shape}.")?;
        write_settings(&args.config.iter().cloned().collect(), Some(factor), out)?;
    } else {
        writeln!(out, "Topic {name} exists already, with {shape}.")?;
    }
    Ok(())
}

fn delete(cluster: &mut Cluster, name: &str, if_exists: bool, json: bool, out: &mut Stdout) -> CommandResult {
    let deleted = was_changed(
        cluster.delete_topic(name),
        if_exists,
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
    )?;
    match (json, deleted) {
        (true, _) => writeln!(out, "{}", json!({ "name": name, "deleted": deleted }))?,
        (false, true) => writeln!(out, "Deleted topic {name}.")?,
        (false, false) => writeln!(out, "There is no topic {name}.")?,
    }
    Ok(())
}

fn list(cluster: &mut Cluster, json: bool, out: &mut Stdout) -> CommandResult {
    let mut topics = cluster.metadata(None)?.topics;
    topics.sort_by(|a, b| a.name.cmp(&b.name));
    if json {
        let entry = |topic: &MetadataTopic| json!({ "name": topic.name, "id": topic.topic_id.to_string(), "partitions": topic.partitions.len() });
        write_json(&Vec::from_iter(topics.iter().map(entry)), out)?;
    } else {
        topics
            .iter()
            .flat_map(|topic| &topic.name)
            .try_for_each(|name| write_line(name, out))?;
    }
    Ok(())
}

/// The report of `topic describe`. Its fields are the JSON output.
#[derive(Serialize)]
struct Description {
    name: String,
    id: String,
    /// The settings that the topic overrides. The broker's defaults are left out.
    configs: BTreeMap<String, String>,
    partitions: Vec<PartitionState>,
}

#[derive(Serialize)]
struct PartitionState {
    partition: i32,
    leader: i32,
    leader_epoch: i32,
    replicas: Vec<i32>,
    isr: Vec<i32>,
    start_offset: Option<i64>,
    end_offset: Option<i64>,
    #[serde(flatten)]
    tiered: Option<tiered::TieredOffsets>,
    /// The reason that an offset is unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Unreadable>,
}

fn describe(cluster: &mut Cluster, name: String, json: bool, out: &mut Stdout) -> CommandResult {
    let mut description = Description {
        id: topic_metadata(cluster, &name)?.topic_id.to_string(),
        configs: overridden_settings(cluster, &name)?,
        partitions: read_once_settled(|| partition_states(cluster, &name), |state| state.error.as_ref())?,
        name,
    };
    if is_tiered(&description.configs) {
        tiered::add_offsets(cluster, &description.name, &mut description.partitions);
    }
    let printed = if json {
        write_json(&description, out)
    } else {
        write_description(&description, out)
    };
    fail_on_any(description.partitions.iter().flat_map(|state| &state.error))?;
    Ok(printed?)
}

fn topic_metadata(cluster: &mut Cluster, name: &str) -> client::Result<MetadataTopic> {
    let topic = cluster.metadata(Some(&[name]))?.topics.pop();
    let code = topic
        .as_ref()
        .map_or(ErrorCode::UNKNOWN_SERVER_ERROR, |topic| topic.error_code);
    check(code, None, || format!("find topic {name}"))?;
    Ok(topic.unwrap_or_default())
}

fn partition_states(cluster: &mut Cluster, name: &str) -> client::Result<Vec<PartitionState>> {
    let mut partitions = topic_metadata(cluster, name)?.partitions;
    partitions.sort_by_key(|partition| partition.partition_index);
    Ok(partitions
        .iter()
        .map(|found| partition_state(cluster, name, found))
        .collect())
}

/// Returns the settings that are set on the topic itself.
fn overridden_settings(cluster: &mut Cluster, name: &str) -> client::Result<BTreeMap<String, String>> {
    let overridden = cluster
        .any_broker()?
        .describe_settings(resource_type::TOPIC, name)?
        .into_iter()
        .filter(|config| config.config_source == config_source::TOPIC);
    Ok(overridden
        .map(|config| (config.name, config.value.unwrap_or_default()))
        .collect())
}

/// Describes one partition, and asks its leader for its start and end offsets. A failure goes into the
/// `error` field, so that the other partitions are still shown.
fn partition_state(cluster: &mut Cluster, topic: &str, found: &MetadataPartition) -> PartitionState {
    let ids = |brokers: &[BrokerId]| brokers.iter().map(|broker| broker.0).collect();
    let start = list_offset(cluster, topic, found.partition_index, found.leader_id, EARLIEST);
    let end = list_offset(cluster, topic, found.partition_index, found.leader_id, LATEST);
    PartitionState {
        partition: found.partition_index,
        leader: found.leader_id.0,
        leader_epoch: found.leader_epoch.0,
        replicas: ids(&found.replica_nodes),
        isr: ids(&found.isr_nodes),
        error: start.as_ref().and(end.as_ref()).err().map(Unreadable::from),
        start_offset: start.ok().map(|offset| offset.0),
        end_offset: end.ok().map(|offset| offset.0),
        tiered: None,
    }
}

fn write_description(topic: &Description, out: &mut Stdout) -> io::Result<()> {
    writeln!(out, "Topic {}, id {}", topic.name, topic.id)?;
    let fewest_replicas = topic.partitions.iter().map(|state| state.replicas.len()).min();
    write_settings(&topic.configs, fewest_replicas, out)?;
    let rows = topic.partitions.iter().map(|state| {
        [
            state.partition.to_string(),
            state.leader.to_string(),
            state.leader_epoch.to_string(),
            joined(&state.replicas, ","),
            joined(&state.isr, ","),
            cell(state.start_offset),
            cell(state.end_offset),
            error_cell(state.error.as_ref()),
        ]
    });
    write_table(
        [
            "PARTITION",
            "LEADER",
            "EPOCH",
            "REPLICAS",
            "ISR",
            "START",
            "END",
            "",
        ],
        rows,
        out,
    )?;
    tiered::write_offsets(&topic.partitions, out)
}
