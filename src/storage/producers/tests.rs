//! Tests of retries, of producer expiry, and of the limits on a shard's producers.

use super::*;
use crate::config::Settings;
use crate::protocol::batch::{BatchBuilder, Compression, ProducerSequence};
use crate::protocol::ids::ProducerIdAndEpoch;
use crate::storage::producer_budget::PRODUCER_BYTES;

const DAY_MS: i64 = 86_400_000;
const OVER_LIMIT: ErrorCode = ErrorCode::NOT_ENOUGH_REPLICAS;

/// Returns the budget of a shard that may remember this many producers.
fn budget(producers: usize) -> Rc<ProducerBudget> {
    let mut settings = Settings::default();
    settings.producer_memory_bytes = producers * PRODUCER_BYTES;
    Rc::new(ProducerBudget::new(&settings))
}

/// Returns the state after each of these producers has written one batch, whose offset, timestamp and append time all
/// equal its id.
fn written_by(ids: std::ops::Range<i64>, budget: &Rc<ProducerBudget>) -> Producers {
    let mut producers = Producers::new(budget, &[], &Default::default());
    ids.for_each(|id| {
        _ = producers.remember(
            &Header {
                max_timestamp_ms: id,
                ..batch(id, 0, 0, id)
            },
            None,
            id,
        )
    });
    producers
}

fn known(producers: &Producers) -> Vec<i64> {
    (0..100).filter(|&id| producers.knows(ProducerId(id))).collect()
}

/// Returns the header of a batch of two records.
fn batch(id: i64, epoch: i16, sequence: i32, offset: i64) -> Header {
    let mut builder = BatchBuilder::default();
    (0..2).for_each(|_| builder.push(0, None, None, &[]));
    let header = builder.finish(
        Compression::None,
        Some(ProducerSequence::new(ProducerId(id), epoch, sequence)),
        &mut Vec::new(),
    );
    Header {
        base_offset: Offset(offset),
        ..header.unwrap()
    }
}

fn check(producers: &Producers, id: i64, epoch: i16, sequence: i32) -> Result<Option<i64>, ErrorCode> {
    let verdict = producers.check(&batch(id, epoch, sequence, 0));
    verdict
        .map(|offset| offset.map(|offset| offset.0))
        .map_err(|error| error.code)
}

