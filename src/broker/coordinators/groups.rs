//! Performs a group coordinator's side effects: answers the JoinGroup and SyncGroup requests that wait for it, and
//! queues the share groups that have changes for their partitions' leaders.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use super::coordinator_set::CoordinatorSet;
use super::runtime::{CoordinatorRuntime, PerformSideEffects};
use crate::broker::replicas::RequiredOffset;
use crate::coordinator::group::{Coordinator, DelayedResponse, OperationContext, SideEffect, WaiterId};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, Signal, race};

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

/// The share groups that `run_state_sync` has yet to pick up, each with the id of the runtime that queued it.
///
/// A coordinator queues a group only once at a time, so the limit on the coordinators' memory bounds the queue too.
#[derive(Default)]
pub struct SyncQueue {
    groups: RefCell<VecDeque<(Arc<str>, u64)>>,
    pushed: Signal,
}

impl PerformSideEffects for Coordinator {
    type Waiters = Waiters;
    type Queue = SyncQueue;

    fn perform<E: Env>(side_effect: SideEffect, runtime: &GroupRuntime<E>) {
        match side_effect {
            SideEffect::Respond(waiter_id, response) => {
                if let Some(waiter) = runtime.waiters.by_id.borrow().get(&waiter_id) {
                    waiter.complete(Ok(UncommittedResponse {
                        response,
                        required_offset: runtime.log.required_offset(),
                    }));
                }
            }
            SideEffect::SyncShareState(group_id) => {
                let queue = &runtime.shared.queue;
                queue.groups.borrow_mut().push_back((group_id, runtime.id));
                queue.pushed.notify();
            }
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

impl<E: Env> CoordinatorSet<Coordinator, E> {
    /// Waits for the next share group that has changes for its leaders, and returns it with its coordinator. A group is
    /// skipped if its coordinator has been replaced, because the new one queues it again.
    pub async fn next_group_to_sync(&self) -> (Arc<str>, Rc<GroupRuntime<E>>) {
        let queue = &self.shared.queue;
        loop {
            queue.pushed.until(|| !queue.groups.borrow().is_empty()).await;
            let next = queue.groups.borrow_mut().pop_front();
            if let Some((group_id, runtime_id)) = next
                && let Ok(runtime) = self.runtime_for(&group_id)
                && runtime.id == runtime_id
            {
                return (group_id, runtime);
            }
        }
    }

    /// Waits until the leaders have made the pending changes to these groups' share state, or until
    /// `offsets.commit.timeout.ms` has passed. A request succeeds either way, since the coordinator has stored the
    /// changes, and no member gets a partition before its leader has made them.
    pub async fn wait_for_share_changes(&self, group_ids: impl IntoIterator<Item = &String>) {
        let start = E::now();
        for id in group_ids {
            if let Ok(runtime) = self.runtime_for(id) {
                let made = runtime.wait_while(|groups| groups.has_pending_share_changes(id));
                race(made, E::sleep_until(start + runtime.timeout())).await;
            }
        }
    }
}
