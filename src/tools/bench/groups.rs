//! Makes each set of consumers a consumer group, so that a run also loads the group coordinator.
//!
//! A group has one member, which owns every partition. It uses the classic protocol, which every broker supports. Its
//! thread sends the heartbeats and commits, while the workers fetch and store their positions for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use flume::{Receiver, RecvTimeoutError};

use super::{BenchError, Result};
use crate::client::{self, Cluster, Committer, Offsets, Topic, check};
use crate::protocol::ids::Offset;
use crate::protocol::wire::consumer_protocol::{
    self, Assignment, NamedPartitions, PROTOCOL_TYPE, Subscription,
};
use crate::protocol::wire::{
    ErrorCode, GroupProtocol, HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest, LeavingMember,
    MemberAssignment, SyncGroupRequest,
};
use crate::util::text::printable;

// These three times are the defaults of Kafka's Java consumer.
const SESSION_TIMEOUT_MS: i32 = 45_000;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
const COMMIT_INTERVAL: Duration = Duration::from_secs(5);
const ASSIGNOR: &str = "range";

/// The next offset that a group will read in each partition.
pub struct Positions(Vec<AtomicI64>);

impl Positions {
    pub fn set(&self, partition: i32, offset: Offset) {
        self.0[partition as usize].store(offset.0, Ordering::Relaxed);
    }

    /// Returns the positions in the partitions that have been read from.
    fn offsets(&self) -> Offsets {
        let offsets = self.0.iter().map(|offset| Offset(offset.load(Ordering::Relaxed)));
        (0..)
            .zip(offsets)
            .filter(|&(_, offset)| offset != Offset::NONE)
            .collect()
    }
}

/// Joins `count` new groups, and keeps them alive while `work` runs. `work` gets each group's positions. The groups are
/// deleted afterwards.
pub fn with_groups<T>(
    count: u32,
    connect: impl Fn() -> client::Result<Cluster> + Sync,
    topic: &Topic,
    work: impl FnOnce(&[Arc<Positions>]) -> Result<T>,
) -> Result<T> {
    let no_positions = || {
        topic
            .leaders
            .iter()
            .map(|_| AtomicI64::new(Offset::NONE.0))
            .collect()
    };
    let positions: Vec<_> = (0..count).map(|_| Arc::new(Positions(no_positions()))).collect();
    // A member drops its `joining` once it has joined, and sends a message on it if it cannot. Dropping `working` tells
    // the members that the work is over.
    let (joining, joined) = flume::bounded::<()>(count as usize);
    let (working, worked) = flume::bounded::<()>(0);
    let run_member = &|joining: flume::Sender<()>, positions: &Positions| {
        let member = connect()
            .and_then(|cluster| Member::join(cluster, topic))
            .inspect_err(|_| _ = joining.send(()))?;
        drop(joining);
        member.run(positions, &worked)
    };
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for positions in &positions {
            let joining = joining.clone();
            threads.push(scope.spawn(move || run_member(joining, positions)));
        }
        drop(joining);
        let have_all_joined = joined.recv().is_err();
        let outcome = have_all_joined.then(|| work(&positions));
        drop(working);
        let mut members_outcome = Ok(());
        for thread in threads {
            members_outcome = members_outcome.and(thread.join().expect("a group's thread panicked"));
        }
        let outcome = outcome.transpose()?;
        members_outcome.map(|()| outcome.expect("a member that did not join has failed"))
    })
}

/// The only member of one group.
struct Member<'a> {
    cluster: Cluster,
    topic: &'a Topic,
    group: String,
    id: String,
    generation: i32,
}

