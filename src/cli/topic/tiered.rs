//! The part of `topic describe` that shows where a tiered topic's records lie.

use std::io::{self, Write};

use serde::Serialize;

use super::PartitionState;
use crate::cli::partitions::list_offset;
use crate::cli::stdout::Stdout;
use crate::cli::text::{cell, write_table};
use crate::client::Cluster;
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::special_timestamp::{EARLIEST_LOCAL, EARLIEST_PENDING_UPLOAD};

/// An offset is `None` if the leader does not tell it.
#[derive(Serialize)]
pub struct TieredOffsets {
    local_start_offset: Option<i64>,
    uploaded_end_offset: Option<i64>,
}

/// Asks the leaders for the tiered offsets of the partitions that they have just described.
pub fn add_offsets(cluster: &mut Cluster, topic: &str, partitions: &mut [PartitionState]) {
    for state in partitions.iter_mut().filter(|state| state.error.is_none()) {
        let mut list = |timestamp| {
            let listed = list_offset(cluster, topic, state.partition, BrokerId(state.leader), timestamp);
            listed.ok().map(|offset| offset.0).filter(|offset| *offset >= 0)
        };
        state.tiered = Some(TieredOffsets {
            local_start_offset: list(EARLIEST_LOCAL),
            uploaded_end_offset: list(EARLIEST_PENDING_UPLOAD),
        });
    }
}

/// Writes a table of the tiered offsets, if there are any.
pub fn write_offsets(partitions: &[PartitionState], out: &mut Stdout) -> io::Result<()> {
    let row = |state: &PartitionState| {
        let offsets = state.tiered.as_ref()?;
        Some([
            state.partition.to_string(),
            cell(offsets.local_start_offset),
            cell(offsets.uploaded_end_offset),
        ])
    };
    let rows = Vec::from_iter(partitions.iter().filter_map(row));
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(out)?;
    write_table(
        ["PARTITION", "LOCAL-START", "UPLOADED-END"],
        rows.into_iter(),
        out,
    )
}
