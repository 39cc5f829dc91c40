//! `raudal group describe`: shows a group's members, and how far it has read each partition.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use super::describe_share;
use crate::cli::CommandResult;
use crate::cli::partitions::list_offset;
use crate::cli::retry::with_retries;
use crate::cli::stdout::Stdout;
use crate::cli::text::{cell, write_json, write_line, write_table};
use crate::cli::unreadable::{Unreadable, error_cell, fail_on_any, read_once_settled};
use crate::client::{self, Cluster, Group, GroupMember, PartitionName};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::special_timestamp::LATEST;

/// The command's report. Its fields are the JSON output.
#[derive(Serialize)]
struct Description<'a, T> {
    #[serde(flatten)]
    header: Header<'a>,
    partitions: &'a [T],
}

/// The part of the report that is the same for every type of group.
#[derive(Serialize)]
struct Header<'a> {
    group: &'a str,
    coordinator: i32,
    #[serde(flatten)]
    found: &'a Group,
}

/// How far the group has read one partition.
#[derive(Default, Serialize)]
struct Progress<'a> {
    topic: String,
    partition: i32,
    committed_offset: Option<i64>,
    end_offset: Option<i64>,
    lag: Option<i64>,
    /// The id of the member that the partition is assigned to.
    owner: Option<&'a str>,
    /// The reason that the end offset is unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Unreadable>,
}

pub fn run(cluster: &mut Cluster, group: &str, json: bool, out: &mut Stdout) -> CommandResult {
    let found = with_retries(cluster, |cluster| cluster.describe_group(group))?;
    let mut found = found.ok_or_else(|| format!("there is no classic, consumer or share group {group}"))?;
    found.members.sort_by(|a, b| a.id.cmp(&b.id));
    let header = Header {
        group,
        coordinator: with_retries(cluster, |cluster| cluster.coordinator(group))?.0,
        found: &found,
    };
    if found.is_share_group() {
        let read = || with_retries(cluster, |cluster| describe_share::progress(cluster, group));
        report(
            header,
            read,
            |row| row.error.as_ref(),
            describe_share::write_partitions,
            json,
            out,
        )
    } else {
        let read = || with_retries(cluster, |cluster| progress(cluster, group, &found.members));
        report(
            header,
            read,
            |row| row.error.as_ref(),
            write_partitions,
            json,
            out,
        )
    }
}

/// Reads the partitions' rows and prints the report. It then fails if any partition could not be read.
fn report<T: Serialize>(
    header: Header<'_>,
    read: impl FnMut() -> client::Result<Vec<T>>,
    error_of: fn(&T) -> Option<&Unreadable>,
    write_rows: fn(&[T], &mut Stdout) -> io::Result<()>,
    json: bool,
    out: &mut Stdout,
) -> CommandResult {
    let partitions = &read_once_settled(read, error_of)?;
    let printed = if json {
        write_json(&Description { header, partitions }, out)
    } else if partitions.is_empty() {
        write_header(&header, out)
    } else {
        write_header(&header, out)
            .and_then(|()| writeln!(out))
            .and_then(|()| write_rows(partitions, out))
    };
    fail_on_any(partitions.iter().filter_map(error_of))?;
    Ok(printed?)
}

/// Returns the progress of every partition that has a committed offset or is assigned to a member.
fn progress<'a>(
    cluster: &mut Cluster,
    group: &str,
    members: &'a [GroupMember],
) -> client::Result<Vec<Progress<'a>>> {
    let mut known = BTreeMap::<_, Progress>::new();
    for (topic, offsets) in cluster.committed_offsets(group)? {
        for (partition, offset) in offsets {
            known
                .entry(PartitionName::new(&topic, partition))
                .or_default()
                .committed_offset = Some(offset.0);
        }
    }
    for member in members {
        for (topic, partitions) in &member.assignment {
            for &partition in partitions {
                known
                    .entry(PartitionName::new(topic, partition))
                    .or_default()
                    .owner = Some(&member.id);
            }
        }
    }
    let mut topics: Vec<_> = known.keys().map(|name| name.topic.as_str()).collect();
    topics.dedup();
    let leaders = find_leaders(cluster, &topics)?;
    let mut partitions = Vec::new();
    for (name, progress) in known {
        let end = match leaders.get(&name) {
            Some(&leader) => list_offset(cluster, &name.topic, name.partition, leader, LATEST)
                .map_err(|error| Unreadable::from(&error)),
            None => Err(Unreadable {
                message: format!("there is no partition {name}"),
                may_pass: false,
            }),
        };
        let end_offset = end.as_ref().ok().map(|end| end.0);
        let lag = end_offset
            .zip(progress.committed_offset)
            .map(|(end, committed)| end.saturating_sub(committed));
        let PartitionName { topic, partition } = name;
        partitions.push(Progress {
            topic,
            partition,
            end_offset,
            lag,
            error: end.err(),
            ..progress
        });
    }
    Ok(partitions)
}

/// Returns the leader of each partition of `topics`.
fn find_leaders(cluster: &mut Cluster, topics: &[&str]) -> client::Result<BTreeMap<PartitionName, BrokerId>> {
    let mut leaders = BTreeMap::new();
    for topic in cluster.metadata(Some(topics))?.topics {
        let name = topic.name.unwrap_or_default();
        for partition in &topic.partitions {
            leaders.insert(
                PartitionName::new(&name, partition.partition_index),
                partition.leader_id,
            );
        }
    }
    Ok(leaders)
}

fn write_header(header: &Header, out: &mut Stdout) -> io::Result<()> {
    let Header {
        group,
        coordinator,
        found,
    } = header;
    let Group {
        kind, state, members, ..
    } = found;
    let [protocol, assignor] = [&found.protocol_type, &found.assignor].map(Some).map(cell);
    let facts = format!("type {kind}, protocol {protocol}, assignor {assignor}, coordinator {coordinator}");
    write_line(format!("Group {group} is {state}: {facts}"), out)?;
    if !members.is_empty() {
        writeln!(out)?;
        write_table(
            ["MEMBER", "INSTANCE", "CLIENT", "HOST", "PARTITIONS"],
            members.iter().map(member_row),
            out,
        )?;
    }
    Ok(())
}

fn write_partitions(partitions: &[Progress], out: &mut Stdout) -> io::Result<()> {
    let headings = ["TOPIC", "PARTITION", "COMMITTED", "END", "LAG", "OWNER", ""];
    write_table(headings, partitions.iter().map(partition_row), out)
}

fn member_row(member: &GroupMember) -> [String; 5] {
    let GroupMember {
        id,
        instance_id,
        client_id,
        host,
        ..
    } = member;
    [
        Some(id),
        instance_id.as_ref(),
        Some(client_id),
        Some(host),
        Some(&member.assignment_text()),
    ]
    .map(cell)
}

fn partition_row(progress: &Progress) -> [String; 7] {
    [
        progress.topic.clone(),
        progress.partition.to_string(),
        cell(progress.committed_offset),
        cell(progress.end_offset),
        cell(progress.lag),
        cell(progress.owner),
        error_cell(progress.error.as_ref()),
    ]
}
