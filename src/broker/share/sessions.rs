//! Share sessions. A session remembers which partitions a member fetches from this shard, and numbers its requests. When
//! it closes, or its connection does, the member's records become available again at once.
//!
//! A client chooses the ids of its members and partitions, and the shard cannot tell invented ones from those that it has
//! yet to hear of. So a shard that is over a limit evicts from whoever has the most, and one client cannot lock others out.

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
/// The most sessions that one request may evict, since each eviction visits all of the shard's sessions.
const MAX_EVICTIONS: usize = 64;

/// The principal that has sent a request, and the member for which it speaks.
#[derive(Clone, Copy)]
pub struct SessionKey<'a> {
    pub user: &'a str,
    pub group: &'a str,
    pub member: &'a str,
}

pub struct ShareSession {
    user: Rc<str>,
    pub group: Rc<str>,
    pub member: Rc<str>,
    /// The id of the connection that has opened the session, and a number that no other session has.
    connection_and_number: (u64, u64),
    next_epoch: Cell<i32>,
    fetch_count: Cell<usize>,
    partitions: RefCell<BTreeSet<TopicIdPartition>>,
    is_closed: Cell<bool>,
}

impl ShareSession {
    /// Returns the partitions in the order for a fetch. Each call starts at the next one, so that none starves. The epoch
    /// could not decide that, since acknowledgements between the fetches would make it skip the same ones each time.
    pub fn partitions_in_turn<T>(&self, convert: impl Fn(TopicIdPartition) -> T) -> Vec<T> {
        let mut partitions: Vec<_> = self.partitions.borrow().iter().copied().map(convert).collect();
        let turn = self.fetch_count.replace(self.fetch_count.get() + 1);
        let first = turn.checked_rem(partitions.len()).unwrap_or(0);
        partitions.rotate_left(first);
        partitions
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.borrow().len()
    }

    /// A session can close while its fetch waits, if it is evicted or the member also uses it on another connection.
    pub fn is_closed(&self) -> bool {
        self.is_closed.get()
    }
}

type ByName<T> = BTreeMap<Rc<str>, T>;

/// The share sessions of one shard.
pub struct ShareSessions {
    /// The sessions by user, then by group and then by member. No inner map is empty.
    by_user: ByName<ByName<ByName<Rc<ShareSession>>>>,
    by_connection: BTreeMap<(u64, u64), Rc<ShareSession>>,
    opened_count: u64,
    partition_count: usize,
    max_sessions: usize,
    max_partitions: usize,
}

impl ShareSessions {
    pub(super) fn new(max_sessions: usize) -> Self {
        Self {
            by_user: BTreeMap::new(),
            by_connection: BTreeMap::new(),
            opened_count: 0,
            partition_count: 0,
            max_sessions,
            max_partitions: MAX_PARTITIONS,
        }
    }

    fn get(&self, key: SessionKey<'_>) -> Option<&Rc<ShareSession>> {
        self.by_user.get(key.user)?.get(key.group)?.get(key.member)
    }

    /// Opens a session without partitions. It replaces any session of the same member, which keeps its records.
    pub fn open(&mut self, key: SessionKey<'_>, connection_id: u64) -> Result<Rc<ShareSession>, ApiError> {
        if let Some(old) = self.get(key).cloned() {
            self.remove(&old);
        }
        self.opened_count += 1;
        let session = Rc::new(ShareSession {
            user: key.user.into(),
            group: key.group.into(),
            member: key.member.into(),
            connection_and_number: (connection_id, self.opened_count),
            next_epoch: Cell::new(OPEN + 1),
            fetch_count: Cell::new(0),
            partitions: RefCell::default(),
            is_closed: Cell::new(false),
        });
        let groups = self.by_user.entry(session.user.clone()).or_default();
        let members = groups.entry(session.group.clone()).or_default();
        members.insert(session.member.clone(), session.clone());
        (self.by_connection).insert(session.connection_and_number, session.clone());
        if self.make_room(&session, |all| all.by_connection.len() > all.max_sessions, |_| 1) {
            return Ok(session);
        }
        Err(ErrorCode::SHARE_SESSION_LIMIT_REACHED.because(format!(
            "this broker has the {} share sessions that group.share.max.share.sessions allows",
            self.max_sessions
        )))
    }

    /// Returns the member's session if `epoch` is the one that it expects or closes it, and counts the request.
    pub fn resume(&self, key: SessionKey<'_>, epoch: i32) -> Result<Rc<ShareSession>, ApiError> {
        let session = self.get(key).ok_or(ErrorCode::SHARE_SESSION_NOT_FOUND)?;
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

    /// Adds partitions to an open session, and then removes others. After an error, the session is closed.
    pub fn change(
        &mut self,
        session: &Rc<ShareSession>,
        added: impl Iterator<Item = TopicIdPartition>,
        forgotten: impl Iterator<Item = TopicIdPartition>,
    ) -> Result<(), ApiError> {
        let mut partitions = session.partitions.borrow_mut();
        self.partition_count -= partitions.len();
        partitions.extend(added);
        for key in forgotten {
            partitions.remove(&key);
        }
        self.partition_count += partitions.len();
        drop(partitions);
        let is_over_limit = |all: &Self| all.partition_count > all.max_partitions;
        if self.make_room(session, is_over_limit, ShareSession::partition_count) {
            return Ok(());
        }
        Err(ErrorCode::SHARE_SESSION_LIMIT_REACHED.because(format!(
            "the share sessions of this broker may have {} partitions in all",
            self.max_partitions
        )))
    }

    /// Evicts sessions while the shard is over a limit that `own` has made it pass. Returns whether `own` is still open.
    /// An evicted member keeps its records until their locks expire, because it may still be working on them.
    fn make_room(
        &mut self,
        own: &Rc<ShareSession>,
        is_over_limit: impl Fn(&Self) -> bool,
        size_of: impl Fn(&ShareSession) -> usize,
    ) -> bool {
        let mut evictions = 0..MAX_EVICTIONS;
        while is_over_limit(self) && !own.is_closed() {
            let largest = evictions.next().and_then(|_| self.largest(own, &size_of));
            self.remove(&largest.unwrap_or(own).clone());
        }
        !own.is_closed()
    }

    /// Returns the largest session of the largest group of the largest user. A tie goes against `own`, so that equals do
    /// not evict each other in turn.
    fn largest(
        &self,
        own: &ShareSession,
        size_of: impl Fn(&ShareSession) -> usize,
    ) -> Option<&Rc<ShareSession>> {
        fn largest_in<'a, T>(all: &'a ByName<T>, own: &str, size_of: impl Fn(&T) -> usize) -> Option<&'a T> {
            let own_first = all.get(own).into_iter().chain(all.values());
            own_first.min_by_key(|entry| std::cmp::Reverse(size_of(entry)))
        }

