//! The partitions in `raudal group describe` for a share group: their backlog, and what has become of their records.

use std::io;

use serde::Serialize;

use crate::cli::stdout::Stdout;
use crate::cli::text::{cell, write_table};
use crate::cli::unreadable::{Unreadable, error_cell};
use crate::client::{self, Cluster, PartitionName, check};

/// One partition of a share group. Kafka reports only the start offset and the backlog.
#[derive(Serialize)]
pub struct QueueProgress {
    topic: String,
    partition: i32,
    start_offset: Option<i64>,
    backlog: Option<i64>,
    in_flight: Option<i64>,
    redeliveries: Option<i64>,
    dead_letters: Option<i64>,
    waiting_dead_letters: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Unreadable>,
}

pub fn progress(cluster: &mut Cluster, group: &str) -> client::Result<Vec<QueueProgress>> {
    let rows = cluster.share_partitions(group)?.into_iter().map(|(name, state)| {
        let readable = check(state.error_code, state.error_message.as_deref(), || {
            format!("read the state of {name}")
        });
        let known = |value: i64| (readable.is_ok() && value >= 0).then_some(value);
        let PartitionName { topic, partition } = name;
        QueueProgress {
            topic,
            partition,
            start_offset: known(state.start_offset.0),
            backlog: known(state.lag),
            in_flight: known(state.in_flight),
            redeliveries: known(state.redeliveries),
            dead_letters: known(state.dead_letters),
            waiting_dead_letters: known(state.waiting_dead_letters),
            error: readable.as_ref().err().map(Unreadable::from),
        }
    });
    Ok(rows.collect())
}

pub fn write_partitions(partitions: &[QueueProgress], out: &mut Stdout) -> io::Result<()> {
    let headings = [
        "TOPIC",
        "PARTITION",
        "START",
        "BACKLOG",
        "IN-FLIGHT",
        "REDELIVERIES",
        "DEAD-LETTERS",
        "",
    ];
    let rows = partitions.iter().map(|progress| {
        let note = match progress.waiting_dead_letters {
            Some(waiting @ 1..) => format!("{waiting} waiting for the dead-letter topic"),
            _ => error_cell(progress.error.as_ref()),
        };
        [
            progress.topic.clone(),
            progress.partition.to_string(),
            cell(progress.start_offset),
            cell(progress.backlog),
            cell(progress.in_flight),
            cell(progress.redeliveries),
            cell(progress.dead_letters),
            note,
        ]
    });
    write_table(headings, rows, out)
}
