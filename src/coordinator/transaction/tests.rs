//! Tests the transaction coordinator by driving it as its runtime does, with a simulated clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{
    Coordinator, LAST_EPOCH, OperationContext, Record, State, TxnDecision, TxnError, TxnInPartition,
    TxnMetadata, TxnStatus,
};
use crate::config::Settings;
use crate::protocol::ids::{PartitionIndex, ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::{ErrorCode, TransactionTopic};

const ID: &str = "copier";
const TOPIC: &str = "orders";
const TIMEOUT_MS: i32 = 1000;
const COMMIT: bool = true;
const ABORT: bool = false;
/// The values of `bumps_epoch` for a client with KIP-890, and for an older one.
const NEWER: bool = true;
const OLDER: bool = false;
const FENCED: ErrorCode = ErrorCode::PRODUCER_FENCED;
const CONCURRENT: ErrorCode = ErrorCode::CONCURRENT_TRANSACTIONS;

/// A coordinator with its own clock and log.
struct Harness {
    coordinator: Coordinator,
    settings: Settings,
    start: Instant,
    elapsed_ms: i32,
    last_id: i64,
    /// The encoded keys and values of the stored records.
    log: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    decisions: Vec<TxnDecision>,
}

fn topics(partitions: &[i32]) -> Vec<TransactionTopic> {
    vec![TransactionTopic {
        topic: TOPIC.to_owned(),
        partitions: partitions.to_vec(),
    }]
}

fn bumped(ProducerIdAndEpoch { id, epoch }: ProducerIdAndEpoch) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch::new(id, epoch + 1)
}

impl Harness {
    fn new() -> Self {
        Self {
            coordinator: Coordinator::default(),
            settings: Settings::default(),
            start: Instant::now(),
            elapsed_ms: 0,
            last_id: 0,
            log: Vec::new(),
            decisions: Vec::new(),
        }
    }

    /// Returns a coordinator and a producer with this epoch, whose transaction is open in partition 0.
    fn open_in(epoch: i16) -> (Self, ProducerIdAndEpoch) {
        let mut harness = Self::new();
        let producer = ProducerIdAndEpoch::new(ProducerId(0), epoch);
        let txn = TxnMetadata {
            producer_id: producer.id,
            epoch,
            timeout_ms: TIMEOUT_MS,
            ..TxnMetadata::default()
        };
        harness.run(|coordinator, context| coordinator.store(ID, Some(txn), context));
        harness.add(producer, &[0]).unwrap();
        (harness, producer)
    }

