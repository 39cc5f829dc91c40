//! The coordinator, driven as its host drives it, with a clock of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Coordinator, Ending, LAST_EPOCH, Producer, Record, Refusal, State, Turn, Txn, TxnStatus};
use crate::config::Settings;
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::{ErrorCode, TransactionTopic};

const ID: &str = "copier";
const TOPIC: &str = "orders";
const TIMEOUT_MS: i32 = 1000;
const COMMIT: bool = true;
const ABORT: bool = false;
/// Whether EndTxn raises the epoch.
const NEWER: bool = true;
const OLDER: bool = false;
const FENCED: ErrorCode = ErrorCode::PRODUCER_FENCED;
const BUSY: ErrorCode = ErrorCode::CONCURRENT_TRANSACTIONS;

struct Rig {
    coordinator: Coordinator,
    settings: Settings,
    start: Instant,
    elapsed_ms: i32,
    last_id: i64,
    /// Keys and values, as they are stored.
    log: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    endings: Vec<Ending>,
}

fn topics(partitions: &[i32]) -> Vec<TransactionTopic> {
    vec![TransactionTopic { topic: TOPIC.to_owned(), partitions: partitions.to_vec() }]
}

fn bumped((id, epoch): Producer) -> Producer {
    (id, epoch + 1)
}

impl Rig {
    fn new() -> Self {
        let (coordinator, settings, log, endings) = Default::default();
        Self { coordinator, settings, start: Instant::now(), elapsed_ms: 0, last_id: 0, log, endings }
    }

    /// With a transaction open in partition 0.
    fn open_in(epoch: i16) -> (Self, Producer) {
        let mut rig = Self::new();
        let producer = (ProducerId(0), epoch);
        let txn = Txn { producer_id: producer.0, epoch, timeout_ms: TIMEOUT_MS, ..Txn::default() };
        rig.run(|coordinator, turn| coordinator.store(ID, Some(txn), turn));
        rig.add(producer, &[0]).unwrap();
        (rig, producer)
    }

