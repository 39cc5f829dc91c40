//! Checks the state machine by example, and against a model that tracks each record by itself.

use std::rc::Rc;

use super::acquire::MAX_EXTRA_LOCKS;
use super::*;
use crate::protocol::wire::acknowledge_type::*;
use crate::protocol::wire::{AcknowledgementBatch, AcquiredRecords, ErrorCode};
use crate::storage::delivery_state::StoredState;

const LOCK: Duration = Duration::from_secs(30);
const NO_LIMIT: Offset = Offset(i64::MAX);

struct Queue {
    deliveries: Deliveries,
    rules: DeliveryRules,
    log: Vec<LogBatch>,
    now: Instant,
}

impl Queue {
    /// Starts with batches of these sizes. A negative size stands for a batch that is not deliverable.
    fn of(sizes: &[i64]) -> Self {
        let mut queue = Self {
            deliveries: Deliveries::starting_at(Offset(0)),
            rules: DeliveryRules {
                lock_duration: LOCK,
                delivery_count_limit: 5,
                max_record_locks: 100,
                allows_renewal: true,
                has_dead_letter_topic: true,
            },
            log: Vec::new(),
            now: Instant::now(),
        };
        sizes.iter().for_each(|&size| queue.append(size));
        queue
    }

    fn end(&self) -> Offset {
        self.log.last().map_or(Offset(0), |last| last.offsets.end)
    }

    fn append(&mut self, size: i64) {
        self.log.push(LogBatch {
            offsets: self.end()..self.end() + size.abs(),
            is_deliverable: size > 0,
        });
    }

    fn fetch(&mut self, member: &str, max_records: i64, takes_whole_batches: bool) -> Vec<AcquiredRecords> {
        let demand = Demand {
            max_records,
            takes_whole_batches,
        };
        while let Some(wanted) = self
            .deliveries
            .offsets_to_read(max_records, self.end(), &self.rules)
        {
            let first = self
                .log
                .partition_point(|batch| batch.offsets.end <= wanted.start);
            let end = self.log.partition_point(|batch| batch.offsets.start < wanted.end);
            let batches = &self.log[first..end];
            let acquired =
                (self.deliveries).acquire(&Rc::from(member), demand, batches, self.now, &self.rules);
            if !acquired.is_empty() {
                return acquired;
            }
        }
        Vec::new()
    }

    /// Fetches, and returns the first offset, the last offset and the delivery count of each range.
    fn take(&mut self, max_records: i64, takes_whole_batches: bool) -> Vec<(i64, i64, i16)> {
        let acquired = self.fetch("a", max_records, takes_whole_batches).into_iter();
        acquired
            .map(|it| (it.first_offset.0, it.last_offset.0, it.delivery_count))
            .collect()
    }

    fn acknowledge(&mut self, member: &str, batches: &[(i64, i64, &[i8])]) -> Result<(), ErrorCode> {
        let batches = Vec::from_iter(batches.iter().map(|&(first, last, types)| AcknowledgementBatch {
            first_offset: Offset(first),
            last_offset: Offset(last),
            acknowledge_types: types.into(),
        }));
        (self
            .deliveries
            .acknowledge(member, &batches, true, self.now, &self.rules))
        .map_err(|error| error.code)
    }

    fn encoded(&self) -> Vec<u8> {
        let mut value = Vec::new();
        self.deliveries.to_stored(1).encode(&mut value);
        value
    }
}

#[test]
fn a_fetch_ends_with_its_batch_or_at_its_record_limit() {
    let mut queue = Queue::of(&[3, 3, -1, 3, 3]);
    assert_eq!(queue.take(4, true), [(0, 5, 1)]);
    assert_eq!(queue.take(1, false), [(7, 7, 1)]);
    assert_eq!(queue.take(3, false), [(8, 10, 1)]);
    assert_eq!(queue.acknowledge("a", &[(0, 2, &[ACCEPT, RELEASE, GAP])]), Ok(()));
    assert_eq!(queue.take(10, true), [(1, 1, 2), (11, 12, 1)]);
    assert_eq!(queue.deliveries.start_offset(), Offset(1));
}

#[test]
fn a_record_that_is_done_cannot_be_acknowledged_again() {
    let mut queue = Queue::of(&[2]);
    assert_eq!(queue.take(2, true), [(0, 1, 1)]);
    assert_eq!(queue.acknowledge("a", &[(0, 0, &[ACCEPT])]), Ok(()));
    for last in [0, 1] {
        let late = queue.acknowledge("a", &[(0, last, &[REJECT])]);
        assert_eq!(late, Err(ErrorCode::INVALID_RECORD_STATE));
    }
}

