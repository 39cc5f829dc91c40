//! DescribeClientQuotas lists the quota entities that match a filter, with the quotas that are set for each.

use crate::broker::session::{CloseReason, ELEMENT_BYTES, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::match_type::{ANY, DEFAULT, EXACT};
use crate::protocol::wire::{
    ApiError, DescribeClientQuotasRequest, DescribeClientQuotasResponse, DescribedQuotas, EntityPart,
    ErrorCode, QuotaFilter, QuotaValue,
};
use crate::runtime::env::Env;
use crate::security::quotas::{CLIENT_ID, IP, QuotaKind, USER, canonical_address};
use crate::util::lists::repeated;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    mut request: DescribeClientQuotasRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeClientQuotasResponse, CloseReason> {
    if let Err(error) = validate_filters(&request.components) {
        let error_code = error.code;
        let error_message = Some(error.reason);
        return Ok(DescribeClientQuotasResponse {
            error_code,
            error_message,
            ..Default::default()
        });
    }
    for filter in request
        .components
        .iter_mut()
        .filter(|filter| filter.entity_type == IP)
    {
        filter._match = filter
            ._match
            .take()
            .map(|text| canonical_address(&text).unwrap_or(text));
    }
    let quotas = shard.metadata.published_image().quotas.clone();
    context.charge_memory(quotas.len() * ELEMENT_BYTES).await?;
    let entries = quotas.iter().filter_map(|(entity, rates)| {
        let entity = entity.to_wire();
        let value = |kind: QuotaKind| {
            Some(QuotaValue {
                key: kind.key().into(),
                value: rates.get(kind)?,
            })
        };
        is_selected(&request, &entity).then(|| DescribedQuotas {
            entity,
            values: QuotaKind::ALL.into_iter().filter_map(value).collect(),
        })
    });
    Ok(DescribeClientQuotasResponse {
        entries: Some(entries.collect()),
        ..Default::default()
    })
}

/// Returns whether every filter of the request matches a part of the entity. A strict request also demands that the
/// entity has no further parts.
fn is_selected(request: &DescribeClientQuotasRequest, entity: &[EntityPart]) -> bool {
    let matches_all = request
        .components
        .iter()
        .all(|filter| entity.iter().any(|part| matches_part(filter, part)));
    matches_all && (!request.strict || entity.len() == request.components.len())
}

fn matches_part(filter: &QuotaFilter, part: &EntityPart) -> bool {
    filter.entity_type == part.entity_type && (filter.match_type == ANY || filter._match == part.entity_name)
}

/// Fails if a filter is malformed, or if the filters cannot be combined.
fn validate_filters(components: &[QuotaFilter]) -> Result<(), ApiError> {
    let refuse = |reason: String| Err(ErrorCode::INVALID_REQUEST.because(reason));
    for QuotaFilter {
        entity_type,
        match_type,
        _match: name,
    } in components
    {
        match entity_type.as_str() {
            USER | CLIENT_ID => {}
            IP if components.len() == 1 => {}
            IP => return refuse(format!("a filter by {IP} must stand alone")),
            "" => return refuse("a filter has no entity type".to_owned()),
            other => {
                return Err(ErrorCode::UNSUPPORTED_VERSION.because(format!("'{other}' is no entity type")));
            }
        }
        if !matches!((*match_type, name), (EXACT, Some(_)) | (DEFAULT | ANY, None)) {
            return refuse(format!(
                "the filter by {entity_type} must match a name, the default or anything"
            ));
        }
    }
    match repeated(components.iter().map(|filter| &filter.entity_type)).first() {
        Some(entity_type) => refuse(format!("the request filters by {entity_type} more than once")),
        None => Ok(()),
    }
}
