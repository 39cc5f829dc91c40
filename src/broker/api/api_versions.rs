//! ApiVersions tells a client which APIs, versions and features the broker supports.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{
    ApiVersion, ApiVersionsRequest, ApiVersionsResponse, ErrorCode, FinalizedFeature, Request,
    SupportedFeature,
};
use crate::runtime::env::Env;

/// The features that the broker advertises, each with its only level. A client bumps its producer epoch for every
/// transaction (KIP-890) only if it finds `transaction.version` 2 here. `share.version` 2 stands for share groups with
/// dead letters.
const FEATURES: [(&str, i16); 3] = [
    ("group.version", 1),
    ("share.version", 2),
    ("transaction.version", 2),
];
const FIRST_WITH_SOFTWARE_NAME: i16 = 3;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ApiVersionsRequest,
    &RequestContext { version, client, .. }: &RequestContext<'_, E>,
) -> Result<ApiVersionsResponse, CloseReason> {
    let software = &request.client_software_name;
    client
        .is_librdkafka
        .set(software.contains("rdkafka") || software.starts_with("confluent-kafka"));
    Ok(match check_request(shard, &request, version) {
        Ok(()) => supported_versions_response(),
        Err(error_code) => ApiVersionsResponse {
            error_code,
            ..Default::default()
        },
    })
}

/// Checks that the request is well formed. A client may also name the cluster and the broker that it means to reach. If
/// it has reached another, its metadata is out of date, and it is told to bootstrap again.
fn check_request<E: Env>(
    shard: &Shard<E>,
    request: &ApiVersionsRequest,
    version: i16,
) -> Result<(), ErrorCode> {
    let has_valid_software = version < FIRST_WITH_SOFTWARE_NAME
        || (is_label(&request.client_software_name) && is_label(&request.client_software_version));
    let has_both_ids_or_neither = request.cluster_id.is_some() == (request.node_id != BrokerId::NONE);
    if !has_valid_software || !has_both_ids_or_neither {
        return Err(ErrorCode::INVALID_REQUEST);
    }
    let is_misrouted = request.cluster_id.as_ref().is_some_and(|cluster_id| {
        *cluster_id != shard.metadata.published_image().reported_cluster_id()
            || request.node_id != shard.broker_id
    });
    if is_misrouted {
        Err(ErrorCode::REBOOTSTRAP_REQUIRED)
    } else {
        Ok(())
    }
}

fn supported_versions_response() -> ApiVersionsResponse {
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
    ApiVersionsResponse {
        api_keys: super::versions().into_iter().map(|(_, api)| api).collect(),
        supported_features: supported.into(),
        finalized_features_epoch: 0,
        finalized_features: finalized.into(),
        ..Default::default()
    }
}

/// Returns the response to an ApiVersions request whose version is too new. It must be sent in version 0, which every
/// client can read. It lists the supported versions of ApiVersions, so that the client can retry with one of them.
pub(super) fn unsupported_version_response() -> ApiVersionsResponse {
    let api_keys = vec![version_range::<ApiVersionsRequest>()];
    ApiVersionsResponse {
        error_code: ErrorCode::UNSUPPORTED_VERSION,
        api_keys,
        ..Default::default()
    }
}

/// Returns the versions of one API that the broker supports.
pub(super) fn version_range<R: Request>() -> ApiVersion {
    ApiVersion {
        api_key: R::KEY,
        min_version: *R::VERSIONS.start(),
        max_version: *R::VERSIONS.end(),
    }
}

/// Returns whether `text` consists of letters and digits, with dots and dashes allowed between them.
fn is_label(text: &str) -> bool {
    let alphanumeric = |character: char| character.is_ascii_alphanumeric();
    text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text
            .chars()
            .all(|character| alphanumeric(character) || ".-".contains(character))
}