#[test]
fn one_unfinished_record_limits_how_far_the_group_gets_ahead() {
    let mut queue = Queue::of(&[60, 60, 60]);
    assert_eq!(queue.take(500, false), [(0, 99, 1)]);
    assert_eq!(queue.acknowledge("a", &[(1, 99, &[ACCEPT])]), Ok(()));
    assert_eq!(queue.take(500, true), []);
    assert_eq!(queue.acknowledge("a", &[(0, 0, &[RELEASE])]), Ok(()));
    assert_eq!(queue.take(500, true), [(0, 0, 2)]);
    assert_eq!(queue.acknowledge("a", &[(0, 0, &[ACCEPT])]), Ok(()));
    assert_eq!(queue.take(500, true), [(100, 179, 1)]);
}

#[test]
fn the_stored_state_stays_small_for_a_huge_batch_and_a_huge_gap() {
    let mut queue = Queue::of(&[1_000_000]);
    let count = 100 + MAX_EXTRA_LOCKS;
    assert_eq!(queue.take(1, true), [(0, count - 1, 1)]);
    let alternating = [RELEASE, ACCEPT].repeat(count as usize / 2);
    assert_eq!(queue.acknowledge("a", &[(0, count - 1, &alternating)]), Ok(()));
    assert!(queue.encoded().len() < 21_000);

    let mut queue = Queue::of(&[1, -(1 << 34), 1]);
    assert_eq!(queue.take(2, true), [(0, 0, 1)]);
    queue.deliveries = Deliveries::from_stored(&StoredState::decode(&queue.encoded()).unwrap(), NO_LIMIT);
    assert_eq!(queue.deliveries.unfinished_in(Offset(0)..queue.end()), 2);
}

#[test]
fn a_record_that_fails_every_fetch_takes_no_other_to_the_dead_letters() {
    let mut queue = Queue::of(&[40, 40]);
    loop {
        let acquired = queue.take(500, true);
        if acquired.is_empty() {
            break;
        } else if acquired
            .iter()
            .any(|&(first, last, _)| (first..=last).contains(&17))
        {
            queue.deliveries.release_all_of("a", &queue.rules);
        } else {
            for (first, last, _) in acquired {
                assert_eq!(queue.acknowledge("a", &[(first, last, &[ACCEPT])]), Ok(()));
            }
        }
    }
    let expected = DeadLetters {
        offsets: Offset(17)..Offset(18),
        cause: DeadLetterCause::Exhausted,
        delivery_count: 5,
    };
    assert_eq!(Vec::from_iter(queue.deliveries.dead_letters()), [expected]);
    assert_eq!(queue.deliveries.counts.accepted, 79);
}

#[test]
fn a_faulty_acknowledgement_changes_nothing() {
    let mut queue = Queue::of(&[10]);
    queue.take(5, false);
    queue.fetch("b", 1, false);
    let good = (0, 1, &[ACCEPT][..]);
    for (faulty, code) in [
        ((1, 2, &[ACCEPT][..]), ErrorCode::INVALID_REQUEST),
        ((3, 2, &[ACCEPT]), ErrorCode::INVALID_REQUEST),
        ((2, 2, &[]), ErrorCode::INVALID_REQUEST),
        ((2, 4, &[ACCEPT, ACCEPT]), ErrorCode::INVALID_REQUEST),
        ((2, 2, &[5]), ErrorCode::INVALID_REQUEST),
        ((2, i64::MAX, &[ACCEPT]), ErrorCode::INVALID_REQUEST),
        ((i64::MAX, i64::MAX, &[ACCEPT]), ErrorCode::INVALID_REQUEST),
        ((2, 5, &[ACCEPT]), ErrorCode::INVALID_RECORD_STATE),
    ] {
        assert_eq!(queue.acknowledge("a", &[good, faulty]), Err(code), "{faulty:?}");
    }
    queue.rules.allows_renewal = false;
    let renewal = queue.acknowledge("a", &[good, (2, 2, &[RENEW])]);
    assert_eq!(renewal, Err(ErrorCode::INVALID_RECORD_STATE));
    assert_eq!(queue.deliveries.acquired_count(), 6);
}