impl<'a> Member<'a> {
    /// Creates a group with a random name, and assigns all of the topic to its member.
    fn join(mut cluster: Cluster, topic: &'a Topic) -> client::Result<Self> {
        let group = format!("raudal-bench-{:016x}", fastrand::u64(..));
        let action = || format!("join group {group}");
        let subscription = Subscription {
            topics: vec![topic.name.clone()],
            ..Default::default()
        };
        let mut request = JoinGroupRequest {
            group_id: group.clone(),
            session_timeout_ms: SESSION_TIMEOUT_MS,
            rebalance_timeout_ms: SESSION_TIMEOUT_MS,
            protocol_type: PROTOCOL_TYPE.to_owned(),
            protocols: vec![GroupProtocol {
                name: ASSIGNOR.to_owned(),
                metadata: consumer_protocol::encode(&subscription, 0),
            }],
            ..Default::default()
        };
        let joined = cluster.retry(|cluster| {
            cluster.with_coordinator(&group, |coordinator| {
                let mut joined = coordinator.call(&request)?;
                if joined.error_code == ErrorCode::MEMBER_ID_REQUIRED {
                    request.member_id = joined.member_id;
                    joined = coordinator.call(&request)?;
                }
                check(joined.error_code, None, action).map(|()| joined)
            })
        })?;
        let assignment = Assignment {
            assigned_partitions: vec![NamedPartitions {
                topic: topic.name.clone(),
                partitions: (0..topic.leaders.len() as i32).collect(),
            }],
            user_data: None,
        };
        let request = SyncGroupRequest {
            group_id: group.clone(),
            generation_id: joined.generation_id,
            member_id: joined.member_id.clone(),
            protocol_type: Some(PROTOCOL_TYPE.to_owned()),
            protocol_name: Some(ASSIGNOR.to_owned()),
            assignments: vec![MemberAssignment {
                member_id: joined.member_id.clone(),
                assignment: consumer_protocol::encode(&assignment, 0),
            }],
            ..Default::default()
        };
        cluster.with_coordinator(&group, |coordinator| {
            check(coordinator.call(&request)?.error_code, None, action)
        })?;
        Ok(Self {
            cluster,
            topic,
            group,
            id: joined.member_id,
            generation: joined.generation_id,
        })
    }

    /// Takes part in the group until `worked` is disconnected. Then deletes the group, even after a failure.
    fn run(mut self, positions: &Positions, worked: &Receiver<()>) -> Result<()> {
        let outcome = self
            .heartbeat_and_commit(positions, worked)
            .map_err(BenchError::from)
            .and_then(|()| self.check_last_commit(positions));
        if let Err(error) = self.leave_and_delete() {
            eprintln!(
                "warning: group {} is left behind: {}",
                self.group,
                printable(error)
            );
        }
        outcome
    }

    fn heartbeat_and_commit(&mut self, positions: &Positions, worked: &Receiver<()>) -> client::Result<()> {
        let mut next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
        let mut next_commit = Instant::now() + COMMIT_INTERVAL;
        while worked.recv_deadline(next_heartbeat.min(next_commit)) == Err(RecvTimeoutError::Timeout) {
            if next_heartbeat <= next_commit {
                next_heartbeat += HEARTBEAT_INTERVAL;
                self.heartbeat()?;
            } else {
                next_commit += COMMIT_INTERVAL;
                self.commit(&positions.offsets())?;
            }
        }
        Ok(())
    }

    fn heartbeat(&mut self) -> client::Result<()> {
        let request = HeartbeatRequest {
            group_id: self.group.clone(),
            generation_id: self.generation,
            member_id: self.id.clone(),
            group_instance_id: None,
        };
        let action = || format!("stay in group {}", self.group);
        self.cluster.retry(|cluster| {
            cluster.with_coordinator(&self.group, |coordinator| {
                check(coordinator.call(&request)?.error_code, None, action)
            })
        })
    }

    fn commit(&mut self, offsets: &Offsets) -> client::Result<()> {
        let committer = Committer {
            member_id: &self.id,
            member_epoch: self.generation,
        };
        self.cluster
            .retry(|cluster| cluster.commit_offsets(&self.group, committer, [(self.topic, offsets)]))
    }

    /// Commits the final positions, and checks that the coordinator returns them.
    fn check_last_commit(&mut self, positions: &Positions) -> Result<()> {
        let offsets = positions.offsets();
        self.commit(&offsets)?;
        let mut committed = self
            .cluster
            .retry(|cluster| cluster.committed_offsets(&self.group))?;
        if committed.remove(&self.topic.name).unwrap_or_default() != offsets {
            let problem = format!("group {} has other offsets than it committed", self.group);
            return Err(BenchError::Check(problem));
        }
        Ok(())
    }

    fn leave_and_delete(&mut self) -> client::Result<()> {
        let request = LeaveGroupRequest {
            group_id: self.group.clone(),
            member_id: self.id.clone(),
            members: vec![LeavingMember {
                member_id: self.id.clone(),
                ..Default::default()
            }],
        };
        self.cluster
            .with_coordinator(&self.group, |coordinator| coordinator.call(&request))?;
        self.cluster.delete_group(&self.group)
    }
}