    /// Runs one operation, and keeps its records and decisions.
    fn run<T>(&mut self, operation: impl FnOnce(&mut Coordinator, &mut OperationContext<'_>) -> T) -> T {
        self.last_id += 1;
        let mut context = OperationContext {
            now: self.start + Duration::from_millis(self.elapsed_ms as u64),
            wall_ms: self.elapsed_ms.into(),
            settings: &self.settings,
            used_bytes: self.coordinator.bytes(),
            new_producer_id: Some(ProducerId(self.last_id)),
            records: Vec::new(),
            decisions: Vec::new(),
        };
        let reply = operation(&mut self.coordinator, &mut context);
        for record in context.records {
            let mut key = Vec::new();
            let mut value = Vec::new();
            let has_value = record.encode(&mut key, &mut value);
            self.log.push((key, has_value.then_some(value)));
        }
        self.decisions.extend(context.decisions);
        reply
    }

    fn init(&mut self, current: Option<ProducerIdAndEpoch>) -> Result<ProducerIdAndEpoch, TxnError> {
        self.run(|coordinator, context| coordinator.init_producer_id(ID, TIMEOUT_MS, current, context))
    }

    fn add(&mut self, producer: ProducerIdAndEpoch, partitions: &[i32]) -> Result<(), ErrorCode> {
        self.run(|coordinator, context| {
            coordinator.add_partitions(ID, producer, &topics(partitions), context)
        })
    }

    fn end(
        &mut self,
        producer: ProducerIdAndEpoch,
        commits: bool,
        bumps_epoch: bool,
    ) -> Result<ProducerIdAndEpoch, TxnError> {
        self.run(|coordinator, context| {
            coordinator.end_transaction(ID, producer, commits, bumps_epoch, context)
        })
    }

    /// Completes the only decided transaction, and returns its markers' producer and whether they commit.
    fn complete(&mut self) -> (ProducerIdAndEpoch, bool) {
        let [decision] = std::mem::take(&mut self.decisions).try_into().unwrap();
        self.run(|coordinator, context| coordinator.complete_transaction(&decision.id, context));
        (decision.producer, decision.commits)
    }

    /// Advances the clock, and returns whether a deadline passed.
    fn wait(&mut self, pause_ms: i32) -> bool {
        self.elapsed_ms += pause_ms;
        self.run(Coordinator::tick)
    }

    fn expire(&mut self) -> Option<Arc<str>> {
        self.settings.transactional_id_expiration_ms = 0;
        self.run(|coordinator, context| coordinator.sweep(None, context))
    }

    /// Loads a new coordinator from the stored records, and checks that it has the same state as the old one.
    fn fail_over(&mut self) {
        let before = std::mem::take(&mut self.coordinator);
        self.decisions.clear();
        for (key, value) in self.log.clone() {
            let record = Record::decode(&key, value.as_deref()).unwrap().unwrap();
            self.run(|coordinator, context| coordinator.replay(record, context));
        }
        assert_eq!(
            (self.coordinator.get(ID), self.coordinator.bytes()),
            (before.get(ID), before.bytes())
        );
    }

    fn state(&self) -> Option<State> {
        self.coordinator.get(ID).map(|txn| txn.state)
    }
}

#[test]
fn an_older_client_keeps_its_epoch_and_waits_for_the_markers() {
    let (mut harness, producer) = Harness::open_in(0);
    harness.add(producer, &[2, 1]).unwrap();
    assert_eq!(
        harness
            .coordinator
            .verify_partitions(ID, producer, &topics(&[1, 3])),
        Ok(vec![true, false])
    );
    assert_eq!(harness.end(producer, COMMIT, OLDER), Ok(producer));
    assert_eq!(harness.decisions[0].topics, topics(&[0, 1, 2]));
    assert_eq!(harness.add(producer, &[0]), Err(CONCURRENT));
    assert_eq!(harness.complete(), (producer, COMMIT));
    assert_eq!(
        harness.coordinator.verify_partitions(ID, producer, &topics(&[0])),
        Ok(vec![false])
    );
    assert_eq!(harness.add(producer, &[0]), Ok(()));
}

#[test]
fn a_late_request_of_a_newer_client_cannot_touch_its_next_transaction() {
    let (mut harness, first) = Harness::open_in(0);
    assert_eq!(harness.end(first, COMMIT, NEWER), Ok(bumped(first)));
    assert_eq!(harness.complete(), (bumped(first), COMMIT));
    harness.add(bumped(first), &[0]).unwrap();
    assert_eq!(harness.end(first, COMMIT, NEWER), Err(FENCED.into()));
    assert_eq!(harness.add(first, &[1]), Err(FENCED));
    assert_eq!(harness.state(), Some(State::Ongoing));
}

#[test]
fn a_repeated_decision_gets_the_same_answer_and_the_opposite_one_is_refused() {
    for (commits, bumps_epoch) in [(COMMIT, OLDER), (ABORT, OLDER), (COMMIT, NEWER), (ABORT, NEWER)] {
        let (mut harness, producer) = Harness::open_in(0);
        let answer = harness.end(producer, commits, bumps_epoch);
        assert_eq!(harness.end(producer, commits, bumps_epoch), answer);
        assert_eq!(harness.complete(), (answer.unwrap(), commits));
        harness.fail_over();
        assert_eq!(harness.end(producer, commits, bumps_epoch), answer);
        assert_eq!(
            harness.end(producer, !commits, bumps_epoch),
            Err(ErrorCode::INVALID_TXN_STATE.into())
        );
        assert_eq!(harness.decisions, []);
    }
}

#[test]
fn without_an_open_transaction_only_an_abort_by_a_newer_client_is_accepted() {
    let mut harness = Harness::new();
    let producer = harness.init(None).unwrap();
    for (commits, bumps_epoch) in [(COMMIT, OLDER), (ABORT, OLDER), (COMMIT, NEWER)] {
        assert_eq!(
            harness.end(producer, commits, bumps_epoch),
            Err(ErrorCode::INVALID_TXN_STATE.into())
        );
    }
    assert_eq!(harness.end(producer, ABORT, NEWER), Ok(bumped(producer)));
}

#[test]
fn a_new_producer_aborts_and_fences_the_old_one() {
    let (mut harness, zombie) = Harness::open_in(0);
    assert_eq!(harness.init(None), Err(CONCURRENT.into()));
    assert_eq!(harness.end(zombie, ABORT, NEWER), Err(FENCED.into()));
    assert_eq!(harness.complete(), (bumped(zombie), ABORT));
    let live = harness.init(None).unwrap();
    harness.add(live, &[0]).unwrap();
    assert_eq!(harness.add(zombie, &[0]), Err(FENCED));
    assert_eq!(harness.init(Some(zombie)), Err(FENCED.into()));
    assert_eq!(harness.end(live, COMMIT, OLDER), Ok(live));
}

#[test]
fn a_repeated_request_for_a_new_epoch_gets_the_same_one() {
    let mut harness = Harness::new();
    let producer = harness.init(None).unwrap();
    assert_eq!(
        [(); 2].map(|()| harness.init(Some(producer))),
        [Ok(bumped(producer)); 2]
    );
}

#[test]
fn a_transaction_times_out_counting_from_its_start_across_a_failover() {
    let (mut harness, producer) = Harness::open_in(0);
    assert!(!harness.wait(TIMEOUT_MS - 1));
    harness.add(producer, &[1]).unwrap();
    harness.fail_over();
    assert!(!harness.wait(0));
    assert!(harness.wait(1));
    assert_eq!(harness.complete(), (bumped(producer), ABORT));
    assert_eq!(harness.coordinator.next_deadline(), None);
}

#[test]
fn a_producer_that_timed_out_cannot_commit_but_can_start_afresh() {
    let (mut harness, slow) = Harness::open_in(0);
    harness.wait(TIMEOUT_MS);
    harness.complete();
    assert_eq!(
        [OLDER, NEWER].map(|bumps_epoch| harness.end(slow, COMMIT, bumps_epoch)),
        [Err(FENCED.into()); 2]
    );
    assert_eq!(harness.end(slow, ABORT, NEWER), Ok(bumped(slow)));
    assert_eq!(harness.init(Some(slow)), Ok(bumped(slow)));
}

#[test]
fn the_next_coordinator_finishes_a_decision_once() {
    let (mut harness, producer) = Harness::open_in(0);
    harness.end(producer, COMMIT, NEWER).unwrap();
    let decided = harness.decisions.clone();
    harness.fail_over();
    assert_eq!([harness.wait(TIMEOUT_MS), harness.wait(0)], [true, false]);
    assert_eq!(harness.decisions, decided);
}

#[test]
fn a_producer_whose_epoch_runs_out_goes_on_with_a_new_id() {
    let (mut harness, old) = Harness::open_in(LAST_EPOCH - 1);
    let new = harness.end(old, COMMIT, NEWER).unwrap();
    assert_eq!((new.id == old.id, new.epoch), (false, 0));
    harness.fail_over();
    assert_eq!(harness.add(new, &[0]), Err(CONCURRENT));
    assert_eq!(
        [harness.end(new, ABORT, NEWER), harness.init(Some(new))],
        [Err(CONCURRENT.into()); 2]
    );
    harness.wait(0);
    assert_eq!(
        harness.complete(),
        (ProducerIdAndEpoch::new(old.id, LAST_EPOCH), COMMIT)
    );
    assert_eq!(harness.end(old, COMMIT, NEWER), Ok(new));
    assert_eq!(harness.add(new, &[0]), Ok(()));
}

#[test]
fn a_timeout_in_the_last_epoch_leads_to_a_new_id() {
    let (mut harness, old) = Harness::open_in(LAST_EPOCH - 1);
    harness.wait(TIMEOUT_MS);
    assert_eq!(
        harness.complete(),
        (ProducerIdAndEpoch::new(old.id, LAST_EPOCH), ABORT)
    );
    let new = harness.init(Some(old)).unwrap();
    assert_eq!((new.id == old.id, new.epoch), (false, 0));
    assert_eq!(harness.init(Some(old)), Ok(new));
}

#[test]
fn only_an_idle_id_expires_and_its_producer_can_get_another() {
    let (mut harness, old) = Harness::open_in(5);
    harness.expire();
    harness.end(old, COMMIT, OLDER).unwrap();
    harness.expire();
    assert_eq!(harness.state(), Some(State::PrepareCommit));
    harness.complete();
    harness.expire();
    harness.fail_over();
    assert_eq!((harness.state(), harness.coordinator.bytes()), (None, 0));
    assert_eq!(
        harness.add(old, &[0]),
        Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING)
    );
    let new = harness.init(Some(old)).unwrap();
    assert_eq!(harness.init(Some(old)), Err(FENCED.into()));
    assert_eq!(harness.init(Some(new)), Ok(bumped(new)));
}

