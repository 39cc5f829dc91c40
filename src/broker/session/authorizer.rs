//! Decides what a client may do, by the ACLs in its shard's current metadata image.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::client_session::ClientSession;
use crate::broker::state::{Clients, Counter, MetadataCache, Shard};
use crate::config::loggers;
use crate::protocol::ids::Uuid;
use crate::protocol::wire::{ErrorCode, OPERATIONS_OMITTED};
use crate::runtime::env::Env;
use crate::security::acl::Operation::*;
use crate::security::acl::{CLUSTER_NAME, Operation, ResourceType};
use crate::security::policy::Identity;

/// A client chooses the names in its request, so the log shows only this much of one.
const MAX_LOGGED_NAME_BYTES: usize = 255;

/// Checks the operations of one client against the ACLs.
///
/// The `authorize` methods are for operations that the client has asked for, and they count and log a denial. The
/// methods that return a `bool` do neither, so they suit decisions such as which topics to list.
#[derive(Clone, Copy)]
pub struct Authorizer<'a> {
    /// The client's identity, or `None` before it has authenticated. Without an identity, nothing is allowed.
    identity: Option<&'a Rc<Identity>>,
    metadata: &'a MetadataCache,
    connection_id: u64,
    clients: &'a Clients,
    denials: &'a Counter,
    now: fn() -> Instant,
}

impl<'a> Authorizer<'a> {
    #[inline]
    pub fn new<E: Env>(shard: &'a Shard<E>, client: &'a ClientSession<E>) -> Self {
        Self {
            identity: client.identity.get(),
            metadata: &shard.metadata,
            connection_id: client.id,
            clients: &shard.clients,
            denials: &shard.counters.denials,
            now: E::iteration_start,
        }
    }

    /// Returns `false` if the client may do anything, because it is a super user or the node enforces no ACLs.
    #[inline]
    pub fn is_subject_to_acls(&self) -> bool {
        self.identity.is_none_or(|identity| identity.is_subject_to_acls)
    }

    /// Returns whether the operation is allowed. Unlike [`Self::authorize`], this does not count or log a denial.
    #[inline]
    pub fn is_allowed(&self, operation: Operation, kind: ResourceType, name: &str) -> bool {
        !self.is_subject_to_acls()
            || self.identity.is_some_and(|identity| {
                identity.is_allowed(
                    &self.metadata.borrow_published_image().acls,
                    operation,
                    kind,
                    name,
                )
            })
    }

    pub fn may_describe_topic(&self, name: &str) -> bool {
        self.is_allowed(Describe, ResourceType::Topic, name)
    }

    pub fn is_allowed_on_cluster(&self, operation: Operation) -> bool {
        self.is_allowed(operation, ResourceType::Cluster, CLUSTER_NAME)
    }

    pub fn may_write_some_topic(&self) -> bool {
        let acls = &self.metadata.borrow_published_image().acls;
        self.identity
            .is_some_and(|identity| identity.is_allowed_on_any(acls, Write, ResourceType::Topic))
    }

    /// Returns the resource type's authorization error if the operation is not allowed.
    #[inline]
    pub fn authorize(&self, operation: Operation, kind: ResourceType, name: &str) -> Result<(), ErrorCode> {
        if self.is_allowed(operation, kind, name) {
            Ok(())
        } else {
            Err(self.deny(operation, kind, name))
        }
    }

    pub fn authorize_on_cluster(&self, operation: Operation) -> Result<(), ErrorCode> {
        self.authorize(operation, ResourceType::Cluster, CLUSTER_NAME)
    }

    /// Authorizes an operation on a topic that a request gives by `id`, or by `name` if there is no id. A name is
    /// checked without looking the topic up, so a denied client cannot learn whether the topic exists.
    #[inline]
    pub fn authorize_on_topic(
        &self,
        operation: Operation,
        name: &str,
        id: Option<Uuid>,
    ) -> Result<(), ErrorCode> {
        if !self.is_subject_to_acls() {
            return Ok(());
        }
        match id {
            Some(id) => {
                let name = self.topic_name(id).ok_or(ErrorCode::UNKNOWN_TOPIC_ID)?;
                self.authorize(operation, ResourceType::Topic, &name)
            }
            None => self.authorize(operation, ResourceType::Topic, name),
        }
    }

    /// Authorizes the creation of a topic, which needs `Create` on either the cluster or the topic.
    pub fn authorize_topic_creation(&self, name: &str) -> Result<(), ErrorCode> {
        if self.is_allowed_on_cluster(Create) {
            Ok(())
        } else {
            self.authorize(Create, ResourceType::Topic, name)
        }
    }

    pub fn topic_name(&self, id: Uuid) -> Option<Arc<str>> {
        Some(
            self.metadata
                .borrow_published_image()
                .topic_by_id(id)?
                .name
                .clone(),
        )
    }

    pub fn topic_exists(&self, name: &str) -> bool {
        self.metadata.borrow_published_image().topics.contains_key(name)
    }

    /// Counts and logs a denial, and returns its error code.
    #[cold]
    fn deny(&self, operation: Operation, kind: ResourceType, name: &str) -> ErrorCode {
        self.denials.add(1);
        if let Some(Identity {
            principal, address, ..
        }) = self.identity.map(AsRef::as_ref)
            && self.clients.security_warnings.may_warn((self.now)())
        {
            let name = &name[..name.floor_char_boundary(MAX_LOGGED_NAME_BYTES)];
            tracing::warn!(
                target: loggers::AUTHORIZER,
                connection = self.connection_id,
                left_out = self.clients.security_warnings.take_left_out(),
                "denied {operation} on {kind} {name:?} to {principal:?} at {address}"
            );
        }
        match kind {
            ResourceType::Topic => ErrorCode::TOPIC_AUTHORIZATION_FAILED,
            ResourceType::Group => ErrorCode::GROUP_AUTHORIZATION_FAILED,
            ResourceType::TransactionalId => ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
            _ => ErrorCode::CLUSTER_AUTHORIZATION_FAILED,
        }
    }

    /// Returns a response's `authorized_operations` field, which has one bit for each operation that the client may
    /// perform on the resource. Returns `OPERATIONS_OMITTED` if the request did not ask for the field.
    pub fn authorized_operations(&self, is_requested: bool, kind: ResourceType, name: &str) -> i32 {
        if !is_requested {
            return OPERATIONS_OMITTED;
        }
        if kind == ResourceType::Cluster && !self.is_allowed_on_cluster(Describe) {
            return 0;
        }
        let allowed = kind
            .operations()
            .iter()
            .filter(|&&operation| self.is_allowed(operation, kind, name));
        allowed.fold(0, |bits, operation| bits | (1 << operation.code()))
    }
}
