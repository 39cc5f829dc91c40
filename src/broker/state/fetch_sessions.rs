//! The cache of incremental fetch sessions (KIP-227): each consumer's partitions, and what it was last sent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use crate::protocol::ids::{Offset, PartitionIndex, Uuid};
use crate::protocol::wire::{ErrorCode, FetchPartition, MAX_ELEMENTS};

/// The limit on the partitions of all of a shard's sessions together, which is room for two of the largest requests.
/// Each partition takes about 130 bytes.
const MAX_PARTITIONS: usize = 2 * MAX_ELEMENTS;
/// A session that has been used this recently is not evicted in favour of a new one, and is not closed as unused.
const PROTECTED_FOR: Duration = Duration::from_secs(120);

/// A topic as a Fetch request names it, which depends on the version.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicKey {
    Name(Arc<str>),
    Id(Uuid),
}

/// One partition of a fetch, as the consumer has last requested it.
pub struct CachedPartition {
    pub request: FetchPartition,
    /// The offsets in the last response that included this partition. This is `None` if there has been no such
    /// response, or if it had an error for the partition.
    pub last_sent_offsets: Option<SentOffsets>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SentOffsets {
    pub high_watermark: Offset,
    pub log_start_offset: Offset,
}

/// The partitions of one fetch, or of a whole session.
#[derive(Default)]
pub struct FetchPlan {
    pub partitions: IndexMap<(TopicKey, PartitionIndex), CachedPartition>,
    /// The index at which the next fetch starts. It rotates, so that the size limit does not always starve the same
    /// partitions.
    pub first_index: usize,
}

struct FetchSession {
    next_epoch: i32,
    by_topic_id: bool,
    last_used: Instant,
    partition_count: usize,
    /// This is `None` while a fetch is using the plan.
    plan: Option<FetchPlan>,
}

pub struct FetchSessionCache {
    by_id: FxHashMap<i32, FetchSession>,
    max_sessions: usize,
    partition_count: usize,
}

impl FetchSessionCache {
    pub fn new(max_sessions: usize) -> Self {
        Self {
            by_id: FxHashMap::default(),
            max_sessions,
            partition_count: 0,
        }
    }

    /// Starts a session and returns its id, after evicting the least recently used sessions if the cache is full.
    /// Returns `None` if that would evict one that was used within `PROTECTED_FOR`. The caller gives the new session
    /// its plan with [`Self::put_back`].
    pub fn open(
        &mut self,
        partition_count: usize,
        by_topic_id: bool,
        now: Instant,
        mut random: impl FnMut() -> u64,
    ) -> Option<i32> {
        while self.by_id.len() >= self.max_sessions || self.partition_count + partition_count > MAX_PARTITIONS
        {
            let (&id, oldest) = self.by_id.iter().min_by_key(|(_, session)| session.last_used)?;
            if now - oldest.last_used < PROTECTED_FOR {
                return None;
            }
            self.close(id);
        }
        // The shift keeps 31 of the 64 random bits, so an id is never negative. The id 0 means "no session" to clients.
        let mut ids = std::iter::repeat_with(|| (random() >> 33) as i32);
        let id = ids.find(|id| *id != 0 && !self.by_id.contains_key(id))?;
        self.by_id.insert(
            id,
            FetchSession {
                next_epoch: 1,
                by_topic_id,
                last_used: now,
                partition_count,
                plan: None,
            },
        );
        self.partition_count += partition_count;
        Some(id)
    }

    pub fn partition_count(&self, id: i32) -> usize {
        self.by_id.get(&id).map_or(0, |session| session.partition_count)
    }

    pub fn close(&mut self, id: i32) {
        self.partition_count -= self
            .by_id
            .remove(&id)
            .map_or(0, |session| session.partition_count);
    }

    /// Closes the sessions that have not been used for [`PROTECTED_FOR`], because a consumer that dies does not close its
    /// own. A consumer that comes back is told to start a new session.
    pub fn close_unused(&mut self, now: Instant) {
        self.by_id.retain(|_, session| {
            let is_waiting_for_records = session.plan.is_none();
            let stays_open = is_waiting_for_records || now - session.last_used < PROTECTED_FOR;
            if !stays_open {
                self.partition_count -= session.partition_count;
            }
            stays_open
        });
    }