#[test]
fn zeros_that_an_earlier_release_stored_as_a_predecessor_are_no_claim_to_the_epoch() {
    let mut harness = Harness::new();
    let zeros = ProducerIdAndEpoch::new(ProducerId(0), 0);
    let live = ProducerIdAndEpoch::new(ProducerId(7), 0);
    let txn = TxnMetadata {
        producer_id: live.id,
        previous_producer_id: zeros.id,
        last_epoch: 0,
        ..TxnMetadata::default()
    };
    harness.run(|coordinator, context| coordinator.store(ID, Some(txn), context));
    assert_eq!(harness.init(Some(zeros)), Err(FENCED.into()));
    assert_eq!(harness.init(Some(live)), Ok(bumped(live)));
}

#[test]
fn a_full_coordinator_refuses_to_grow_but_still_ends_transactions() {
    let (mut harness, producer) = Harness::open_in(0);
    harness.settings.transaction_memory_bytes = harness.coordinator.bytes();
    assert_eq!(harness.add(producer, &[1]), Err(ErrorCode::POLICY_VIOLATION));
    let other =
        harness.run(|coordinator, context| coordinator.init_producer_id("other", TIMEOUT_MS, None, context));
    assert_eq!(other, Err(ErrorCode::POLICY_VIOLATION.into()));
    assert_eq!(harness.end(producer, COMMIT, OLDER), Ok(producer));
}

