//! DescribeUserScramCredentials: each user's mechanisms and iterations, and never a salt or a key.

use super::{Close, distinct};
use crate::broker::session::{Call, ELEMENT_BYTES};
use crate::broker::state::Shard;
use crate::protocol::wire::{
    ApiError, CredentialInfo, DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
    DescribedUser, ErrorCode,
};
use crate::runtime::env::Env;
use crate::security::sasl::scram::Mechanism;
use crate::security::users::Users;
use crate::util::lists::repeated;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DescribeUserScramCredentialsRequest,
    call: &Call<'_, E>,
) -> Result<DescribeUserScramCredentialsResponse, Close> {
    let users = shard.metadata.published_image().users.clone();
    let asked = request.users.unwrap_or_default();
    call.make_room(if asked.is_empty() { users.len() * ELEMENT_BYTES } else { 0 }).await?;
    let twice = repeated(asked.iter().map(|user| user.name.as_str()));
    let describe = |name: &str| {
        let error = if twice.contains(name) {
            Some(ErrorCode::DUPLICATE_RESOURCE.because("the request names this user more than once"))
        } else {
            (!users.contains(name))
                .then(|| ErrorCode::RESOURCE_NOT_FOUND.because("the user has no credential"))
        };
        let credential_infos = if error.is_none() { credentials(&users, name) } else { Vec::new() };
        let (error_code, error_message) = ApiError::parts(error);
        DescribedUser { user: name.to_owned(), error_code, error_message, credential_infos }
    };
    let results = match asked.is_empty() {
        true => users.names().map(describe).collect(),
        false => distinct(&asked, |user| &user.name).map(|user| describe(&user.name)).collect(),
    };
    Ok(DescribeUserScramCredentialsResponse { results, ..Default::default() })
}

fn credentials(users: &Users, name: &str) -> Vec<CredentialInfo> {
    let info = |&mechanism: &Mechanism| {
        let iterations = users.credential(name, mechanism)?.iterations as i32;
        Some(CredentialInfo { mechanism: mechanism.code(), iterations })
    };
    Mechanism::ALL.iter().filter_map(info).collect()
}