#[test]
fn offsets_that_the_log_has_lost_count_as_never_delivered() {
    let mut queue = Queue::of(&[10]);
    queue.take(10, true);
    assert_eq!(
        queue.acknowledge("a", &[(0, 2, &[ACCEPT]), (3, 3, &[RELEASE]), (4, 9, &[ACCEPT])]),
        Ok(())
    );
    let stored = queue.deliveries.to_stored(1);
    queue.deliveries = Deliveries::from_stored(&stored, Offset(6));
    assert_eq!(queue.take(10, true), [(3, 3, 2), (6, 9, 1)]);
    queue.deliveries = Deliveries::from_stored(&stored, Offset(2));
    assert_eq!(queue.take(10, true), [(2, 9, 1)]);
}

/// What the model knows of one offset.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    /// The offset holds nothing to deliver, so the state machine may skip it at any time.
    Empty,
    Available,
    Held(&'static str, Instant),
    DeadLetter(DeadLetterCause),
    Done,
}

struct Model {
    queue: Queue,
    /// Each offset's fate and delivery count.
    records: Vec<(Fate, u8)>,
    /// The state as its owner would have stored it, only when the state machine asked for that.
    stored: Vec<u8>,
    random: fastrand::Rng,
}

impl Model {
    fn append(&mut self) {
        let size = self.random.i64(1..12);
        let fate = if self.random.u8(..5) == 0 {
            Fate::Empty
        } else {
            Fate::Available
        };
        self.queue.append(if fate == Fate::Empty { -size } else { size });
        self.records.extend((0..size).map(|_| (fate, 0)));
    }

    fn fetch(&mut self, member: &'static str) {
        let (max_records, takes_whole_batches) = (self.random.i64(1..30), self.random.bool());
        let acquired = self.queue.fetch(member, max_records, takes_whole_batches);
        let limit = self.queue.deliveries.start_offset().0 + self.queue.rules.max_record_locks as i64;
        let first_available = (self.records.iter()).position(|(fate, _)| *fate == Fate::Available);
        match acquired.first() {
            Some(first) => assert_eq!(Some(first.first_offset.0 as usize), first_available),
            None => assert!(first_available.is_none_or(|first| first as i64 >= limit)),
        }
        let mut total = 0;
        for range in acquired {
            for offset in range.first_offset.0..=range.last_offset.0 {
                let (fate, count) = &mut self.records[offset as usize];
                assert_eq!(
                    (*fate, i16::from(*count) + 1),
                    (Fate::Available, range.delivery_count)
                );
                // Only the rest of a batch may be beyond a limit.
                assert!(
                    offset < limit + 11 && total < max_records + if takes_whole_batches { 11 } else { 0 }
                );
                (*fate, *count) = (Fate::Held(member, self.queue.now + LOCK), *count + 1);
                total += 1;
            }
        }
    }

    fn give_up(&mut self, offset: usize, cause: DeadLetterCause) {
        self.records[offset].0 = match self.queue.rules.has_dead_letter_topic {
            true => Fate::DeadLetter(cause),
            false => Fate::Done,
        };
    }

    fn release(&mut self, offset: usize) {
        self.records[offset].0 = Fate::Available;
        if self.records[offset].1 >= self.queue.rules.delivery_count_limit {
            self.give_up(offset, DeadLetterCause::Exhausted);
        }
    }

    fn release_where(&mut self, is_due: impl Fn(&str, Instant) -> bool) {
        for offset in 0..self.records.len() {
            if matches!(self.records[offset].0, Fate::Held(member, until) if is_due(member, until)) {
                self.release(offset);
            }
        }
    }

    /// Acknowledges a few offsets near one that some member holds, which may or may not be allowed.
    fn acknowledge(&mut self, member: &'static str) {
        let is_held = |fate: &Fate| matches!(fate, Fate::Held(holder, _) if *holder == member);
        let held = Vec::from_iter((0..self.records.len()).filter(|&at| is_held(&self.records[at].0)));
        let Some(first) = self.random.choice(held) else {
            return;
        };
        let offsets = first..(first + self.random.usize(1..6)).min(self.records.len());
        let type_count = if self.random.bool() { 1 } else { offsets.len() };
        let types = Vec::from_iter((0..type_count).map(|_| self.random.i8(GAP..=RENEW)));
        let result = (self.queue).acknowledge(member, &[(first as i64, offsets.end as i64 - 1, &types)]);
        assert_eq!(
            result.is_ok(),
            self.records[offsets.clone()]
                .iter()
                .all(|(fate, _)| is_held(fate))
        );
        for (offset, kind) in offsets.zip(types.iter().cycle()).filter(|_| result.is_ok()) {
            match *kind {
                RELEASE => self.release(offset),
                REJECT => self.give_up(offset, DeadLetterCause::Rejected),
                RENEW => self.records[offset].0 = Fate::Held(member, self.queue.now + LOCK),
                _ => self.records[offset].0 = Fate::Done,
            }
        }
    }