#[test]
fn a_timeout_out_of_range_is_refused() {
    let mut harness = Harness::new();
    for timeout_ms in [0, harness.settings.max_transaction_timeout_ms + 1] {
        let refused =
            harness.run(|coordinator, context| coordinator.init_producer_id(ID, timeout_ms, None, context));
        assert_eq!(refused, Err(ErrorCode::INVALID_TRANSACTION_TIMEOUT.into()));
    }
}

#[test]
fn an_open_transaction_is_reported_as_committed_only_if_the_epoch_proves_it() {
    for (bumps_epoch, status) in [(NEWER, TxnStatus::Committed), (OLDER, TxnStatus::Unknown)] {
        let (mut harness, producer) = Harness::open_in(0);
        harness.end(producer, COMMIT, bumps_epoch).unwrap();
        let open = TxnInPartition {
            producer,
            topic: TOPIC,
            index: PartitionIndex(0),
        };
        assert_eq!(harness.coordinator.statuses(&[open]), [TxnStatus::Pending]);
        harness.complete();
        assert_eq!(harness.coordinator.statuses(&[open]), [status]);
    }
}

#[test]
fn a_record_that_is_cut_short_is_an_error() {
    let (key, value) = Harness::open_in(0).0.log.pop().unwrap();
    let value = value.unwrap();
    assert!((0..value.len()).all(|len| Record::decode(&key, Some(&value[..len])).is_err()));
}