        let size_of_group = |members: &ByName<Rc<ShareSession>>| members.values().map(|it| size_of(it)).sum();
        let groups = largest_in(&self.by_user, &own.user, |groups| {
            groups.values().map(size_of_group).sum()
        })?;
        let members = largest_in(groups, &own.group, size_of_group)?;
        largest_in(members, &own.member, |session| size_of(session))
    }

    /// Closes the session unless it is closed, and returns the partitions that it had.
    fn remove(&mut self, session: &ShareSession) -> BTreeSet<TopicIdPartition> {
        if !session.is_closed.replace(true)
            && let Some(groups) = self.by_user.get_mut(&session.user)
            && let Some(members) = groups.get_mut(&session.group)
        {
            members.remove(&session.member);
            if members.is_empty() {
                groups.remove(&session.group);
            }
            if groups.is_empty() {
                self.by_user.remove(&session.user);
            }
            self.by_connection.remove(&session.connection_and_number);
            self.partition_count -= session.partition_count();
        }
        session.partitions.take()
    }

    fn of_connection(&self, id: u64) -> Vec<Rc<ShareSession>> {
        let sessions = self.by_connection.range((id, 0)..=(id, u64::MAX));
        sessions.map(|(_, session)| session.clone()).collect()
    }
}

impl<E: Env> SharePartitions<E> {
    /// Closes the session, and releases the records that its member holds in its partitions.
    pub fn close_session(&self, session: &ShareSession) {
        let ShareSession { group, member, .. } = session;
        let partitions = self.sessions.borrow_mut().remove(session);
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
                let Self(shares, connection_id) = *self;
                if !shares.lifecycle.is_stopping() {
                    let sessions = shares.sessions.borrow().of_connection(connection_id);
                    sessions.iter().for_each(|session| shares.close_session(session));
                }
            }
        }

        Guard(self, connection_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ids::{PartitionIndex, Uuid};

    /// Opens a session with this many partitions, and returns it unless it is refused.
    fn open(
        sessions: &mut ShareSessions,
        [user, group, member]: [&str; 3],
        partition_count: i32,
    ) -> Option<Rc<ShareSession>> {
        let session = sessions.open(SessionKey { user, group, member }, 1).ok()?;
        let added = (0..partition_count).map(|index| TopicIdPartition {
            topic_id: Uuid::NONE,
            index: PartitionIndex(index),
        });
        sessions.change(&session, added, std::iter::empty()).ok()?;
        Some(session)
    }

    /// Tries to open ten sessions with the names that `names` makes of a number, and returns how many were admitted.
    fn open_many(sessions: &mut ShareSessions, names: impl Fn(&str) -> [&str; 3]) -> usize {
        let numbers = Vec::from_iter((0..10).map(|number| number.to_string()));
        let admitted = numbers.iter().filter_map(|it| open(sessions, names(it), 1));
        admitted.count()
    }

    #[test]
    fn a_user_with_invented_groups_and_members_keeps_only_an_equal_part_of_the_sessions() {
        let sessions = &mut ShareSessions::new(8);
        assert_eq!(open_many(sessions, |number| ["greedy", number, number]), 8);
        assert_eq!(open_many(sessions, |number| ["other", "first", number]), 4);
        assert_eq!(open_many(sessions, |number| ["other", "second", number]), 2);
        assert!(open(sessions, ["greedy", "0", "new"], 1).is_none());
        assert_eq!(sessions.by_user["greedy"].len(), 4);

        for session in sessions.of_connection(1) {
            sessions.remove(&session);
        }
        assert_eq!((sessions.by_user.len(), sessions.partition_count), (0, 0));
    }

    #[test]
    fn a_session_with_invented_partitions_gives_way_to_every_smaller_one() {
        for names in [["other", "g", "m"], ["u", "other", "m"], ["u", "g", "other"]] {
            let sessions = &mut ShareSessions {
                max_partitions: 100,
                ..ShareSessions::new(8)
            };
            let greedy = open(sessions, ["u", "g", "m"], 100).unwrap();
            let small = open(sessions, names, 3).unwrap();
            assert!(greedy.is_closed());
            assert!(open(sessions, ["u", "g", "m"], 98).is_none());
            assert_eq!((small.is_closed(), sessions.partition_count), (false, 3));
        }
    }
}