    /// Checks a fetch's epoch, and lends it the session's plan until [`Self::put_back`].
    pub fn take(
        &mut self,
        id: i32,
        epoch: i32,
        by_topic_id: bool,
        now: Instant,
    ) -> Result<FetchPlan, ErrorCode> {
        let session = self
            .by_id
            .get_mut(&id)
            .ok_or(ErrorCode::FETCH_SESSION_ID_NOT_FOUND)?;
        if session.next_epoch != epoch {
            return Err(ErrorCode::INVALID_FETCH_SESSION_EPOCH);
        }
        if session.by_topic_id != by_topic_id {
            return Err(ErrorCode::FETCH_SESSION_TOPIC_ID_ERROR);
        }
        let plan = session
            .plan
            .take()
            .ok_or(ErrorCode::INVALID_FETCH_SESSION_EPOCH)?;
        session.next_epoch = epoch.checked_add(1).unwrap_or(1);
        session.last_used = now;
        Ok(plan)
    }

    /// Gives a plan back to its session, and returns whether the session is still open. The session is closed if the
    /// plan is empty or takes the cache over `MAX_PARTITIONS`. It may also have been closed while the plan was lent.
    pub fn put_back(&mut self, id: i32, mut plan: FetchPlan) -> bool {
        let Some(session) = self.by_id.get_mut(&id) else {
            return false;
        };
        let count = plan.partitions.len();
        // `MAX_PARTITIONS` counts partitions and not bytes, so a plan must not keep the memory of removed partitions.
        // It may keep room for twice its size, so that a plan that changes little is not reallocated each time.
        plan.partitions.shrink_to(2 * count);
        self.partition_count = self.partition_count - session.partition_count + count;
        session.partition_count = count;
        session.plan = Some(plan);
        let stays_open = count > 0 && self.partition_count <= MAX_PARTITIONS;
        if !stays_open {
            self.close(id);
        }
        stays_open
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_evicts_only_sessions_that_have_gone_unused() {
        let mut sessions = FetchSessionCache::new(2);
        let start = Instant::now();
        let mut random = fastrand::Rng::with_seed(1);
        let mut open = |sessions: &mut FetchSessionCache, count, age| {
            sessions.open(count, true, start + age, || random.u64(..))
        };
        let old = open(&mut sessions, 1, Duration::ZERO).unwrap();
        assert_eq!(open(&mut sessions, MAX_PARTITIONS, Duration::ZERO), None);
        let young = open(&mut sessions, 1, PROTECTED_FOR / 2).unwrap();
        assert_eq!(open(&mut sessions, 1, PROTECTED_FOR / 2), None);
        assert!(open(&mut sessions, 1, PROTECTED_FOR).is_some());
        assert!(!sessions.by_id.contains_key(&old) && sessions.by_id.contains_key(&young));
        assert_eq!(sessions.partition_count, 2);
    }

    #[test]
    fn an_unused_session_is_closed_unless_its_fetch_is_still_waiting() {
        let mut sessions = FetchSessionCache::new(3);
        let start = Instant::now();
        let mut random = fastrand::Rng::with_seed(1);
        let [abandoned, waiting, recent] = [start, start, start + PROTECTED_FOR / 2]
            .map(|now| sessions.open(1, true, now, || random.u64(..)).unwrap());
        for id in [abandoned, recent] {
            sessions.by_id.get_mut(&id).unwrap().plan = Some(FetchPlan::default());
        }
        sessions.close_unused(start + PROTECTED_FOR);
        let counts = [abandoned, waiting, recent].map(|id| sessions.partition_count(id));
        assert_eq!((counts, sessions.partition_count), ([0, 1, 1], 2));
    }

    #[test]
    fn a_session_keeps_no_memory_for_partitions_that_it_has_forgotten() {
        let mut sessions = FetchSessionCache::new(1);
        let now = Instant::now();
        let id = sessions.open(1, true, now, || u64::MAX).unwrap();
        let mut plan = FetchPlan {
            partitions: IndexMap::with_capacity(100_000),
            first_index: 0,
        };
        plan.partitions.insert(
            (TopicKey::Id(Uuid::NONE), PartitionIndex(0)),
            CachedPartition {
                request: Default::default(),
                last_sent_offsets: None,
            },
        );
        assert!(sessions.put_back(id, plan));
        assert!(sessions.take(id, 1, true, now).unwrap().partitions.capacity() < 10);
    }
}
