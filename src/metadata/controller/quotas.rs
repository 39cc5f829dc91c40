//! Decides AlterClientQuotas. The changes to one entity are applied either all or not at all.

use super::{Operation, Proposal};
use crate::metadata::QuotaChange;
use crate::protocol::wire::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, AlteredQuotas, ApiError, ErrorCode, QuotaOperation,
};
use crate::security::quotas::{Entity, MAX_ENTITY_NAME_BYTES, MAX_QUOTA_ENTITIES, Name, QuotaKind};
use crate::util::lists::repeated;

/// Kafka's quotas that Raudal does not support. Removing one succeeds and does nothing, because tools that set all of
/// an entity's quotas at once also send a removal for every quota that they do not want.
const UNSUPPORTED_QUOTAS: [&str; 2] = ["request_percentage", "controller_mutation_rate"];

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

fn alter(entity: &Entity, changes: &[QuotaOperation], proposal: &mut Proposal<'_>) -> Result<(), ApiError> {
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
        match QuotaKind::from_key(key) {
            Some(kind) => rates.set(
                kind,
                if *remove {
                    None
                } else {
                    Some(parse_rate(key, *value)?)
                },
            ),
            None if *remove && UNSUPPORTED_QUOTAS.contains(&key.as_str()) => {}
            None => {
                let [produce, fetch] = QuotaKind::ALL.map(QuotaKind::key);
                return Err(refuse(format!(
                    "the quota '{key}' is not supported, only {produce} and {fetch}"
                )));
            }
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

/// Converts a quota's value to bytes per second. The protocol carries a float, which must be a positive whole number. A
/// fraction of up to 1e-6 counts as a rounding error, and is dropped.
fn parse_rate(key: &str, value: f64) -> Result<u64, ApiError> {
    let is_valid = (1.0..=i64::MAX as f64).contains(&value) && value.fract() <= 1e-6;
    is_valid
        .then_some(value as u64)
        .ok_or_else(|| refuse(format!("{key} must be a whole number from 1 to 2^63")))
}
