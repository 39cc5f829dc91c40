//! Decides AlterUserScramCredentials. The changes to one user are applied either all or not at all.

use std::collections::BTreeMap;

use super::{Operation, Proposal};
use crate::metadata::{CredentialChange, DecoyKey, ProtocolVersion};
use crate::protocol::wire::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse, AlteredUser, ApiError,
    CredentialUpsertion, ErrorCode, Secret,
};
use crate::security::decoy::KEY_BYTES;
use crate::security::sasl::scram::{Credential, ITERATIONS, Mechanism};
use crate::security::users::{MAX_SALT_BYTES, MAX_USER_NAME_BYTES, MAX_USERS, Users};
use crate::util::lists::repeated;

/// A change to one of a user's credentials.
#[derive(Clone, Copy)]
struct Change<'a> {
    mechanism_code: i8,
    /// The new credential, or `None` to delete the credential.
    upsertion: Option<&'a CredentialUpsertion>,
}

impl Operation for AlterUserScramCredentialsRequest {
    type Reply = AlterUserScramCredentialsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> AlterUserScramCredentialsResponse {
        let mut by_user = BTreeMap::<&str, Vec<Change<'_>>>::new();
        for deletion in &self.deletions {
            let change = Change {
                mechanism_code: deletion.mechanism,
                upsertion: None,
            };
            by_user.entry(&deletion.name).or_default().push(change);
        }
        for upsertion in &self.upsertions {
            let change = Change {
                mechanism_code: upsertion.mechanism,
                upsertion: Some(upsertion),
            };
            by_user.entry(&upsertion.name).or_default().push(change);
        }
        let results = by_user.into_iter().map(|(user, changes)| {
            let (error_code, error_message) = ApiError::parts(alter(user, &changes, proposal).err());
            AlteredUser {
                user: user.to_owned(),
                error_code,
                error_message,
            }
        });
        AlterUserScramCredentialsResponse {
            throttle_time_ms: 0,
            results: results.collect(),
        }
    }
}

impl Proposal<'_> {
    /// Generates the cluster's key for [decoy credentials](crate::security::decoy) if there is none yet. Nodes of the
    /// first protocol version cannot read its record, so the key is added only once the draft has a later version.
    pub(super) fn add_decoy_key_if_missing(&mut self) {
        if self.draft.protocol_version > ProtocolVersion::FIRST && self.draft.users.decoy_key.is_none() {
            let key = std::iter::repeat_with(&mut self.random)
                .flat_map(u64::to_be_bytes)
                .take(KEY_BYTES);
            let key = Secret(key.collect());
            self.add(DecoyKey { key });
        }
    }
}

fn unacceptable(reason: String) -> ApiError {
    ErrorCode::UNACCEPTABLE_CREDENTIAL.because(reason)
}

fn check_name(user: &str) -> Result<(), ApiError> {
    if !(1..=MAX_USER_NAME_BYTES).contains(&user.len()) || user.contains('\0') {
        return Err(unacceptable(format!(
            "a user's name must have from 1 to {MAX_USER_NAME_BYTES} bytes, none NUL"
        )));
    }
    Ok(())
}

fn check_room(user: &str, users: &Users) -> Result<(), ApiError> {
    if !users.contains(user) && users.len() >= MAX_USERS {
        return Err(ErrorCode::POLICY_VIOLATION.because(format!("a cluster holds at most {MAX_USERS} users")));
    }
    Ok(())
}

/// Checks and adds a credential in the form that another cluster has stored.
pub(super) fn add_stored(change: CredentialChange, proposal: &mut Proposal<'_>) -> Result<(), ApiError> {
    check_name(&change.user)?;
    check_room(&change.user, &proposal.draft.users)?;
    let is_valid = change.credential.as_ref().is_some_and(|credential| {
        let keys = [&credential.stored_key, &credential.server_key];
        ITERATIONS.contains(&credential.iterations)
            && (1..=MAX_SALT_BYTES).contains(&credential.salt.0.len())
            && keys
                .iter()
                .all(|key| key.0.len() == change.mechanism.hash_bytes())
    });
    if !is_valid {
        return Err(unacceptable(format!(
            "the credential of {} is malformed",
            change.user
        )));
    }
    proposal.add(change);
    Ok(())
}

/// Checks all the changes to one user, and adds their records only if every change is valid.
fn alter(user: &str, changes: &[Change<'_>], proposal: &mut Proposal<'_>) -> Result<(), ApiError> {
    check_name(user)?;
    if !repeated(changes.iter().map(|change| change.mechanism_code)).is_empty() {
        return Err(ErrorCode::DUPLICATE_RESOURCE.because("the request changes a credential more than once"));
    }
    let users = &proposal.draft.users;
    let mut records = Vec::new();
    for &Change {
        mechanism_code: code,
        upsertion,
    } in changes
    {
        let mechanism = Mechanism::from_code(code).ok_or_else(|| {
            ErrorCode::UNSUPPORTED_SASL_MECHANISM
                .because(format!("{code} is not the code of a SCRAM mechanism"))
        })?;
        let old = users.credential(user, mechanism);
        if upsertion.is_none() && old.is_none() {
            return Err(
                ErrorCode::RESOURCE_NOT_FOUND.because(format!("the user has no {mechanism} credential"))
            );
        }
        check_room(user, users)?;
        let credential = upsertion
            .map(|upsertion| credential(mechanism, upsertion))
            .transpose()?;
        if credential.as_ref() != old {
            records.push(CredentialChange {
                user: user.to_owned(),
                mechanism,
                credential,
            });
        }
    }
    records.into_iter().for_each(|record| proposal.add(record));
    Ok(())
}

/// Checks an upsertion, and derives the credential to store from it.
fn credential(mechanism: Mechanism, upsertion: &CredentialUpsertion) -> Result<Credential, ApiError> {
    let salt = &upsertion.salt;
    let salted_password = &upsertion.salted_password.0;
    let iterations = u32::try_from(upsertion.iterations)
        .ok()
        .filter(|count| ITERATIONS.contains(count));
    let Some(iterations) = iterations else {
        let (fewest, most) = ITERATIONS.into_inner();
        return Err(unacceptable(format!(
            "the iterations must be from {fewest} to {most}"
        )));
    };
    if !(1..=MAX_SALT_BYTES).contains(&salt.len()) {
        return Err(unacceptable(format!(
            "a salt must have from 1 to {MAX_SALT_BYTES} bytes"
        )));
    }
    if salted_password.len() != mechanism.hash_bytes() {
        return Err(unacceptable(format!(
            "a salted password of {mechanism} has {} bytes",
            mechanism.hash_bytes()
        )));
    }
    Ok(Credential::from_salted(
        mechanism,
        salted_password,
        salt,
        iterations,
    ))
}
