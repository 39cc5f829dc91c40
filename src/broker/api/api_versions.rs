//! ApiVersions: tells a client what it may ask.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{
    ApiVersion, ApiVersionsRequest, ApiVersionsResponse, ErrorCode, FinalizedFeature, Request,
    SupportedFeature,
};
use crate::runtime::env::Env;

/// A client gives each transaction an epoch of its own only if it finds the second here.
const FEATURES: [(&str, i16); 2] = [("group.version", 1), ("transaction.version", 2)];

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: ApiVersionsRequest,
    &Call { version, peer, .. }: &Call<'_, E>,
) -> Result<ApiVersionsResponse, Close> {
    let ApiVersionsRequest { client_software_name, client_software_version, cluster_id, node_id } = request;
    peer.is_librdkafka
        .set(client_software_name.contains("rdkafka") || client_software_name.starts_with("confluent-kafka"));
    let is_well_formed = (version < 3
        || is_label(&client_software_name) && is_label(&client_software_version))
        && cluster_id.is_some() == (node_id != BrokerId::NONE);
    let is_misrouted = |cluster_id| {
        cluster_id != shard.metadata.published_image().cluster_id.to_string() || node_id != shard.broker_id
    };
    let error_code = if !is_well_formed {
        ErrorCode::INVALID_REQUEST
    } else if cluster_id.is_some_and(is_misrouted) {
        ErrorCode::REBOOTSTRAP_REQUIRED
    } else {
        let api_keys = super::versions().into_iter().map(|(_, api)| api).collect();
        let supported = FEATURES.map(|(name, level)| SupportedFeature {
            name: name.to_owned(),
            min_version: level,
            max_version: level,
        });
        let finalized = FEATURES.map(|(name, level)| FinalizedFeature {
            name: name.to_owned(),
            max_version_level: level,
            min_version_level: level,
        });
        let supported_features = supported.into();
        let finalized_features = finalized.into();
        return Ok(ApiVersionsResponse {
            api_keys,
            supported_features,
            finalized_features_epoch: 0,
            finalized_features,
            ..Default::default()
        });
    };
    Ok(ApiVersionsResponse { error_code, ..Default::default() })
}

/// The answer, in version 0, to a version that is too new. The client tries again within our range.
pub fn unsupported() -> ApiVersionsResponse {
    let api_keys = vec![entry::<ApiVersionsRequest>()];
    ApiVersionsResponse { error_code: ErrorCode::UNSUPPORTED_VERSION, api_keys, ..Default::default() }
}

pub fn entry<R: Request>() -> ApiVersion {
    ApiVersion { api_key: R::KEY, min_version: *R::VERSIONS.start(), max_version: *R::VERSIONS.end() }
}

/// Letters and digits, with dots and dashes allowed between them.
fn is_label(text: &str) -> bool {
    let alphanumeric = |character: char| character.is_ascii_alphanumeric();
    text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|character| alphanumeric(character) || ".-".contains(character))
}
