//! Decides AlterClientQuotas. The changes to one entity are applied either all or not at all.

use super::{Operation, Proposal};
use crate::metadata::{ProtocolVersion, QuotaChange};
use crate::protocol::wire::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, AlteredQuotas, ApiError, ErrorCode, QuotaOperation,
};
use crate::security::quotas::{Entity, MAX_ENTITY_NAME_BYTES, MAX_QUOTA_ENTITIES, Name, QuotaKind};
use crate::util::lists::repeated;

impl Operation for AlterClientQuotasRequest {
    type Reply = AlterClientQuotasResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> AlterClientQuotasResponse {
        let entities: Vec<_> = self
            .entries
            .iter()
            .map(|entry| Entity::from_wire(&entry.entity))
            .collect();
        let duplicates = repeated(entities.iter().flatten());
        let entries = self.entries.into_iter().zip(&entities).map(|(entry, entity)| {
            let error = match entity {
                Err(error) => Some(error.clone()),
                Ok(entity) if duplicates.contains(entity) => {
                    Some(refuse("the request names this entity more than once".to_owned()))
                }
                Ok(entity) => alter(entity, &entry.ops, proposal).err(),
            };
            let (error_code, error_message) = ApiError::parts(error);
            AlteredQuotas {
                error_code,
                error_message,
                entity: entry.entity,
            }
        });
        let entries = entries.collect();
        if self.validate_only {
            proposal.records.clear();
        }
        AlterClientQuotasResponse {
            throttle_time_ms: 0,
            entries,
        }
    }
}

fn refuse(reason: String) -> ApiError {
    ErrorCode::INVALID_REQUEST.because(reason)
}

pub(super) fn alter(
    entity: &Entity,
    changes: &[QuotaOperation],
    proposal: &mut Proposal<'_>,
) -> Result<(), ApiError> {
    let has_invalid_length = |name: &Name| match name {
        Name::Exactly(name) => !(1..=MAX_ENTITY_NAME_BYTES).contains(&name.len()),
        Name::Absent | Name::Default => false,
    };
    if has_invalid_length(&entity.user) || has_invalid_length(&entity.client_id) {
        return Err(refuse(format!(
            "a name in a quota must have from 1 to {MAX_ENTITY_NAME_BYTES} bytes"
        )));
    }
    if let Some(key) = repeated(changes.iter().map(|change| &change.key)).first() {
        return Err(refuse(format!("the request names {key} more than once")));
    }
    let old = proposal.draft.quotas.get(entity);
    let mut rates = old;
    for QuotaOperation { key, value, remove } in changes {
        let Some(kind) = QuotaKind::from_key(key) else {
            let known = QuotaKind::ALL.map(QuotaKind::key).join(", ");
            return Err(refuse(format!(
                "the quota '{key}' is not supported, only {known}"
            )));
        };
        // Any quota may be removed, because tools that set all of an entity's quotas at once also send a removal for
        // every quota that they do not want.
        if *remove {
            rates.set(kind, None);
        } else {
            check_settable(kind, entity, proposal.draft.protocol_version)?;
            check_rate(kind, *value)?;
            rates.set(kind, Some(*value));
        }
    }
    if rates != old {
        if old.is_empty() && proposal.draft.quotas.len() >= MAX_QUOTA_ENTITIES {
            let reason = format!("a cluster holds quotas for at most {MAX_QUOTA_ENTITIES} entities");
            return Err(ErrorCode::POLICY_VIOLATION.because(reason));
        }
        proposal.add(QuotaChange {
            entity: entity.clone(),
            rates,
        });
    }
    Ok(())
}

fn check_settable(kind: QuotaKind, entity: &Entity, version: ProtocolVersion) -> Result<(), ApiError> {
    let key = kind.key();
    if !entity.takes(kind) {
        let takers = if entity.is_address() {
            "a user or a client-id"
        } else {
            "an ip"
        };
        Err(refuse(format!("{key} can be set only for {takers}")))
    } else if !kind.is_byte_rate() && version < ProtocolVersion::ALL_QUOTAS {
        Err(refuse(format!(
            "{key} can be set only once every node of the cluster has been upgraded and has run"
        )))
    } else {
        Ok(())
    }
}

/// Checks a quota's value. The protocol carries a float even where a whole number is needed. A fraction of up to 1e-6
/// then counts as a rounding error.
fn check_rate(kind: QuotaKind, value: f64) -> Result<(), ApiError> {
    let is_whole_up_to = |max: f64| (1.0..=max).contains(&value) && value.fract() <= 1e-6;
    let (is_valid, expected) = match kind {
        QuotaKind::Produce | QuotaKind::Fetch => {
            (is_whole_up_to(i64::MAX as f64), "a whole number from 1 to 2^63")
        }
        QuotaKind::Connection => (
            is_whole_up_to(i32::MAX.into()),
            "a whole number from 1 to 2147483647",
        ),
        QuotaKind::RequestTime | QuotaKind::Mutation => {
            (value > 0.0 && value.is_finite(), "a number above 0")
        }
    };
    is_valid
        .then_some(())
        .ok_or_else(|| refuse(format!("{} must be {expected}", kind.key())))
}
