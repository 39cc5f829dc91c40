//! Gets the administrative changes that a client asks for into the audit trail.
//!
//! A change to the metadata goes through [`RequestContext::call_controller`], and is committed together with its entry.
//! Any other change is recorded first and made afterwards, so that a crash in between cannot leave it unrecorded.

use super::request_context::RequestContext;
use crate::broker::coordinators::{CoordinatorRuntime, PerformSideEffects};
use crate::metadata::audit::{Change, Origin, log_change};
use crate::metadata::controller::{RecordChanges, WireOperation};
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::Env;

/// The changes of one request are sent to the controller in parts of about this size.
const PART_BYTES: usize = 1 << 20;

/// What happens to a change that cannot be recorded, because the controller does not answer.
#[derive(Clone, Copy, PartialEq)]
pub enum WithoutController {
    Refuse,
    /// The change is made, and appears only in this node's log.
    Log,
}

impl<E: Env> RequestContext<'_, E> {
    fn origin(&self) -> Origin {
        let principal = self.client.principal();
        Origin::of_client(principal, self.client.address, self.client_id, self.api_name)
    }

    /// Has the controller run an operation in this client's name. The reply comes once every shard of this node has
    /// applied the resulting records. After an error, the operation may or may not have taken effect.
    pub async fn call_controller<O: WireOperation>(&self, operation: &O) -> Result<O::Reply, ApiError> {
        self.shard.controller.call_for(self.origin(), operation).await
    }

    /// Records changes outside the metadata that the handler is about to make. After an error it must not make them.
    pub async fn record(&self, mut changes: &[Change]) -> Result<(), ApiError> {
        if !self.shard.metadata.published_image().has_audit_trail() {
            self.log(changes);
            return Ok(());
        }
        while !changes.is_empty() {
            let mut size_bytes = 0;
            let fitting = changes.iter().take_while(|change| {
                size_bytes += change.size_bytes();
                size_bytes <= PART_BYTES
            });
            let (part, rest) = changes.split_at(fitting.count().max(1));
            let operation = RecordChanges {
                origin: self.origin(),
                changes: part.to_vec(),
            };
            self.shard.controller.call(&operation).await?;
            changes = rest;
        }
        Ok(())
    }

    /// Like [`Self::record`], for changes that are made even if they can only be logged.
    pub async fn record_or_log(&self, changes: &[Change]) {
        if self.record(changes).await.is_err() {
            self.log(changes);
        }
    }

    /// Records that recorded changes have failed, at least in part.
    pub async fn record_failures(&self, changes: impl IntoIterator<Item = Change>, code: ErrorCode) {
        let failed = changes.into_iter().map(|change| Change {
            failure: Some(code.to_string()),
            ..change
        });
        self.record_or_log(&Vec::from_iter(failed)).await;
    }

    pub(super) fn log(&self, changes: &[Change]) {
        changes
            .iter()
            .for_each(|change| log_change(&self.origin(), change));
    }

    /// Runs an operation on a coordinator, after recording the change that `describe` expects of it. `error_in` finds
    /// out from the operation's reply whether it failed.
    ///
    /// If `describe` expects no change, the operation runs in the same step. Otherwise the state could change in
    /// between, and let the operation succeed without an entry.
    pub async fn run_recorded<M: PerformSideEffects, T>(
        &self,
        runtime: &CoordinatorRuntime<M, E>,
        without_controller: WithoutController,
        describe: impl FnOnce(&M, &M::Context<'_>) -> Option<Change>,
        operation: impl Fn(&mut M, &mut M::Context<'_>) -> T,
        error_in: impl FnOnce(&T) -> Option<ErrorCode>,
    ) -> Result<T, ErrorCode> {
        let first_step = runtime.run(|state, context| match describe(state, context) {
            Some(change) => Err(change),
            None => Ok(operation(state, context)),
        });
        let changes = match first_step.await? {
            Ok(reply) => return Ok(reply),
            Err(change) => [change],
        };
        match without_controller {
            WithoutController::Refuse => {
                (self.record(&changes).await).map_err(|_| ErrorCode::COORDINATOR_NOT_AVAILABLE)?
            }
            WithoutController::Log => self.record_or_log(&changes).await,
        }
        let outcome = runtime.run(&operation).await;
        if let Some(code) = outcome.as_ref().map_or_else(|code| Some(*code), error_in) {
            self.record_failures(changes, code).await;
        }
        outcome
    }
}
