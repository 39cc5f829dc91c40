//! Hosts the group coordinator, and keeps the joins and syncs that wait for it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::coordinator_log::Stored;
use super::{Host, Machine, Scene};
use crate::broker::replicas::Claim;
use crate::config::Settings;
use crate::coordinator::group::{Answer, Coordinator, Record, Sweep, Ticket, Turn};
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::wire::{DecodeError, ErrorCode};
use crate::runtime::env::{Env, Signal};

pub type GroupHost<E> = Host<Coordinator, E>;

#[derive(Default)]
pub struct Waiting {
    /// One for each connection at most.
    slots: RefCell<BTreeMap<Ticket, Rc<Slot>>>,
    last_ticket: Cell<u64>,
}

/// Where an answer arrives, with what it has seen of the log.
#[derive(Default)]
struct Slot {
    outcome: RefCell<Option<Result<(Answer, Claim), ErrorCode>>>,
    filled: Signal,
}

impl Slot {
    fn fill(&self, outcome: Result<(Answer, Claim), ErrorCode>) {
        self.outcome.replace(Some(outcome));
        self.filled.notify();
    }
}

impl Machine for Coordinator {
    const TOPIC: &'static str = OFFSETS_TOPIC;
    type Turn<'a> = Turn<'a>;
    type Record = Record;
    type Notice = (Ticket, Answer);
    type Desk = Waiting;

    fn turn(Scene { clock, image, settings, random, used_bytes, producer }: Scene<'_>) -> Turn<'_> {
        let mut turn = Turn::new(clock, image, settings, random, used_bytes);
        turn.producer_id = producer.map(|(producer_id, _)| producer_id);
        turn
    }

    fn effects(turn: Turn<'_>) -> (Vec<Record>, Vec<(Ticket, Answer)>) {
        (turn.effects.records, turn.effects.answers)
    }

    fn act_on<E: Env>((ticket, answer): (Ticket, Answer), host: &GroupHost<E>) {
        if let Some(slot) = host.desk.slots.borrow().get(&ticket) {
            slot.fill(Ok((answer, host.log.claim())));
        }
    }

    fn clear(desk: &Waiting) {
        desk.slots.take().into_values().for_each(|slot| slot.fill(Err(ErrorCode::NOT_COORDINATOR)));
    }

    fn encode(record: &Record, key: &mut Vec<u8>, value: &mut Vec<u8>) -> bool {
        record.encode(key, value)
    }

    fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Record>, DecodeError> {
        Record::decode(key, value)
    }

    fn load(&mut self, stored: Stored<Record>, turn: &mut Turn<'_>) {
        match stored {
            Stored::Record(record, timestamp_ms) => self.replay(&record, timestamp_ms, turn),
            Stored::Marker(producer_id, marker) => self.end_transaction(producer_id, marker.commits, turn),
        }
    }

    fn bytes(&self) -> usize {
        self.bytes()
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline()
    }

    fn tick(&mut self, turn: &mut Turn<'_>) -> bool {
        self.tick(turn)
    }

    fn expiry_pause_ms(settings: &Settings) -> u64 {
        settings.offsets_retention_check_ms
    }

    fn sweep(&mut self, sweep: Sweep, after: Option<&str>, turn: &mut Turn<'_>) -> Option<Arc<str>> {
        self.sweep(sweep, after, turn)
    }
}

impl<E: Env> GroupHost<E> {
    /// Like [`Self::run`], for an operation that answers under a ticket, and perhaps much later. If it
    /// does not answer at once, `on_wait` is called.
    pub async fn run_ticketed(
        &self,
        operation: impl FnOnce(&mut Coordinator, Ticket, &mut Turn<'_>),
        on_wait: impl FnOnce(),
    ) -> Result<Answer, ErrorCode> {
        struct Place<'a>(&'a Waiting, Ticket);

        impl Drop for Place<'_> {
            fn drop(&mut self) {
                self.0.slots.borrow_mut().remove(&self.1);
            }
        }

        self.loaded().await?;
        self.desk.last_ticket.update(|last| last + 1);
        let ticket = Ticket(self.desk.last_ticket.get());
        let slot = Rc::new(Slot::default());
        self.desk.slots.borrow_mut().insert(ticket, slot.clone());
        let _place = Place(&self.desk, ticket);
        self.apply(None, |coordinator, turn| operation(coordinator, ticket, turn))?;
        if slot.outcome.borrow().is_none() {
            on_wait();
        }
        slot.filled.until(|| slot.outcome.borrow().is_some()).await;
        let (answer, claim) = slot.outcome.take().unwrap_or(Err(ErrorCode::NOT_COORDINATOR))?;
        self.log.committed(claim, self.timeout()).await?;
        Ok(answer)
    }
}
