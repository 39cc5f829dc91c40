//! Holds the JoinGroup and SyncGroup requests that wait for a group coordinator's response.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use super::runtime::{CoordinatorRuntime, PerformSideEffects};
use crate::broker::replicas::RequiredOffset;
use crate::coordinator::group::{Coordinator, DelayedResponse, OperationContext, WaiterId};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, Signal};

pub type GroupRuntime<E> = CoordinatorRuntime<Coordinator, E>;

/// The JoinGroup and SyncGroup requests that wait for one coordinator. A client connection has at most one of them
/// waiting, so the limit on connections bounds their number.
#[derive(Default)]
pub struct Waiters {
    by_id: RefCell<BTreeMap<WaiterId, Rc<Waiter>>>,
    last_id: Cell<u64>,
}

#[derive(Default)]
struct Waiter {
    result: RefCell<Option<Result<UncommittedResponse, ErrorCode>>>,
    completed: Signal,
}

/// A response that may be sent once the log is committed up to `required_offset`.
struct UncommittedResponse {
    response: DelayedResponse,
    required_offset: RequiredOffset,
}

impl Waiter {
    fn complete(&self, result: Result<UncommittedResponse, ErrorCode>) {
        self.result.replace(Some(result));
        self.completed.notify();
    }
}

/// Removes a waiter when its request ends or is cancelled.
struct WaiterGuard<'a> {
    waiters: &'a Waiters,
    waiter_id: WaiterId,
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.waiters.by_id.borrow_mut().remove(&self.waiter_id);
    }
}

impl PerformSideEffects for Coordinator {
    type Waiters = Waiters;
    type Queue = ();

    fn perform<E: Env>((waiter_id, response): (WaiterId, DelayedResponse), runtime: &GroupRuntime<E>) {
        if let Some(waiter) = runtime.waiters.by_id.borrow().get(&waiter_id) {
            waiter.complete(Ok(UncommittedResponse {
                response,
                required_offset: runtime.log.required_offset(),
            }));
        }
    }

    fn fail_waiters(waiters: &Waiters) {
        waiters
            .by_id
            .take()
            .into_values()
            .for_each(|waiter| waiter.complete(Err(ErrorCode::NOT_COORDINATOR)));
    }
}

impl<E: Env> GroupRuntime<E> {
    /// Runs an operation whose response may come from a later operation, as a JoinGroup's comes when the last member
    /// has joined. A waiter id identifies the request until then. Calls `on_wait` if the response does not come at
    /// once.
    pub async fn run_delayed(
        &self,
        operation: impl FnOnce(&mut Coordinator, WaiterId, &mut OperationContext<'_>),
        on_wait: impl FnOnce(),
    ) -> Result<DelayedResponse, ErrorCode> {
        self.loaded().await?;
        self.waiters.last_id.update(|last| last + 1);
        let waiter_id = WaiterId(self.waiters.last_id.get());
        let waiter = Rc::new(Waiter::default());
        self.waiters.by_id.borrow_mut().insert(waiter_id, waiter.clone());
        let _guard = WaiterGuard {
            waiters: &self.waiters,
            waiter_id,
        };
        self.apply(None, |coordinator, context| {
            operation(coordinator, waiter_id, context)
        })?;
        if waiter.result.borrow().is_none() {
            on_wait();
        }
        waiter.completed.until(|| waiter.result.borrow().is_some()).await;
        let UncommittedResponse {
            response,
            required_offset,
        } = waiter.result.take().unwrap_or(Err(ErrorCode::NOT_COORDINATOR))?;
        self.log.committed(required_offset, self.timeout()).await?;
        Ok(response)
    }
}
