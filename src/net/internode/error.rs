//! The ways in which a connection between nodes can fail.

use std::io::{self, ErrorKind};

use super::VersionMismatch;
use crate::metadata::ClusterIdentity;
use crate::net::channel::{FrameSizeError, tls_error};
use crate::protocol::ids::NodeId;
use crate::protocol::wire::DecodeError;
use crate::security::nodes::Proof;
use crate::security::principal::PrincipalError;
use crate::storage::log::LogError;

/// The reason why a connection to another node has failed. In the messages, "it" is that node.
#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error(transparent)]
    Network(io::Error),
    #[error("its request is malformed: {0}")]
    Malformed(#[from] DecodeError),
    #[error(transparent)]
    FrameSize(#[from] FrameSizeError),
    #[error("its TLS handshake failed: {0}")]
    Tls(rustls::Error),
    #[error("a reply that had begun could not be finished: {0}")]
    Storage(#[from] LogError),
    /// The connection could not be opened, or the greeting got no answer.
    #[error(transparent)]
    Unreachable(io::Error),
    #[error(
        "it does not speak Raudal's cluster protocol, or only one of the two nodes has --cluster-secret-file or --cluster-ca"
    )]
    UnknownProtocol,
    #[error("it comes with {theirs}, and this node has {ours}")]
    OtherProof { theirs: Proof, ours: Proof },
    #[error("it does not accept {0}")]
    ProofRefused(Proof),
    #[error("the two nodes have different secrets in --cluster-secret-file")]
    OtherSecret,
    #[error("its login is missing or wrong, or is not a superuser's although ACLs are on")]
    LoginRefused,
    #[error("it has no credentials, and is not a voter that this node has greeted")]
    UnknownVoter,
    #[error("it is node {0}")]
    OtherNode(NodeId),
    #[error("it belongs to the cluster {0}")]
    OtherCluster(ClusterIdentity),
    #[error("it has not joined the cluster yet")]
    NotJoined,
    #[error(transparent)]
    Version(#[from] VersionMismatch),
    #[error("{0}")]
    Principal(PrincipalError),
    #[error("{0}")]
    Other(String),
}

impl From<io::Error> for PeerError {
    fn from(error: io::Error) -> Self {
        tls_error(&error).cloned().map_or(Self::Network(error), Self::Tls)
    }
}

impl PeerError {
    pub fn timed_out() -> Self {
        io::Error::from(ErrorKind::TimedOut).into()
    }

    /// Returns whether the connection was refused, which means that the peer's host is up and its process is not.
    pub fn is_connection_refused(&self) -> bool {
        matches!(self, Self::Unreachable(error) if error.kind() == ErrorKind::ConnectionRefused)
    }

    /// Returns whether an ordinary stop or restart of a node can cause this error, so that it is not worth logging.
    pub fn is_routine(&self) -> bool {
        matches!(
            self,
            Self::Network(_) | Self::Storage(LogError::Offline) | Self::Unreachable(_) | Self::NotJoined
        )
    }

    /// Returns whether the peer might accept a weaker kind of authentication. Even a plain network error on an open
    /// connection counts, because a node of protocol version 1 refuses a proof by hanging up without giving a reason.
    pub(super) fn may_be_caused_by_proof(&self) -> bool {
        matches!(
            self,
            Self::Network(_)
                | Self::Malformed(_)
                | Self::FrameSize(_)
                | Self::Tls(_)
                | Self::ProofRefused(_)
                | Self::OtherSecret
        )
    }
}
