//! A small blocking Kafka client, for the command line, the tools, the dashboard's doctor and the tests.

mod access;
mod admin;
mod audit;
mod cluster;
mod connection;
mod coordinator;
mod fetched;
mod groups;
mod http;
mod login;
mod partitioner;
mod profile;
mod provider;
mod record_json;
mod replicas;
mod settings;
pub mod share;
mod stream;
mod tls;
mod token;

use std::io;

pub use admin::new_topic;
pub use audit::AuditEntries;
pub use cluster::{Cluster, Topic, address_of};
pub use connection::{Connection, MAX_RESPONSE_BYTES, Options, api_versions_request};
pub use coordinator::{Committer, NO_MEMBER, Offsets, first_error};
pub use fetched::{Fetched, FetchedBatch};
pub use groups::{Group, GroupMember, Partitions};
pub use http::{HttpAddress, http_get};
pub use login::{Login, Password};
pub use partitioner::{Partitioner, usual_partitions};
pub use profile::{Profile, ProfileError};
pub use provider::{ProviderClient, ProviderError};
pub use record_json::{JsonBytes, RecordJson};
pub use replicas::{BrokerUsage, PartitionName, QuorumDescription, by_topic};
pub use settings::SettingsOwner;
pub use stream::Stream;
pub use tls::{TlsSettings, TlsSettingsError, system_authorities};
pub use token::{TokenSettings, TokenSource};

use crate::protocol::wire::{DecodeError, ErrorCode};

pub type Result<T> = std::result::Result<T, ClientError>;

/// The reason that a call of the client failed.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot connect to {address}: {cause}")]
    Connect { address: String, cause: io::Error },
    #[error("{api} to {address} failed: {cause}")]
    Io {
        address: String,
        api: &'static str,
        cause: io::Error,
    },
    #[error("{address} sent a malformed {api} response: {cause}")]
    Decode {
        address: String,
        api: &'static str,
        cause: DecodeError,
    },
    /// The broker's response does not fit the request, or the broker does not support the request.
    #[error("{address} {problem}")]
    Protocol { address: String, problem: String },
    /// The broker answered with an error code. The client also uses this, with `LEADER_NOT_AVAILABLE`, when the
    /// metadata lacks a leader, a broker or a partition that it needs.
    #[error("cannot {action}: {}", reason.as_ref().map_or(code.to_string(), |reason| format!("{reason} ({code})")))]
    Refused {
        action: String,
        code: ErrorCode,
        reason: Option<String>,
    },
    /// TLS or the login failed in a way that a retry would not fix.
    #[error("{address} {problem}")]
    Security { address: String, problem: String },
    /// The flags or the properties file that say how to connect are invalid, or yield no token.
    #[error("{0}")]
    Settings(String),
    #[error("no bootstrap address was given")]
    NoBootstrap,
}

impl ClientError {
    /// Returns the error code of a [`Self::Refused`] error.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }
}

/// Turns a response's error code and error message into a result. `action` completes "cannot …" in the error.
pub fn check(code: ErrorCode, reason: Option<&str>, action: impl FnOnce() -> String) -> Result<()> {
    if !code.is_error() {
        return Ok(());
    }
    let reason = reason.filter(|reason| !reason.is_empty()).map(str::to_owned);
    let reason = reason
        .or_else(|| is_authorization_error(code).then(|| "the ACLs do not allow it to this user".to_owned()));
    Err(ClientError::Refused {
        action: action(),
        code,
        reason,
    })
}

/// Returns whether `code` means that the ACLs do not allow the request.
pub fn is_authorization_error(code: ErrorCode) -> bool {
    matches!(
        code,
        ErrorCode::TOPIC_AUTHORIZATION_FAILED
            | ErrorCode::GROUP_AUTHORIZATION_FAILED
            | ErrorCode::CLUSTER_AUTHORIZATION_FAILED
            | ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED
    )
}

/// Returns whether a request changed anything, for flags such as `--if-exists`. If `allows_no_op` is set,
/// the error `no_op_code` means that there was nothing to do, and gives `Ok(false)`.
pub fn was_changed<T>(result: Result<T>, allows_no_op: bool, no_op_code: ErrorCode) -> Result<bool> {
    match result {
        Ok(_) => Ok(true),
        Err(error) if allows_no_op && error.code() == Some(no_op_code) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Returns whether `code` can be a passing effect of a change of metadata, such as a new topic that a broker has not
/// heard of yet, or a new leader or coordinator that is still loading.
pub fn is_transient(code: ErrorCode) -> bool {
    matches!(
        code,
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
            | ErrorCode::UNKNOWN_TOPIC_ID
            | ErrorCode::LEADER_NOT_AVAILABLE
            | ErrorCode::NOT_LEADER_OR_FOLLOWER
            | ErrorCode::FENCED_LEADER_EPOCH
            | ErrorCode::UNKNOWN_LEADER_EPOCH
            | ErrorCode::OFFSET_NOT_AVAILABLE
            | ErrorCode::NOT_CONTROLLER
            | ErrorCode::COORDINATOR_LOAD_IN_PROGRESS
            | ErrorCode::COORDINATOR_NOT_AVAILABLE
            | ErrorCode::NOT_COORDINATOR
    )
}

/// Returns whether a later attempt may succeed: the connection failed, or the error code is a retriable one.
pub fn is_retriable(error: &ClientError) -> bool {
    const RETRIABLE_ERRORS: [ErrorCode; 7] = [
        ErrorCode::REQUEST_TIMED_OUT,
        ErrorCode::NOT_ENOUGH_REPLICAS,
        ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND,
        ErrorCode::KAFKA_STORAGE_ERROR,
        ErrorCode::SHARE_SESSION_NOT_FOUND,
        ErrorCode::INVALID_SHARE_SESSION_EPOCH,
        ErrorCode::SHARE_SESSION_LIMIT_REACHED,
    ];
    match error {
        ClientError::Connect { .. } | ClientError::Io { .. } => true,
        _ => error
            .code()
            .is_some_and(|code| is_transient(code) || RETRIABLE_ERRORS.contains(&code)),
    }
}
