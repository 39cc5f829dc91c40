//! Prints a partition's share state for `raudal log dump`.

use std::io::{self, Write};

use serde_json::json;

use crate::protocol::ids::Offset;
use crate::storage::delivery_state::{StoredState, StoredStatus};
use crate::storage::share_state::GroupShareState;
use crate::tools::inspect::FoundShareState;

/// Consecutive offsets that have the same status and delivery count.
#[derive(serde::Serialize)]
struct Range {
    first_offset: i64,
    last_offset: i64,
    status: &'static str,
    deliveries: u8,
}

fn ranges_of(state: &StoredState) -> Vec<Range> {
    let mut next = state.start_offset.0;
    let ranges = state.ranges.iter().map(|range| {
        let first_offset = next;
        next = next.saturating_add(range.len.into());
        Range {
            first_offset,
            last_offset: next.saturating_sub(1),
            status: match range.status {
                StoredStatus::Available => "available",
                StoredStatus::Done => "done",
                StoredStatus::Rejected => "rejected",
                StoredStatus::Exhausted => "exhausted",
            },
            deliveries: range.delivery_count,
        }
    });
    ranges.collect()
}

pub fn write_share_state(found: &FoundShareState, json: bool, out: &mut impl Write) -> io::Result<()> {
    if json {
        let fields = json!({
            "file": found.path.to_string_lossy(),
            "leader_epoch": found.version.leader_epoch.0,
            "sequence": found.version.sequence,
            "from_journal": found.is_journaled,
        });
        writeln!(out, "{}", json!({ "share_state": fields }))?;
    } else {
        let source = if found.is_journaled {
            ", read from the journal"
        } else {
            ""
        };
        writeln!(out, "{}: version {}{source}", found.path.display(), found.version)?;
    }
    (found.groups.iter()).try_for_each(|group| write_group(group, json, out))
}

fn write_group(group: &GroupShareState, json: bool, out: &mut impl Write) -> io::Result<()> {
    let id = &group.group_id;
    let state = StoredState::decode(&group.value).map_err(|error| {
        io::Error::other(format!("the state of share group {id:?} is unreadable: {error}"))
    })?;
    let valid_below = Some(group.valid_below).filter(|&offset| offset < Offset(i64::MAX));
    let ranges = ranges_of(&state);
    if json {
        let fields = json!({
            "id": id,
            "start_offset": state.start_offset.0,
            "started": state.is_started,
            "state_epoch": state.state_epoch,
            "valid_below": valid_below.map(|offset| offset.0),
            "ranges": ranges,
        });
        return writeln!(out, "{}", json!({ "share_group": fields }));
    }
    let StoredState {
        start_offset,
        is_started,
        state_epoch,
        ..
    } = state;
    write!(
        out,
        "  group={id:?} start={start_offset} started={is_started} state_epoch={state_epoch}"
    )?;
    if let Some(offset) = valid_below {
        write!(out, " valid_below={offset}")?;
    }
    writeln!(out)?;
    ranges.iter().try_for_each(|range| {
        let Range {
            first_offset,
            last_offset,
            status,
            deliveries,
        } = range;
        writeln!(
            out,
            "    offsets={first_offset}-{last_offset} {status} deliveries={deliveries}"
        )
    })
}
