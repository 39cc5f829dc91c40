//! Checks that the transactional batches of a Produce request belong to an open transaction (KIP-890).

use crate::broker::session::{Authorizer, ClientSession};
use crate::broker::state::Shard;
use crate::broker::transactions::{VerificationGuard, explain_verification_error, verify_produce};
use crate::protocol::wire::{ApiError, ErrorCode, ProduceRequest};
use crate::runtime::env::Env;
use crate::security::acl::{Operation, ResourceType};

/// The result of checking a request's transactional id with the ACLs and with the transaction coordinator.
pub(super) struct TransactionCheck {
    /// The error for all partitions, if the client may not use the transactional id.
    pub authorization: Result<(), ErrorCode>,
    /// The coordinator's verdict for each partition, in the request's order. See [`verify_produce`].
    verdicts: Vec<Option<Result<VerificationGuard, ErrorCode>>>,
}

/// Authorizes the request's transactional id, and verifies its partitions with the coordinator. A request without a
/// transactional id needs neither, so this returns at once.
#[inline]
pub(super) async fn verify_transaction<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    request: &ProduceRequest,
    frame: &[u8],
    version: i16,
) -> TransactionCheck {
    let mut check = TransactionCheck {
        authorization: Ok(()),
        verdicts: Vec::new(),
    };
    let Some(id) = request.transactional_id.as_deref().filter(|id| !id.is_empty()) else {
        return check;
    };
    let authorizer = Authorizer::new(shard, client);
    check.authorization = authorizer.authorize(Operation::Write, ResourceType::TransactionalId, id);
    if check.authorization.is_ok() {
        let verifier = &shard.transaction_verifier;
        check.verdicts = Box::pin(verify_produce(verifier, &authorizer, id, request, frame, version)).await;
    }
    check
}

impl TransactionCheck {
    /// Returns the guard for a transactional batch, or the error to reject that batch with. `index_in_request` counts
    /// the request's partitions across all its topics.
    pub fn guard_for(&self, index_in_request: usize) -> Result<VerificationGuard, ApiError> {
        match self.verdicts.get(index_in_request).copied().flatten() {
            Some(verdict) => verdict.map_err(explain_verification_error),
            None => Err(ErrorCode::INVALID_TXN_STATE
                .because("a request's transactional batches need its transactional id, and one producer")),
        }
    }
}