#[test]
fn the_last_five_batches_are_remembered_through_a_checkpoint() {
    let mut producers = Producers::new(&budget(10), &[], &Default::default());
    (0..6).for_each(|index| _ = producers.remember(&batch(1, 3, 2 * index, 100 + i64::from(index)), None, 0));
    let producers = Producers::new(&budget(10), &producers.stored(), &Default::default());
    assert_eq!(
        check(&producers, 1, 3, 0),
        Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(check(&producers, 1, 3, 2), Ok(Some(101)));
    assert_eq!(check(&producers, 1, 3, 10), Ok(Some(105)));
    assert_eq!(check(&producers, 1, 3, 12), Ok(None));
    assert_eq!(
        check(&producers, 1, 3, 13),
        Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(
        check(&producers, 1, 2, 12),
        Err(ErrorCode::INVALID_PRODUCER_EPOCH)
    );
    assert_eq!(
        check(&producers, 1, 4, 12),
        Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(check(&producers, 1, 4, 0), Ok(None));
}

#[test]
fn a_producer_with_an_open_transaction_does_not_expire() {
    let mut producers = Producers::new(&budget(10), &[], &Default::default());
    producers.remember(&batch(1, 0, 0, 7).with_transactional(), None, 0);
    producers.expire(100, 1, Offset(9));
    assert_eq!(check(&producers, 1, 0, 0), Ok(Some(7)));
}

#[test]
fn sequence_numbers_wrap() {
    let mut producers = Producers::new(&budget(10), &[], &Default::default());
    producers.remember(&batch(1, 0, i32::MAX, 0), None, 0);
    assert_eq!(check(&producers, 1, 0, 1), Ok(None));
    assert!(check(&producers, 1, 0, 0).is_err());
}

#[test]
fn a_producer_that_loses_every_remembered_batch_must_go_on_with_the_first_of_them() {
    let mut producers = Producers::new(&budget(10), &[], &Default::default());
    (0..7).for_each(|index| _ = producers.remember(&batch(1, 0, 2 * index, index.into()), None, 0));
    let mut stored = producers.stored();
    assert!(stored[0].rewind(Offset(2)));
    let producers = Producers::new(&budget(10), &stored, &Default::default());
    assert_eq!(check(&producers, 1, 0, 4), Ok(None));
    assert_eq!(
        check(&producers, 1, 0, 6),
        Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
}

#[test]
fn a_producer_is_charged_what_it_takes_in_a_table_that_has_just_grown() {
    // A hash table has one control byte for each slot. It doubles when it is seven eighths full, which leaves 16 slots
    // for every 7 entries.
    assert!((size_of::<(ProducerId, Producer)>() + 1) * 16 / 7 <= PRODUCER_BYTES);
}

#[test]
fn the_partitions_of_a_shard_share_its_budget_until_producers_expire_or_their_log_closes() {
    let budget = budget(10);
    let mut first = written_by(0..6, &budget);
    let second = written_by(6..10, &budget);
    assert_eq!(
        (check(&first, 50, 0, 0), check(&first, 0, 0, 0)),
        (Err(OVER_LIMIT), Ok(Some(0)))
    );
    first.expire(DAY_MS + 1, DAY_MS, Offset(7));
    assert_eq!(
        (known(&first), first.expired_below()),
        (vec![2, 3, 4, 5], Offset(2))
    );
    assert_eq!(check(&second, 50, 0, 0), Ok(None));
    drop((first, second));
    assert_eq!(budget.used_bytes(), 0);
}

#[test]
fn a_marker_gets_no_producer_past_the_bound_and_the_reserve_for_markers_empties_soon() {
    let mut producers = written_by(0..8, &budget(8));
    let marker = Marker {
        commits: false,
        coordinator_epoch: 0,
    };
    let mark = |producers: &mut Producers, id| {
        producers.needs_marker(ProducerIdAndEpoch::new(ProducerId(id), 0), marker, Offset(id))?;
        let (header, _) = marker.batch(ProducerIdAndEpoch::new(ProducerId(id), 0), 0);
        producers.remember(
            &Header {
                base_offset: Offset(id),
                ..header
            },
            Some(marker),
            0,
        );
        Ok::<_, ErrorCode>(())
    };
    assert_eq!(
        [50, 51, 52, 7].map(|id| mark(&mut producers, id)),
        [Ok(()), Ok(()), Err(OVER_LIMIT), Ok(())]
    );
    assert_eq!(check(&producers, 50, 0, 0), Err(OVER_LIMIT));
    producers.expire(RESERVE_EXPIRATION_MS, DAY_MS, Offset(53));
    assert_eq!((producers.count(), mark(&mut producers, 52)), (8, Ok(())));
}

#[test]
fn a_follower_keeps_more_than_its_bound_but_not_what_has_expired_at_its_leader() {
    let mut producers = written_by(0..20, &budget(10));
    producers.remember(&batch(0, 0, 2, 20).with_transactional(), None, 0);
    assert_eq!(producers.count(), 20);
    producers.apply_leader_expiry(Offset(18), Offset(22));
    assert_eq!(known(&producers), [0, 18, 19]);
    producers.apply_leader_expiry(Offset(50), Offset(22));
    producers.remember(&batch(22, 0, 0, 22), None, 0);
    producers.apply_leader_expiry(Offset(50), Offset(24));
    assert_eq!(known(&producers), [0]);
}

#[test]
fn timestamps_expire_producers_only_in_a_history_that_exceeds_the_bounds() {
    for (limit, left) in [(20, 20), (19, 5)] {
        let mut producers = written_by(0..20, &budget(limit));
        producers.expire_by_timestamps(15);
        assert_eq!(producers.count(), left);
    }
}

#[test]
fn a_follower_that_is_behind_keeps_a_producer_that_is_still_writing() {
    let mut leader = written_by(0..2, &budget(10));
    let mut follower = written_by(0..2, &budget(10));
    (1..9).for_each(|index| _ = leader.remember(&batch(1, 0, 2 * index, (2 * index).into()), None, DAY_MS));
    leader.expire(DAY_MS, DAY_MS, Offset(18));
    follower.apply_leader_expiry(leader.expired_below(), Offset(2));
    assert_eq!((known(&leader), known(&follower)), (vec![1], vec![1]));
}
