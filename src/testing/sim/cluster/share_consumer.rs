//! Share consumers that accept, release, reject, renew or sit on the records of one partition, and sometimes die.

use std::rc::Rc;

use super::client::{Connection, back_off, retry};
use super::history::TestRecord;
use super::queue::{GROUP, Holder, LOCK_DURATION, QUEUE};
use super::{Cluster, Sim, draw, milestones, one_in, pick, sleep_ms};
use crate::protocol::batch::batches;
use crate::protocol::ids::{Offset, Uuid};
use crate::protocol::wire::acknowledge_type::{ACCEPT, REJECT, RELEASE, RENEW};
use crate::protocol::wire::*;
use crate::runtime::env::Runtime;

/// One share session, which lasts until its first error.
struct Session<'a> {
    cluster: &'a Cluster,
    member_id: &'a str,
    topic_id: Uuid,
    connection: Connection,
    holder: Holder,
    epoch: i32,
}

impl Cluster {
    /// Runs one consumer until the simulation ends.
    pub(super) async fn run_share_consumer(self: Rc<Self>, number: usize) {
        let member_id = format!("member-{number}");
        let topic_id = retry(async || self.join_share_group(&member_id).await).await;
        loop {
            if let Some(mut session) = Session::open(&self, &member_id, number, topic_id).await {
                session.consume().await;
                self.queue.borrow_mut().release_all_of(number);
            }
            back_off().await;
        }
    }

    /// Joins the group, and returns the topic's id if the member has been assigned its partition.
    async fn join_share_group(&self, member_id: &str) -> Option<Uuid> {
        let request = ShareGroupHeartbeatRequest {
            group_id: GROUP.into(),
            member_id: member_id.into(),
            subscribed_topic_names: Some(vec![QUEUE.topic.into()]),
            ..Default::default()
        };
        let mut coordinator = self.connect_to_coordinator(GROUP.into(), 0).await?;
        let assignment = coordinator.call(&request).await?.assignment?;
        Some(assignment.topic_partitions.first()?.topic_id)
    }
}

impl<'a> Session<'a> {
    async fn open(cluster: &'a Cluster, member_id: &'a str, consumer: usize, topic_id: Uuid) -> Option<Self> {
        let partition = cluster.partition_metadata(QUEUE).await?;
        let mut session = Self {
            cluster,
            member_id,
            topic_id,
            connection: Connection::open(partition.leader_id).await?,
            holder: Holder {
                consumer,
                leader_epoch: partition.leader_epoch,
            },
            epoch: share_session_epoch::OPEN,
        };
        session.has_same_leader().await.then_some(session)
    }

    /// Returns whether the broker answers as the leader in the epoch in which the session began.
    async fn has_same_leader(&mut self) -> bool {
        let timestamp = special_timestamp::EARLIEST;
        let listed = (self.connection).list_offset(QUEUE, timestamp, self.holder.leader_epoch);
        listed.await.is_some_and(|reply| !reply.error_code.is_error())
    }

    /// Fetches and acknowledges until a request fails or the consumer dies.
    async fn consume(&mut self) -> Option<()> {
        let mut outcomes = Vec::new();
        loop {
            let acquired = self.fetch(&outcomes).await?;
            let is_healed = self.cluster.is_healed.get();
            if acquired.is_empty() && !is_healed {
                self.cluster.idle().await;
            }
            // The consumer works on the records, so that it holds some when a fault strikes.
            sleep_ms(0..pick(&[1, 30, if is_healed { 1 } else { 300 }])).await;
            if !is_healed && one_in(20) {
                return None;
            }
            if !acquired.is_empty() && one_in(10) {
                self.acknowledge(&Vec::from_iter(acquired.iter().map(|&offset| (offset, RENEW))))
                    .await?;
            }
            // A record without an outcome stays locked until the lock expires.
            let answered = acquired.into_iter().filter(|_| is_healed || !one_in(30));
            let outcome = || pick(&[ACCEPT, ACCEPT, ACCEPT, ACCEPT, ACCEPT, RELEASE, RELEASE, REJECT]);
            outcomes = answered.map(|offset| (offset, outcome())).collect();
            if !outcomes.is_empty() && one_in(2) {
                self.acknowledge(&std::mem::take(&mut outcomes)).await?;
            }
        }
    }