    fn run<T>(&mut self, operation: impl FnOnce(&mut Coordinator, &mut Turn<'_>) -> T) -> T {
        self.last_id += 1;
        let mut turn = Turn {
            now: self.start + Duration::from_millis(self.elapsed_ms as u64),
            wall_ms: self.elapsed_ms.into(),
            settings: &self.settings,
            used_bytes: self.coordinator.bytes(),
            fresh_id: Some(ProducerId(self.last_id)),
            records: Vec::new(),
            endings: Vec::new(),
        };
        let reply = operation(&mut self.coordinator, &mut turn);
        for record in turn.records {
            let mut key = Vec::new();
            let mut value = Vec::new();
            let has_value = record.encode(&mut key, &mut value);
            self.log.push((key, has_value.then_some(value)));
        }
        self.endings.extend(turn.endings);
        reply
    }

    fn init(&mut self, has: Option<Producer>) -> Result<Producer, Refusal> {
        self.run(|coordinator, turn| coordinator.init(ID, TIMEOUT_MS, has, turn))
    }

    fn add(&mut self, producer: Producer, partitions: &[i32]) -> Result<(), ErrorCode> {
        self.run(|coordinator, turn| coordinator.add(ID, producer, &topics(partitions), turn))
    }

    fn end(&mut self, producer: Producer, commits: bool, bumps: bool) -> Result<Producer, Refusal> {
        self.run(|coordinator, turn| coordinator.end(ID, producer, commits, bumps, turn))
    }

    /// Completes the one decision that is waiting, and gives what its markers say.
    fn mark(&mut self) -> (Producer, bool) {
        let [ending] = std::mem::take(&mut self.endings).try_into().unwrap();
        self.run(|coordinator, turn| coordinator.complete(&ending.id, turn));
        (ending.producer, ending.commits)
    }

    /// Says whether anything fell due.
    fn wait(&mut self, pause_ms: i32) -> bool {
        self.elapsed_ms += pause_ms;
        self.run(Coordinator::tick)
    }

    fn expire(&mut self) -> Option<Arc<str>> {
        self.settings.transactional_id_expiration_ms = 0;
        self.run(|coordinator, turn| coordinator.sweep(None, turn))
    }

    /// Loads a new coordinator from the stored records, and checks that it knows what the old one did.
    fn fail_over(&mut self) {
        let before = std::mem::take(&mut self.coordinator);
        self.endings.clear();
        for (key, value) in self.log.clone() {
            let record = Record::decode(&key, value.as_deref()).unwrap().unwrap();
            self.run(|coordinator, turn| coordinator.replay(record, turn));
        }
        assert_eq!((self.coordinator.get(ID), self.coordinator.bytes()), (before.get(ID), before.bytes()));
    }

    fn state(&self) -> Option<State> {
        self.coordinator.get(ID).map(|txn| txn.state)
    }
}

#[test]
fn an_older_client_keeps_its_epoch_and_waits_for_the_markers() {
    let (mut rig, producer) = Rig::open_in(0);
    rig.add(producer, &[2, 1]).unwrap();
    assert_eq!(rig.coordinator.verify(ID, producer, &topics(&[1, 3])), Ok(vec![true, false]));
    assert_eq!(rig.end(producer, COMMIT, OLDER), Ok(producer));
    assert_eq!(rig.endings[0].topics, topics(&[0, 1, 2]));
    assert_eq!(rig.add(producer, &[0]), Err(BUSY));
    assert_eq!(rig.mark(), (producer, COMMIT));
    assert_eq!(rig.coordinator.verify(ID, producer, &topics(&[0])), Ok(vec![false]));
    assert_eq!(rig.add(producer, &[0]), Ok(()));
}

#[test]
fn a_late_request_of_a_newer_client_cannot_touch_its_next_transaction() {
    let (mut rig, first) = Rig::open_in(0);
    assert_eq!(rig.end(first, COMMIT, NEWER), Ok(bumped(first)));
    assert_eq!(rig.mark(), (bumped(first), COMMIT));
    rig.add(bumped(first), &[0]).unwrap();
    assert_eq!(rig.end(first, COMMIT, NEWER), Err(FENCED.into()));
    assert_eq!(rig.add(first, &[1]), Err(FENCED));
    assert_eq!(rig.state(), Some(State::Ongoing));
}

#[test]
fn a_repeated_decision_gets_the_same_answer_and_the_opposite_one_is_refused() {
    for (commits, bumps) in [(COMMIT, OLDER), (ABORT, OLDER), (COMMIT, NEWER), (ABORT, NEWER)] {
        let (mut rig, producer) = Rig::open_in(0);
        let answer = rig.end(producer, commits, bumps);
        assert_eq!(rig.end(producer, commits, bumps), answer);
        assert_eq!(rig.mark(), (answer.unwrap(), commits));
        rig.fail_over();
        assert_eq!(rig.end(producer, commits, bumps), answer);
        assert_eq!(rig.end(producer, !commits, bumps), Err(ErrorCode::INVALID_TXN_STATE.into()));
        assert_eq!(rig.endings, []);
    }
}

#[test]
fn only_a_newer_client_may_end_nothing_and_only_by_aborting() {
    let mut rig = Rig::new();
    let producer = rig.init(None).unwrap();
    for (commits, bumps) in [(COMMIT, OLDER), (ABORT, OLDER), (COMMIT, NEWER)] {
        assert_eq!(rig.end(producer, commits, bumps), Err(ErrorCode::INVALID_TXN_STATE.into()));
    }
    assert_eq!(rig.end(producer, ABORT, NEWER), Ok(bumped(producer)));
}

#[test]
fn a_new_producer_aborts_and_fences_the_old_one() {
    let (mut rig, zombie) = Rig::open_in(0);
    assert_eq!(rig.init(None), Err(BUSY.into()));
    assert_eq!(rig.end(zombie, ABORT, NEWER), Err(FENCED.into()));
    assert_eq!(rig.mark(), (bumped(zombie), ABORT));
    let live = rig.init(None).unwrap();
    rig.add(live, &[0]).unwrap();
    assert_eq!(rig.add(zombie, &[0]), Err(FENCED));
    assert_eq!(rig.init(Some(zombie)), Err(FENCED.into()));
    assert_eq!(rig.end(live, COMMIT, OLDER), Ok(live));
}

#[test]
fn a_repeated_request_for_a_new_epoch_gets_the_same_one() {
    let mut rig = Rig::new();
    let producer = rig.init(None).unwrap();
    assert_eq!([(); 2].map(|()| rig.init(Some(producer))), [Ok(bumped(producer)); 2]);
}

#[test]
fn a_transaction_times_out_counting_from_its_start_across_a_failover() {
    let (mut rig, producer) = Rig::open_in(0);
    assert!(!rig.wait(TIMEOUT_MS - 1));
    rig.add(producer, &[1]).unwrap();
    rig.fail_over();
    assert!(!rig.wait(0));
    assert!(rig.wait(1));
    assert_eq!(rig.mark(), (bumped(producer), ABORT));
    assert_eq!(rig.coordinator.next_deadline(), None);
}

#[test]
fn a_producer_that_timed_out_cannot_commit_but_can_start_afresh() {
    let (mut rig, slow) = Rig::open_in(0);
    rig.wait(TIMEOUT_MS);
    rig.mark();
    assert_eq!([OLDER, NEWER].map(|bumps| rig.end(slow, COMMIT, bumps)), [Err(FENCED.into()); 2]);
    assert_eq!(rig.end(slow, ABORT, NEWER), Ok(bumped(slow)));
    assert_eq!(rig.init(Some(slow)), Ok(bumped(slow)));
}

#[test]
fn the_next_coordinator_finishes_a_decision_once() {
    let (mut rig, producer) = Rig::open_in(0);
    rig.end(producer, COMMIT, NEWER).unwrap();
    let decided = rig.endings.clone();
    rig.fail_over();
    assert_eq!([rig.wait(TIMEOUT_MS), rig.wait(0)], [true, false]);
    assert_eq!(rig.endings, decided);
}

#[test]
fn a_producer_whose_epoch_runs_out_goes_on_with_a_new_id() {
    let (mut rig, old) = Rig::open_in(LAST_EPOCH - 1);
    let new = rig.end(old, COMMIT, NEWER).unwrap();
    assert_eq!((new.0 == old.0, new.1), (false, 0));
    rig.fail_over();
    assert_eq!(rig.add(new, &[0]), Err(BUSY));
    assert_eq!([rig.end(new, ABORT, NEWER), rig.init(Some(new))], [Err(BUSY.into()); 2]);
    rig.wait(0);
    assert_eq!(rig.mark(), ((old.0, LAST_EPOCH), COMMIT));
    assert_eq!(rig.end(old, COMMIT, NEWER), Ok(new));
    assert_eq!(rig.add(new, &[0]), Ok(()));
}

#[test]
fn a_timeout_in_the_last_epoch_leads_to_a_new_id() {
    let (mut rig, old) = Rig::open_in(LAST_EPOCH - 1);
    rig.wait(TIMEOUT_MS);
    assert_eq!(rig.mark(), ((old.0, LAST_EPOCH), ABORT));
    let new = rig.init(Some(old)).unwrap();
    assert_eq!((new.0 == old.0, new.1), (false, 0));
    assert_eq!(rig.init(Some(old)), Ok(new));
}

#[test]
fn only_an_idle_id_expires_and_its_producer_can_get_another() {
    let (mut rig, old) = Rig::open_in(5);
    rig.expire();
    rig.end(old, COMMIT, OLDER).unwrap();
    rig.expire();
    assert_eq!(rig.state(), Some(State::PrepareCommit));
    rig.mark();
    rig.expire();
    rig.fail_over();
    assert_eq!((rig.state(), rig.coordinator.bytes()), (None, 0));
    assert_eq!(rig.add(old, &[0]), Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING));
    let new = rig.init(Some(old)).unwrap();
    assert_eq!(rig.init(Some(old)), Err(FENCED.into()));
    assert_eq!(rig.init(Some(new)), Ok(bumped(new)));
}