    fn pass_time(&mut self) {
        let now = self.queue.now + Duration::from_secs(self.random.u64(..12));
        self.queue.now = now;
        self.queue.deliveries.expire_locks(now, &self.queue.rules);
        self.release_where(|_, until| until <= now);
    }

    fn write_dead_letters(&mut self) {
        let letters = Vec::from_iter(self.queue.deliveries.dead_letters().take(2).map(|it| it.offsets));
        for offset in letters.iter().flat_map(|range| range.start.0..range.end.0) {
            self.records[offset as usize].0 = Fate::Done;
        }
        self.queue
            .deliveries
            .finish_dead_letters(letters.into_iter(), true);
    }

    fn delete_records(&mut self) {
        let end = (self.queue.deliveries.start_offset() + self.random.i64(0..8)).min(self.queue.end());
        self.queue.deliveries.skip_below(end);
        for (fate, _) in self.records[..end.0 as usize]
            .iter_mut()
            .filter(|it| it.0 == Fate::Available)
        {
            *fate = Fate::Done;
        }
    }

    fn change_leader(&mut self) {
        self.queue.deliveries =
            Deliveries::from_stored(&StoredState::decode(&self.stored).unwrap(), NO_LIMIT);
        for (fate, count) in self
            .records
            .iter_mut()
            .filter(|it| matches!(it.0, Fate::Held(..)))
        {
            (*fate, *count) = (Fate::Available, *count - 1);
        }
    }

    fn store_and_compare(&mut self) {
        if std::mem::take(&mut self.queue.deliveries.needs_storing) {
            self.stored = self.queue.encoded();
        }
        let deliveries = &self.queue.deliveries;
        let mut actual = vec![(Fate::Done, 0); self.records.len()];
        for (offsets, delivery) in deliveries.runs.iter() {
            let fate = match &delivery.status {
                Status::Available => Fate::Available,
                Status::Acquired { member, until } => {
                    Fate::Held(if **member == *"a" { "a" } else { "b" }, *until)
                }
                Status::DeadLetter(cause) => Fate::DeadLetter(*cause),
                Status::Done => Fate::Done,
            };
            let end = offsets.end.min(self.queue.end());
            actual[offsets.start.0 as usize..end.0 as usize].fill((fate, delivery.count));
        }
        for (offset, (expected, actual)) in self.records.iter().zip(actual).enumerate() {
            match expected.0 {
                Fate::Empty => assert!(matches!(actual, (Fate::Available | Fate::Done, 0)), "at {offset}"),
                Fate::Done => assert_eq!(actual.0, Fate::Done, "at {offset}"),
                _ => assert_eq!(actual, *expected, "at {offset}"),
            }
        }
        let first_dead_letter = (self.records.iter()).position(|it| matches!(it.0, Fate::DeadLetter(_)));
        let stored_first = StoredState::first_dead_letter_in(&self.stored);
        assert_eq!(stored_first.map(|offset| offset.0 as usize), first_dead_letter);
    }
}

#[test]
fn random_histories_agree_with_a_model_of_each_record() {
    for seed in 0..60 {
        println!("seed {seed}");
        let mut model = Model {
            queue: Queue::of(&[]),
            records: Vec::new(),
            stored: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
        };
        model.queue.rules.max_record_locks = model.random.usize(5..60);
        model.queue.rules.delivery_count_limit = model.random.u8(2..8);
        model.queue.rules.has_dead_letter_topic = seed % 3 > 0;
        model.store_and_compare();
        for _ in 0..400 {
            let member = if model.random.bool() { "a" } else { "b" };
            match model.random.u8(..40) {
                0..4 => model.append(),
                4..14 => model.fetch(member),
                14..30 => model.acknowledge(member),
                30..34 => model.pass_time(),
                34..37 => model.write_dead_letters(),
                37 => model.delete_records(),
                38 => model.change_leader(),
                _ => {
                    model.queue.deliveries.release_all_of(member, &model.queue.rules);
                    model.release_where(|holder, _| holder == member);
                }
            }
            model.store_and_compare();
        }
        // Even consumers that never acknowledge anything get to the end.
        let mut rounds = 0..20_000;
        while model.queue.deliveries.start_offset() < model.queue.end() {
            assert!(rounds.next().is_some());
            model.fetch("a");
            model.queue.deliveries.release_all_of("a", &model.queue.rules);
            model.release_where(|holder, _| holder == "a");
            model.pass_time();
            model.write_dead_letters();
        }
        model.store_and_compare();
    }
}
