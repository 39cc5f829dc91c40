//! DescribeUserScramCredentials lists each user's SCRAM mechanisms and iteration counts. It never returns a salt or a
//! key.

use crate::broker::session::{CloseReason, ELEMENT_BYTES, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{
    ApiError, CredentialInfo, DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
    DescribedUser, ErrorCode,
};
use crate::runtime::env::Env;
use crate::security::sasl::scram::Mechanism;
use crate::security::users::Users;
use crate::util::lists::distinct;
use crate::util::lists::repeated;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeUserScramCredentialsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeUserScramCredentialsResponse, CloseReason> {
    let users = shard.metadata.published_image().users.clone();
    let requested = request.users.unwrap_or_default();
    context
        .charge_memory(if requested.is_empty() {
            users.len() * ELEMENT_BYTES
        } else {
            0
        })
        .await?;
    let duplicates = repeated(requested.iter().map(|user| user.name.as_str()));
    let describe = |name: &str| {
        let error = if duplicates.contains(name) {
            Some(ErrorCode::DUPLICATE_RESOURCE.because("the request names this user more than once"))
        } else if !users.contains(name) {
            Some(ErrorCode::RESOURCE_NOT_FOUND.because("the user has no credential"))
        } else {
            None
        };
        let credential_infos = if error.is_none() {
            credentials(&users, name)
        } else {
            Vec::new()
        };
        let (error_code, error_message) = ApiError::parts(error);
        DescribedUser {
            user: name.to_owned(),
            error_code,
            error_message,
            credential_infos,
        }
    };
    let results = if requested.is_empty() {
        users.names().map(describe).collect()
    } else {
        distinct(&requested, |user| &user.name)
            .map(|user| describe(&user.name))
            .collect()
    };
    Ok(DescribeUserScramCredentialsResponse {
        results,
        ..Default::default()
    })
}

fn credentials(users: &Users, name: &str) -> Vec<CredentialInfo> {
    let info = |&mechanism: &Mechanism| {
        let iterations = users.credential(name, mechanism)?.iterations as i32;
        Some(CredentialInfo {
            mechanism: mechanism.code(),
            iterations,
        })
    };
    Mechanism::ALL.iter().filter_map(info).collect()
}