#[test]
fn zeros_that_an_earlier_release_stored_as_a_predecessor_are_no_claim_to_the_epoch() {
    let mut rig = Rig::new();
    let zeros = (ProducerId(0), 0);
    let live = (ProducerId(7), 0);
    let txn = Txn { producer_id: live.0, previous_producer_id: zeros.0, last_epoch: 0, ..Txn::default() };
    rig.run(|coordinator, turn| coordinator.store(ID, Some(txn), turn));
    assert_eq!(rig.init(Some(zeros)), Err(FENCED.into()));
    assert_eq!(rig.init(Some(live)), Ok(bumped(live)));
}

#[test]
fn a_full_coordinator_refuses_to_grow_but_still_ends_transactions() {
    let (mut rig, producer) = Rig::open_in(0);
    rig.settings.transaction_memory_bytes = rig.coordinator.bytes();
    assert_eq!(rig.add(producer, &[1]), Err(ErrorCode::POLICY_VIOLATION));
    let other = rig.run(|coordinator, turn| coordinator.init("other", TIMEOUT_MS, None, turn));
    assert_eq!(other, Err(ErrorCode::POLICY_VIOLATION.into()));
    assert_eq!(rig.end(producer, COMMIT, OLDER), Ok(producer));
}

#[test]
fn a_timeout_out_of_range_is_refused() {
    let mut rig = Rig::new();
    for timeout_ms in [0, rig.settings.max_transaction_timeout_ms + 1] {
        let refused = rig.run(|coordinator, turn| coordinator.init(ID, timeout_ms, None, turn));
        assert_eq!(refused, Err(ErrorCode::INVALID_TRANSACTION_TIMEOUT.into()));
    }
}

#[test]
fn a_doubting_partition_is_told_of_a_commit_only_if_the_epoch_proves_it() {
    for (bumps, fate) in [(NEWER, TxnStatus::Committed), (OLDER, TxnStatus::Unknown)] {
        let (mut rig, producer) = Rig::open_in(0);
        rig.end(producer, COMMIT, bumps).unwrap();
        assert_eq!(rig.coordinator.statuses(&[(producer, TOPIC, 0)]), [TxnStatus::Pending]);
        rig.mark();
        assert_eq!(rig.coordinator.statuses(&[(producer, TOPIC, 0)]), [fate]);
    }
}

#[test]
fn a_record_that_is_cut_short_is_an_error() {
    let (key, value) = Rig::open_in(0).0.log.pop().unwrap();
    let value = value.unwrap();
    assert!((0..value.len()).all(|len| Record::decode(&key, Some(&value[..len])).is_err()));
}
