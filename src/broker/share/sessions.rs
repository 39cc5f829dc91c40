//! Share sessions. A session remembers which partitions a member fetches from this shard, and numbers its requests. When
//! it closes, or its connection does, the member's records become available again at once.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::partitions::SharePartitions;
use crate::protocol::ids::TopicIdPartition;
use crate::protocol::wire::share_session_epoch::{CLOSE, OPEN};
use crate::protocol::wire::{ApiError, ErrorCode, MAX_ELEMENTS};
use crate::runtime::env::Env;

/// The limit on the partitions of all of a shard's sessions together. Each takes about 40 bytes.
const MAX_PARTITIONS: usize = 2 * MAX_ELEMENTS;

pub struct ShareSession {
    pub group: Rc<str>,
    pub member: Rc<str>,
    connection_id: u64,
    next_epoch: Cell<i32>,
    fetch_count: Cell<usize>,
    partitions: RefCell<BTreeSet<TopicIdPartition>>,
    is_closed: Cell<bool>,
}

impl ShareSession {
    /// Returns the partitions in the order for a fetch. Each call starts at the next one, so that none starves. The epoch
    /// could not decide that, since acknowledgements between the fetches would make it skip the same ones each time.
    pub fn partitions_in_turn(&self) -> Vec<TopicIdPartition> {
        let mut partitions: Vec<_> = self.partitions.borrow().iter().copied().collect();
        let turn = self.fetch_count.replace(self.fetch_count.get() + 1);
        let first = turn.checked_rem(partitions.len()).unwrap_or(0);
        partitions.rotate_left(first);
        partitions
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.borrow().len()
    }

    /// A session can close while its fetch waits, if the member also uses it on another connection.
    pub fn is_closed(&self) -> bool {
        self.is_closed.get()
    }
}

/// A member id and a group id. The member id is first, because it tells sessions apart sooner.
type SessionKey = (Rc<str>, Rc<str>);

pub(super) struct ShareSessions {
    by_member: BTreeMap<SessionKey, Rc<ShareSession>>,
    by_connection: BTreeMap<u64, BTreeSet<SessionKey>>,
    partition_count: usize,
    max_sessions: usize,
}

impl ShareSessions {
    pub fn new(max_sessions: usize) -> Self {
        Self {
            by_member: BTreeMap::new(),
            by_connection: BTreeMap::new(),
            partition_count: 0,
            max_sessions,
        }
    }

    /// Removes the session, and returns the partitions that it had.
    fn remove(&mut self, key: &SessionKey) -> BTreeSet<TopicIdPartition> {
        let Some(session) = self.by_member.remove(key) else {
            return BTreeSet::new();
        };
        (self.by_connection.get_mut(&session.connection_id)).map(|keys| keys.remove(key));
        session.is_closed.set(true);
        self.partition_count -= session.partition_count();
        session.partitions.take()
    }
}

impl<E: Env> SharePartitions<E> {
    pub fn session_count(&self) -> usize {
        self.sessions.borrow().by_member.len()
    }

    /// Opens a session without partitions. It replaces any session of the same member, which keeps its records.
    pub fn open_session(
        &self,
        group: &str,
        member: &str,
        connection_id: u64,
    ) -> Result<Rc<ShareSession>, ApiError> {
        let mut sessions = self.sessions.borrow_mut();
        let key: SessionKey = (member.into(), group.into());
        sessions.remove(&key);
        if sessions.by_member.len() >= sessions.max_sessions {
            return Err(ErrorCode::SHARE_SESSION_LIMIT_REACHED.because(format!(
                "this broker has the {} share sessions that group.share.max.share.sessions allows",
                sessions.max_sessions
            )));
        }
        let session = Rc::new(ShareSession {
            group: key.1.clone(),
            member: key.0.clone(),
            connection_id,
            next_epoch: Cell::new(OPEN + 1),
            fetch_count: Cell::new(0),
            partitions: RefCell::default(),
            is_closed: Cell::new(false),
        });
        sessions
            .by_connection
            .entry(connection_id)
            .or_default()
            .insert(key.clone());
        sessions.by_member.insert(key, session.clone());
        Ok(session)
    }

    /// Returns the member's session if `epoch` is the one that it expects or closes it, and counts the request.
    pub fn continue_session(
        &self,
        group: &str,
        member: &str,
        epoch: i32,
    ) -> Result<Rc<ShareSession>, ApiError> {
        let sessions = self.sessions.borrow();
        let session = (sessions.by_member.get(&(member.into(), group.into())))
            .ok_or(ErrorCode::SHARE_SESSION_NOT_FOUND)?;
        if epoch != CLOSE {
            let expected = session.next_epoch.get();
            if epoch != expected {
                return Err(ErrorCode::INVALID_SHARE_SESSION_EPOCH.because(format!(
                    "the share session expects the epoch {expected}, not {epoch}"
                )));
            }
            session.next_epoch.set(epoch.checked_add(1).unwrap_or(OPEN + 1));
        }
        Ok(session.clone())
    }

    /// Adds partitions to an open session, and then removes others. If the shard's sessions would have too many
    /// partitions, this closes the session.
    pub fn change_session(
        &self,
        session: &ShareSession,
        added: impl Iterator<Item = TopicIdPartition>,
        forgotten: impl Iterator<Item = TopicIdPartition>,
    ) -> Result<(), ApiError> {
        let mut sessions = self.sessions.borrow_mut();
        let mut partitions = session.partitions.borrow_mut();
        sessions.partition_count -= partitions.len();
        partitions.extend(added);
        for key in forgotten {
            partitions.remove(&key);
        }
        sessions.partition_count += partitions.len();
        if sessions.partition_count <= MAX_PARTITIONS {
            return Ok(());
        }
        drop((sessions, partitions));
        self.close_session(session);
        Err(ErrorCode::SHARE_SESSION_LIMIT_REACHED.because(format!(
            "the share sessions of this broker may have {MAX_PARTITIONS} partitions in all"
        )))
    }

    /// Closes the session, and releases the records that its member holds in its partitions.
    pub fn close_session(&self, session: &ShareSession) {
        if !session.is_closed() {
            self.close(&(session.member.clone(), session.group.clone()));
        }
    }

    fn close(&self, key @ (member, group): &SessionKey) {
        let partitions = self.sessions.borrow_mut().remove(key);
        let rules = self.settings_of(group).rules;
        for partition in partitions.into_iter().filter_map(|key| self.get(key, group)) {
            // Nobody waits for the result. If the change is lost, so are the locks.
            let _ = self.update(&partition, |deliveries| deliveries.release_all_of(member, &rules));
        }
    }

    /// Returns a guard that closes the sessions that the connection has opened. It does not if the shard is stopping,
    /// since the members are not to blame, and the release would use up one of their records' deliveries.
    pub fn close_sessions_on_drop(&self, connection_id: u64) -> impl Drop {
        struct Guard<'a, E: Env>(&'a SharePartitions<E>, u64);

        impl<E: Env> Drop for Guard<'_, E> {
            fn drop(&mut self) {
                let Self(shares, connection_id) = self;
                let keys = shares.sessions.borrow_mut().by_connection.remove(connection_id);
                if !shares.lifecycle.is_stopping() {
                    keys.iter().flatten().for_each(|key| shares.close(key));
                }
            }
        }

        Guard(self, connection_id)
    }
}
