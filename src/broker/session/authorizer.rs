//! What the client behind a request may do, by the ACLs that its shard has now.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::client_session::Peer;
use crate::broker::state::{Clients, Counter, MetadataCache, Shard};
use crate::protocol::ids::Uuid;
use crate::protocol::wire::{ErrorCode, OPERATIONS_OMITTED};
use crate::runtime::env::Env;
use crate::security::acl::Operation::*;
use crate::security::acl::{CLUSTER_NAME, Operation, ResourceType};
use crate::security::policy::Identity;

#[derive(Clone, Copy)]
pub struct Rights<'a> {
    /// Without one, nothing is allowed.
    identity: Option<&'a Rc<Identity>>,
    metadata: &'a MetadataCache,
    connection: u64,
    clients: &'a Clients,
    denials: &'a Counter,
    now: fn() -> Instant,
}

impl<'a> Rights<'a> {
    #[inline]
    pub fn of<E: Env>(shard: &'a Shard<E>, peer: &'a Peer<E>) -> Self {
        Self {
            identity: peer.identity.get(),
            metadata: &shard.metadata,
            connection: peer.id,
            clients: &shard.clients,
            denials: &shard.counters.denials,
            now: E::iteration_start,
        }
    }

    #[inline]
    pub fn are_limited(&self) -> bool {
        self.identity.is_none_or(|identity| identity.is_subject_to_acls)
    }

    /// For deciding what to show. Unlike [`Self::need`], it does not count as a denial.
    #[inline]
    pub fn may(&self, operation: Operation, kind: ResourceType, name: &str) -> bool {
        !self.are_limited()
            || self.identity.is_some_and(|identity| {
                identity.is_allowed(&self.metadata.borrow_published_image().acls, operation, kind, name)
            })
    }

    pub fn may_see_topic(&self, name: &str) -> bool {
        self.may(Describe, ResourceType::Topic, name)
    }

    pub fn may_on_cluster(&self, operation: Operation) -> bool {
        self.may(operation, ResourceType::Cluster, CLUSTER_NAME)
    }

    pub fn may_write_some_topic(&self) -> bool {
        self.identity.is_some_and(|identity| {
            identity.is_allowed_on_any(
                &self.metadata.borrow_published_image().acls,
                Write,
                ResourceType::Topic,
            )
        })
    }

    #[inline]
    pub fn need(&self, operation: Operation, kind: ResourceType, name: &str) -> Result<(), ErrorCode> {
        if self.may(operation, kind, name) { Ok(()) } else { Err(self.deny(operation, kind, name)) }
    }

    pub fn need_on_cluster(&self, operation: Operation) -> Result<(), ErrorCode> {
        self.need(operation, ResourceType::Cluster, CLUSTER_NAME)
    }

    /// For a topic that a request names in one way or the other. Whether a name exists is not given away.
    #[inline]
    pub fn need_on_topic(&self, operation: Operation, name: &str, id: Option<Uuid>) -> Result<(), ErrorCode> {
        match id {
            _ if !self.are_limited() => Ok(()),
            Some(id) => self.need(
                operation,
                ResourceType::Topic,
                &self.name_of(id).ok_or(ErrorCode::UNKNOWN_TOPIC_ID)?,
            ),
            None => self.need(operation, ResourceType::Topic, name),
        }
    }

    pub fn name_of(&self, id: Uuid) -> Option<Arc<str>> {
        Some(self.metadata.borrow_published_image().topic_by_id(id)?.name.clone())
    }

    pub fn has_topic(&self, name: &str) -> bool {
        self.metadata.borrow_published_image().topics.contains_key(name)
    }

    #[cold]
    fn deny(&self, operation: Operation, kind: ResourceType, name: &str) -> ErrorCode {
        self.denials.add(1);
        if let Some(Identity { principal, address, .. }) = self.identity.map(AsRef::as_ref)
            && self.clients.security_warnings.may_warn((self.now)())
        {
            let name = &name[..name.floor_char_boundary(255)];
            tracing::warn!(
                connection = self.connection,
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

    /// A bit for each operation that applies to the resource and is allowed, if the client has asked.
    pub fn operations_if(&self, is_asked: bool, kind: ResourceType, name: &str) -> i32 {
        let applying: &[_] = match kind {
            _ if !is_asked => return OPERATIONS_OMITTED,
            ResourceType::Topic => {
                &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs]
            }
            ResourceType::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            _ if !self.may_on_cluster(Describe) => &[],
            _ => &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite],
        };
        applying.iter().filter(|it| self.may(**it, kind, name)).fold(0, |bits, it| bits | 1 << it.code())
    }
}
