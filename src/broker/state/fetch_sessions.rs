//! Incremental fetch sessions: what each consumer wants, and what it was last told.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use crate::protocol::ids::{Offset, Uuid};
use crate::protocol::wire::{ErrorCode, FetchPartition, MAX_ELEMENTS};

/// The most partitions in all of a shard's sessions together, at about 130 bytes each.
const MAX_PARTITIONS: usize = 2 * MAX_ELEMENTS;
/// A session that has been used this recently is not evicted to make room for another.
const PROTECTED_FOR: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicKey {
    Name(Arc<str>),
    Id(Uuid),
}

pub struct Wanted {
    pub request: FetchPartition,
    /// The high watermark and start offset in the last reply that named this partition without error.
    pub told: Option<(Offset, Offset)>,
}

/// The partitions of one fetch, or of a whole session.
#[derive(Default)]
pub struct Plan {
    pub partitions: IndexMap<(TopicKey, i32), Wanted>,
    /// Where the next fetch starts, so that a size limit does not always starve the same partitions.
    pub first: usize,
}

struct Session {
    next_epoch: i32,
    by_topic_id: bool,
    last_used: Instant,
    partition_count: usize,
    /// `None` while a fetch is using it.
    plan: Option<Plan>,
}

pub struct Sessions {
    by_id: FxHashMap<i32, Session>,
    limit: usize,
    partition_count: usize,
}

impl Sessions {
    pub fn new(limit: usize) -> Self {
        Self { by_id: FxHashMap::default(), limit, partition_count: 0 }
    }

    /// Starts a session if there is room, and returns its id. [`Self::put_back`] gives it its plan.
    pub fn open(
        &mut self,
        partition_count: usize,
        by_topic_id: bool,
        now: Instant,
        mut random: impl FnMut() -> u64,
    ) -> Option<i32> {
        while self.by_id.len() >= self.limit || self.partition_count + partition_count > MAX_PARTITIONS {
            let (&id, oldest) = self.by_id.iter().min_by_key(|(_, session)| session.last_used)?;
            if now - oldest.last_used < PROTECTED_FOR {
                return None;
            }
            self.close(id);
        }
        let mut ids = std::iter::repeat_with(|| (random() >> 33) as i32);
        let id = ids.find(|id| *id != 0 && !self.by_id.contains_key(id))?;
        self.by_id
            .insert(id, Session { next_epoch: 1, by_topic_id, last_used: now, partition_count, plan: None });
        self.partition_count += partition_count;
        Some(id)
    }

    pub fn partition_count(&self, id: i32) -> usize {
        self.by_id.get(&id).map_or(0, |session| session.partition_count)
    }

    pub fn close(&mut self, id: i32) {
        self.partition_count -= self.by_id.remove(&id).map_or(0, |session| session.partition_count);
    }

    /// Lends a session's plan to its next fetch.
    pub fn take(&mut self, id: i32, epoch: i32, by_topic_id: bool, now: Instant) -> Result<Plan, ErrorCode> {
        let session = self.by_id.get_mut(&id).ok_or(ErrorCode::FETCH_SESSION_ID_NOT_FOUND)?;
        if session.next_epoch != epoch {
            return Err(ErrorCode::INVALID_FETCH_SESSION_EPOCH);
        }
        if session.by_topic_id != by_topic_id {
            return Err(ErrorCode::FETCH_SESSION_TOPIC_ID_ERROR);
        }
        let plan = session.plan.take().ok_or(ErrorCode::INVALID_FETCH_SESSION_EPOCH)?;
        (session.next_epoch, session.last_used) = (epoch.checked_add(1).unwrap_or(1), now);
        Ok(plan)
    }

    /// Says whether the session lives on. One that has become empty or too large ends.
    pub fn put_back(&mut self, id: i32, mut plan: Plan) -> bool {
        let Some(session) = self.by_id.get_mut(&id) else { return false };
        let count = plan.partitions.len();
        // The bound counts partitions, so a plan must not keep the room of those that it has forgotten.
        plan.partitions.shrink_to(2 * count);
        self.partition_count = self.partition_count - session.partition_count + count;
        (session.partition_count, session.plan) = (count, Some(plan));
        let lives = count > 0 && self.partition_count <= MAX_PARTITIONS;
        if !lives {
            self.close(id);
        }
        lives
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_evicts_only_sessions_that_have_gone_unused() {
        let mut sessions = Sessions::new(2);
        let start = Instant::now();
        let mut random = fastrand::Rng::with_seed(1);
        let mut open =
            |sessions: &mut Sessions, count, age| sessions.open(count, true, start + age, || random.u64(..));
        let old = open(&mut sessions, 1, Duration::ZERO).unwrap();
        assert_eq!(open(&mut sessions, MAX_PARTITIONS, Duration::ZERO), None);
        let young = open(&mut sessions, 1, PROTECTED_FOR / 2).unwrap();
        assert_eq!(open(&mut sessions, 1, PROTECTED_FOR / 2), None);
        assert!(open(&mut sessions, 1, PROTECTED_FOR).is_some());
        assert!(!sessions.by_id.contains_key(&old) && sessions.by_id.contains_key(&young));
        assert_eq!(sessions.partition_count, 2);
    }

    #[test]
    fn a_session_keeps_no_room_for_partitions_that_it_has_forgotten() {
        let mut sessions = Sessions::new(1);
        let now = Instant::now();
        let id = sessions.open(1, true, now, || u64::MAX).unwrap();
        let mut plan = Plan { partitions: IndexMap::with_capacity(100_000), first: 0 };
        plan.partitions
            .insert((TopicKey::Id(Uuid::NONE), 0), Wanted { request: Default::default(), told: None });
        assert!(sessions.put_back(id, plan));
        assert!(sessions.take(id, 1, true, now).unwrap().partitions.capacity() < 10);
    }
}
