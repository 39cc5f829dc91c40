//! A blocking share consumer of one topic. It fetches from its partitions' leaders in turn, and expects the records of
//! one fetch to be acknowledged before the next. No call here retries, but each can be repeated after an error.

use std::collections::{BTreeMap, VecDeque};
use std::thread;
use std::time::{Duration, Instant};

use super::{Acquired, FetchLimits, ShareMember, ShareSession};
use crate::client::{Cluster, Result, Topic, check};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::SharePartitionAcknowledgements;

/// How long an idle consumer waits for records at all of its leaders together.
const IDLE_ROUND: Duration = Duration::from_millis(200);
/// The most record bytes that one fetch asks for. A broker returns a larger first batch all the same.
const FETCH_BYTES: usize = 1 << 20;

pub struct ShareConsumer {
    member: ShareMember,
    topic: Topic,
    /// Whether a request has failed since the topic's leaders were looked up.
    has_stale_leaders: bool,
    /// A session for each leader. The one at the back has made the latest fetch.
    sessions: VecDeque<(BrokerId, ShareSession)>,
    /// The number of fetches in a row that the current sessions have made without getting a record.
    empty_fetches: usize,
}

impl ShareConsumer {
    /// Creates a consumer, which joins the group when it first polls.
    pub fn new(group: &str, topic: Topic) -> Self {
        Self {
            member: ShareMember::new(group, &topic.name),
            topic,
            has_stale_leaders: false,
            sessions: VecDeque::new(),
            empty_fetches: 0,
        }
    }

    /// Returns whether the consumer has partitions, and has found no record available in any of them.
    pub fn is_idle(&self) -> bool {
        !self.sessions.is_empty() && self.empty_fetches >= self.sessions.len()
    }

    /// Sends a heartbeat if one is due, and acquires up to `max_records` from the next leader.
    pub fn poll(&mut self, cluster: &mut Cluster, max_records: i32) -> Result<Vec<Acquired>> {
        if self.member.next_heartbeat() <= Instant::now() {
            self.member.heartbeat(cluster)?;
        }
        self.follow_assignment(cluster)?;
        let max_wait = if self.is_idle() {
            IDLE_ROUND / self.sessions.len() as u32
        } else {
            Duration::ZERO
        };
        let limits = FetchLimits {
            max_wait,
            max_records,
            max_bytes: FETCH_BYTES,
            splits_batches: true,
        };
        let Some((leader, mut session)) = self.sessions.pop_front() else {
            let pause = self
                .member
                .next_heartbeat()
                .saturating_duration_since(Instant::now());
            thread::sleep(pause.min(IDLE_ROUND));
            self.has_stale_leaders = true;
            return Ok(Vec::new());
        };
        // A failure drops the session, and the next poll opens a new one.
        let acquired = self
            .fetch(cluster, leader, &mut session, limits)
            .inspect_err(|_| self.has_stale_leaders = true)?;
        self.sessions.push_back((leader, session));
        self.empty_fetches = if acquired.is_empty() {
            self.empty_fetches + 1
        } else {
            0
        };
        Ok(acquired)
    }

    /// Acknowledges the records of the latest poll. After an error, they may be delivered again.
    pub fn acknowledge(
        &mut self,
        cluster: &mut Cluster,
        partitions: Vec<SharePartitionAcknowledgements>,
    ) -> Result<()> {
        let (leader, session) = self.sessions.back_mut().expect("a poll has acquired the records");
        let broker = cluster.broker(*leader)?;
        let response = broker.call(&session.acknowledge(partitions))?;
        broker.throttle(response.throttle_time_ms);
        let action = || format!("acknowledge records of topic {}", self.topic.name);
        check(response.error_code, response.error_message.as_deref(), action)?;
        let mut partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
        partitions.try_for_each(|answer| check(answer.error_code, answer.error_message.as_deref(), action))
    }

    /// Releases the records that the consumer still holds, and leaves the group.
    pub fn leave(&mut self, cluster: &mut Cluster) -> Result<()> {
        for (leader, session) in self.sessions.drain(..) {
            close(cluster, leader, session);
        }
        self.member.leave(cluster)
    }

    /// Makes the sessions match the assignment and the partitions' leaders.
    fn follow_assignment(&mut self, cluster: &mut Cluster) -> Result<()> {
        let has_grown = (self.member.partitions(&self.topic).last())
            .is_some_and(|&last| last as usize >= self.topic.leaders.len());
        if self.has_stale_leaders || has_grown {
            self.topic = cluster.topic(&self.topic.name)?;
            self.has_stale_leaders = false;
        }
        let mut wanted = BTreeMap::<_, Vec<_>>::new();
        for partition in self.member.partitions(&self.topic) {
            if let Some(&leader) = self.topic.leaders.get(partition as usize) {
                wanted.entry(leader).or_default().push(partition);
            }
        }
        for (leader, session) in std::mem::take(&mut self.sessions) {
            if (wanted.get(&leader)).is_some_and(|partitions| session.is_for(self.topic.id, partitions)) {
                wanted.remove(&leader);
                self.sessions.push_back((leader, session));
            } else {
                close(cluster, leader, session);
            }
        }
        for (leader, partitions) in wanted {
            let session = ShareSession::new(&self.member, self.topic.id, partitions);
            self.sessions.push_back((leader, session));
            self.empty_fetches = 0;
        }
        Ok(())
    }

    /// Fetches once. A partition's error is returned only if nothing was acquired, so that no record is left locked.
    fn fetch(
        &mut self,
        cluster: &mut Cluster,
        leader: BrokerId,
        session: &mut ShareSession,
        limits: FetchLimits,
    ) -> Result<Vec<Acquired>> {
        let broker = cluster.broker(leader)?;
        let response = broker.call(&session.fetch(limits, Vec::new()))?;
        broker.throttle(response.throttle_time_ms);
        let topic = &self.topic.name;
        check(response.error_code, response.error_message.as_deref(), || {
            format!("fetch from topic {topic}")
        })?;
        let mut acquired = Vec::new();
        let mut outcome = Ok(());
        for fetched in response.responses.into_iter().flat_map(|topic| topic.partitions) {
            let partition = fetched.partition_index;
            outcome = outcome.and(check(
                fetched.error_code,
                fetched.error_message.as_deref(),
                || format!("fetch from {topic}-{partition}"),
            ));
            if !fetched.acquired_records.is_empty() {
                acquired.push(Acquired {
                    partition,
                    batches: fetched.records.in_frame(broker.frame()).to_vec(),
                    ranges: fetched.acquired_records,
                });
            }
        }
        self.has_stale_leaders |= outcome.is_err();
        if acquired.is_empty() {
            outcome?;
        }
        Ok(acquired)
    }
}

/// Closes a session. A failure does no harm, since a broker also releases a session's records when its connection ends
/// or their locks expire.
fn close(cluster: &mut Cluster, leader: BrokerId, session: ShareSession) {
    let _ = cluster
        .broker(leader)
        .and_then(|broker| broker.call(&session.close()));
}
