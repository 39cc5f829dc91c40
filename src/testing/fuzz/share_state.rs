//! Fuzzes the share state. An input is the content of a `share.state` file without its checksum, and then the journal
//! entries to replay on it. The values that result are loaded as a leader loads them, and stored again.

use super::{SEPARATOR, checksummed, encoded, parts};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::storage::delivery_state::{StoredRange, StoredState, StoredStatus};
use crate::storage::log::{SHARE_STATE_MAGIC, ShareFile};
use crate::storage::share_state::{GroupShareState, ShareState, ShareVersion};

const LOG_END: Offset = Offset(1000);

pub fn run(input: &[u8]) -> bool {
    let mut parts = parts(input);
    let bytes = checksummed(SHARE_STATE_MAGIC, parts.next().unwrap_or_default());
    let Ok(mut file) = ShareFile::parse(&bytes) else {
        return false;
    };
    parts.for_each(|entry| file.replay(entry));
    let is_complete = file.find_loss(ShareVersion::NONE).is_none();
    let mut leader = file.state;
    leader.take_over(LeaderEpoch(5), ShareVersion::NONE, LOG_END);
    let mut follower = ShareState::default();
    (follower.apply(&leader.changes_since(ShareVersion::NONE))).expect("the leader is within the limits");
    assert_eq!(follower.all(), leader.all());
    leader.all().iter().all(load_and_store) && is_complete
}

fn load_and_store(group: &GroupShareState) -> bool {
    let Ok(mut state) = StoredState::decode(&group.value) else {
        return false;
    };
    state.forget_from(group.valid_below);
    let known_offsets: i64 = state.ranges.iter().map(|range| i64::from(range.len)).sum();
    assert!(state.start_offset + known_offsets <= LOG_END);
    let mut value = Vec::new();
    state.encode(&mut value);
    assert_eq!(StoredState::decode(&value), Ok(state));
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let statuses = [
        StoredStatus::Available,
        StoredStatus::Done,
        StoredStatus::Rejected,
    ];
    let mut state = ShareState::default();
    let mut changes = Vec::new();
    for (group_id, start) in [("a", 0), ("b", 500), ("a", 900)] {
        let progress = StoredState {
            start_offset: Offset(start),
            ranges: Vec::from(statuses.map(|status| StoredRange {
                len: 70,
                status,
                delivery_count: 2,
            })),
            ..StoredState::default()
        };
        let known = state.version();
        let mut value = Vec::new();
        progress.encode(&mut value);
        (state.put(LeaderEpoch(1), group_id, &value)).expect("it has room");
        changes.push(encoded(&state.changes_since(known)));
    }
    // A file holds the fields of a whole change, without the version that the change builds on.
    changes[0].drain(..encoded(&ShareVersion::NONE).len());
    vec![changes[0].clone(), changes.join(SEPARATOR)]
}
