//! Holds the JoinGroup and SyncGroup requests that wait for a group coordinator's answer.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use super::runtime::{CoordinatorRuntime, PerformSideEffects};
use crate::broker::replicas::Claim;
use crate::coordinator::group::{Answer, Coordinator, Ticket, Turn};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, Signal};

pub type GroupRuntime<E> = CoordinatorRuntime<Coordinator, E>;

/// The requests that wait for one coordinator. Each connection has at most one.
#[derive(Default)]
pub struct Waiters {
    by_ticket: RefCell<BTreeMap<Ticket, Rc<Waiter>>>,
    last_ticket: Cell<u64>,
}

#[derive(Default)]
struct Waiter {
    result: RefCell<Option<Result<UncommittedAnswer, ErrorCode>>>,
    completed: Signal,
}

/// An answer that may be sent once the log is committed up to `required_offset`.
struct UncommittedAnswer {
    answer: Answer,
    required_offset: Claim,
}

impl Waiter {
    fn complete(&self, result: Result<UncommittedAnswer, ErrorCode>) {
        self.result.replace(Some(result));
        self.completed.notify();
    }
}

/// Removes a waiter when its request ends or is cancelled.
struct WaiterGuard<'a> {
    waiters: &'a Waiters,
    ticket: Ticket,
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.waiters.by_ticket.borrow_mut().remove(&self.ticket);
    }
}

impl PerformSideEffects for Coordinator {
    type Waiters = Waiters;
    type Queue = ();

    fn perform<E: Env>((ticket, answer): (Ticket, Answer), runtime: &GroupRuntime<E>) {
        if let Some(waiter) = runtime.waiters.by_ticket.borrow().get(&ticket) {
            waiter.complete(Ok(UncommittedAnswer { answer, required_offset: runtime.log.required_offset() }));
        }
    }

    fn fail_waiters(waiters: &Waiters) {
        waiters
            .by_ticket
            .take()
            .into_values()
            .for_each(|waiter| waiter.complete(Err(ErrorCode::NOT_COORDINATOR)));
    }
}

impl<E: Env> GroupRuntime<E> {
    /// Runs an operation whose answer may come from a later operation, as a JoinGroup's comes when the last member
    /// has joined. The ticket names the request until then. Calls `on_wait` if the answer does not come at once.
    pub async fn run_ticketed(
        &self,
        operation: impl FnOnce(&mut Coordinator, Ticket, &mut Turn<'_>),
        on_wait: impl FnOnce(),
    ) -> Result<Answer, ErrorCode> {
        self.loaded().await?;
        self.waiters.last_ticket.update(|last| last + 1);
        let ticket = Ticket(self.waiters.last_ticket.get());
        let waiter = Rc::new(Waiter::default());
        self.waiters.by_ticket.borrow_mut().insert(ticket, waiter.clone());
        let _guard = WaiterGuard { waiters: &self.waiters, ticket };
        self.apply(None, |coordinator, context| operation(coordinator, ticket, context))?;
        if waiter.result.borrow().is_none() {
            on_wait();
        }
        waiter.completed.until(|| waiter.result.borrow().is_some()).await;
        let UncommittedAnswer { answer, required_offset } =
            waiter.result.take().unwrap_or(Err(ErrorCode::NOT_COORDINATOR))?;
        self.log.committed(required_offset, self.timeout()).await?;
        Ok(answer)
    }
}
