//! Fuzzes the replica fetch protocol, by applying its messages to a log. Each part of an input is one frame, after a
//! byte that says whether a follower or a leader sent it.

use std::rc::Rc;

use super::{decode, encode};
use crate::broker::replication::messages::{
    FollowerMessage, LeaderMessage, LeaderOffsets, ReplicaFetch, ReplicaFetchResponse,
};
use crate::protocol::batch::{Compression, Header, Marker, ProducerSequence};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::{DivergingEpoch, Records};
use crate::storage::log::Log;
use crate::storage::share_state::ShareState;
use crate::testing::fuzz::batches::{fix_checksums, sample};
use crate::testing::fuzz::recovery::{open, read_all};
use crate::testing::fuzz::simulate;
use crate::testing::sim::Sim;

const FROM_FOLLOWER: u8 = 0;
const FROM_LEADER: u8 = 1;

pub fn run<'a>(frames: impl Iterator<Item = &'a [u8]>) -> bool {
    let conversation = async {
        let mut log = open().await.expect("it is new");
        for frame in frames {
            match frame.split_first()? {
                (&FROM_FOLLOWER, frame) => serve_fetches(&log, decode(frame)?).await?,
                (_, frame) => {
                    for response in decode::<LeaderMessage>(frame)?.responses {
                        log = apply_response(log, &response, frame).await?;
                    }
                }
            }
        }
        read_all(&log).await.ok()?;
        log.close().await.expect("the disk is sound");
        assert_eq!(
            open().await.expect("what was copied opens").end_offset(),
            log.end_offset()
        );
        Some(())
    };
    simulate(conversation).is_some()
}

/// Reads the log as a leader does to answer these replica fetches.
async fn serve_fetches(log: &Rc<Log<Sim>>, request: FollowerMessage) -> Option<()> {
    for fetch in request
        .fetches
        .iter()
        .filter(|fetch| fetch.end >= log.first_stored_offset())
    {
        log.epochs().end_of(fetch.last_epoch, log.end_offset());
        log.read_for_follower(fetch.end, 200).await.ok()?;
        log.overtake_share_version(fetch.leader_epoch, fetch.share_version);
        log.share_change_for_follower(fetch.share_version);
    }
    Some(())
}

/// Applies one replica fetch response as a follower does. Returns the log, which is a new one if the response has
/// truncated it or restarted it at another offset.
async fn apply_response(
    log: Rc<Log<Sim>>,
    response: &ReplicaFetchResponse,
    frame: &[u8],
) -> Option<Rc<Log<Sim>>> {
    if let Some(offset) = response.restart_at {
        return log.restart_at(offset).await.ok();
    } else if let Some(DivergingEpoch { end_offset, .. }) = response.diverging {
        (0..log.end_offset().0).contains(&end_offset.0).then_some(())?;
        return log.truncate(end_offset).await.ok();
    }
    if let Some(change) = &response.share_change {
        log.apply_share_change(change).ok()?;
    }
    let mut records = response.records.in_frame(frame).to_vec();
    fix_checksums(&mut records);
    log.append_as_follower(&records, response.leader_epoch).ok()?;
    log.offset_for_timestamp(0).await.ok()?;
    log.raise_high_watermark(response.leader_offsets.high_watermark);
    log.raise_start(response.leader_offsets.start.min(log.high_watermark()));
    Some(log)
}

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let from_leader = |response: ReplicaFetchResponse, records: &[u8]| {
        let responses = vec![ReplicaFetchResponse {
            records: Records::hole(records.len()),
            ..response
        }];
        [
            vec![FROM_LEADER],
            encode(
                &LeaderMessage {
                    responses,
                    ..LeaderMessage::default()
                },
                records,
            ),
        ]
        .concat()
    };
    let transaction = |base: i64, epoch: i32| {
        let (header, body) = sample(
            Compression::None,
            Some(ProducerSequence::new(ProducerId(5), 0, base as i32)),
            1,
        );
        let marker = Marker {
            commits: false,
            coordinator_epoch: 0,
        }
        .batch(ProducerIdAndEpoch::new(ProducerId(5), 0), 1);
        let placed = |(header, body): (Header, Vec<u8>), offset| {
            let header = Header {
                base_offset: Offset(offset),
                leader_epoch: LeaderEpoch(epoch),
                ..header
            };
            [&header.encode()[..], &body].concat()
        };
        let records = [
            placed((header.with_transactional(), body), base),
            placed(marker, base + 3),
        ]
        .concat();
        let offsets = LeaderOffsets {
            high_watermark: Offset(base),
            ..LeaderOffsets::default()
        };
        from_leader(
            ReplicaFetchResponse {
                leader_epoch: LeaderEpoch(epoch),
                leader_offsets: offsets,
                ..ReplicaFetchResponse::default()
            },
            &records,
        )
    };
    let diverging = Some(DivergingEpoch {
        epoch: LeaderEpoch(1),
        end_offset: Offset(8),
    });
    let truncation = from_leader(
        ReplicaFetchResponse {
            diverging,
            ..ReplicaFetchResponse::default()
        },
        &[],
    );
    let restart = from_leader(
        ReplicaFetchResponse {
            restart_at: Some(Offset(20)),
            ..ReplicaFetchResponse::default()
        },
        &[],
    );
    let mut share_state = ShareState::default();
    let share_changes = ["a", "b", "a"].map(|group_id| {
        let known = share_state.version();
        (share_state.put(LeaderEpoch(1), group_id, b"value")).expect("it has room");
        let response = ReplicaFetchResponse {
            share_change: Some(share_state.changes_since(known).into()),
            ..ReplicaFetchResponse::default()
        };
        from_leader(response, &[])
    });
    let fetches = FollowerMessage {
        fetches: vec![ReplicaFetch {
            end: Offset(3),
            ..ReplicaFetch::default()
        }],
        forgotten: vec![Default::default()],
        ..FollowerMessage::default()
    };
    vec![
        vec![
            transaction(0, 0),
            [vec![FROM_FOLLOWER], encode(&fetches, &[])].concat(),
        ],
        vec![
            transaction(0, 0),
            transaction(4, 1),
            transaction(8, 1),
            truncation,
            transaction(8, 2),
        ],
        vec![restart, transaction(20, 3)],
        share_changes.into(),
    ]
}