    /// Returns the acknowledgements for a request that is about to be sent.
    fn topics(&self, outcomes: &[(Offset, i8)]) -> Vec<ShareTopic> {
        self.cluster.queue.borrow_mut().record_sent(self.holder, outcomes);
        let batches = outcomes.iter().map(|&(offset, outcome)| AcknowledgementBatch {
            first_offset: offset,
            last_offset: offset,
            acknowledge_types: vec![outcome],
        });
        vec![ShareTopic {
            topic_id: self.topic_id,
            partitions: vec![SharePartitionAcknowledgements {
                partition_index: QUEUE.index,
                acknowledgement_batches: batches.collect(),
            }],
        }]
    }

    fn next_epoch(&mut self) -> i32 {
        self.epoch += 1;
        self.epoch - 1
    }

    /// Records the answer to acknowledgements. Returns `None` if the session should end.
    fn check_answer(&self, outcomes: &[(Offset, i8)], code: ErrorCode) -> Option<()> {
        tracing::debug!(
            "{} acknowledged {outcomes:?} at {}: {code}",
            self.member_id,
            self.connection.broker
        );
        if !code.is_error() {
            self.cluster.queue.borrow_mut().record_answered(outcomes);
        }
        matches!(code, ErrorCode::NONE | ErrorCode::INVALID_RECORD_STATE).then_some(())
    }

    async fn acknowledge(&mut self, outcomes: &[(Offset, i8)]) -> Option<()> {
        let request = ShareAcknowledgeRequest {
            group_id: Some(GROUP.into()),
            member_id: Some(self.member_id.into()),
            share_session_epoch: self.next_epoch(),
            is_renew_ack: outcomes.iter().any(|&(_, outcome)| outcome == RENEW),
            topics: self.topics(outcomes),
        };
        let answer = self
            .connection
            .call(&request)
            .await?
            .responses
            .pop()?
            .partitions
            .pop()?;
        self.check_answer(outcomes, answer.error_code)
    }

    /// Acknowledges `outcomes`, and returns the offsets of the records that the same request acquires.
    async fn fetch(&mut self, outcomes: &[(Offset, i8)]) -> Option<Vec<Offset>> {
        let request = ShareFetchRequest {
            group_id: Some(GROUP.into()),
            member_id: Some(self.member_id.into()),
            share_session_epoch: self.next_epoch(),
            max_wait_ms: draw(0..300) as i32,
            min_bytes: 1,
            max_records: pick(&[1, 5, 50]),
            batch_size: 50,
            share_acquire_mode: pick(&[
                share_acquire_mode::BATCH_OPTIMIZED,
                share_acquire_mode::RECORD_LIMIT,
            ]),
            topics: self.topics(outcomes),
            ..Default::default()
        };
        let sent_at = Sim::now();
        let mut response = self.connection.call(&request).await?;
        (!response.error_code.is_error()).then_some(())?;
        let Some(answer) = response
            .responses
            .pop()
            .and_then(|mut topic| topic.partitions.pop())
        else {
            return outcomes.is_empty().then(Vec::new);
        };
        self.check_answer(outcomes, answer.acknowledge_error_code)?;
        (!answer.error_code.is_error()).then_some(())?;
        let acquired = self.check_records(&answer);
        tracing::debug!(
            "{} acquired {acquired:?} at {}",
            self.member_id,
            self.connection.broker
        );
        let held_twice = (self.cluster.queue.borrow_mut()).record_acquired(self.holder, &acquired, sent_at);
        // A new leader, and a log that has moved to another disk, forget the locks.
        let may_forget_locks = self.cluster.scenario.has_two_dirs || Sim::now() > sent_at + LOCK_DURATION / 2;
        if let Some(offset) = held_twice.filter(|_| !may_forget_locks) {
            assert!(
                !self.has_same_leader().await,
                "held twice: two consumers have acquired offset {offset}"
            );
            return None;
        }
        Some(acquired)
    }

    /// Compares the fetched batches with the history, and returns the acquired offsets, which must be among them.
    fn check_records(&self, answer: &ShareFetchedPartition) -> Vec<Offset> {
        let mut fetched = Vec::new();
        for (header, batch) in batches(answer.records.in_frame(&self.connection.frame)).map(Result::unwrap) {
            (self.cluster.history.borrow_mut()).record_fetched_batch(QUEUE, header, batch);
            fetched.extend(TestRecord::all_in(header, batch).map(|(offset, _)| offset));
        }
        let mut acquired = Vec::new();
        for range in &answer.acquired_records {
            if range.delivery_count > 1 {
                milestones::record("record redelivered", range.first_offset);
            }
            acquired.extend((range.first_offset.0..=range.last_offset.0).map(Offset));
        }
        assert!(
            acquired.iter().all(|offset| fetched.contains(offset)),
            "{acquired:?} were acquired, but only {fetched:?} were sent"
        );
        acquired
    }
}
