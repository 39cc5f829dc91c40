//! Creates the share group of a queue run, keeps its members in it, and deletes it afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use flume::{Receiver, RecvTimeoutError};

use super::{BenchError, Result};
use crate::client::share::ShareMember;
use crate::client::{self, Cluster, Topic};
use crate::protocol::ids::Offset;
use crate::util::text::printable;

/// The pause between two rounds of heartbeats, while the members wait for their final assignment.
const SETTLE_PAUSE: Duration = Duration::from_millis(50);

/// A share group with a random name. Dropping it deletes the group.
pub struct ShareGroup {
    cluster: Cluster,
    name: String,
    pub members: Vec<ShareMember>,
}

impl ShareGroup {
    /// Creates a group that starts at `starts`, and waits until its members have their partitions.
    pub fn create(
        mut cluster: Cluster,
        topic: &Topic,
        starts: &[Offset],
        member_count: u32,
        interrupted: &AtomicBool,
    ) -> Result<Self> {
        let name = format!("raudal-bench-{:016x}", fastrand::u64(..));
        let offsets = BTreeMap::from([(&*topic.name, (0..).zip(starts.iter().copied()).collect())]);
        cluster.retry(|cluster| cluster.alter_start_offsets(&name, &offsets))?;
        let mut group = Self {
            members: (0..member_count)
                .map(|_| ShareMember::new(&name, &topic.name))
                .collect(),
            cluster,
            name,
        };
        let deadline = Instant::now() + group.cluster.options().retry_timeout;
        while !group.is_settled(topic) {
            if interrupted.load(Ordering::Relaxed) {
                return Err(BenchError::Interrupted);
            }
            if Instant::now() > deadline {
                let problem = "the members did not get their partitions within --timeout";
                return Err(BenchError::Stalled(problem.to_owned()));
            }
            thread::sleep(SETTLE_PAUSE);
            group.send_heartbeats()?;
        }
        Ok(group)
    }

    /// Returns whether all members have partitions from the same assignment, which covers the topic.
    fn is_settled(&self, topic: &Topic) -> bool {
        let epochs: BTreeSet<_> = self.members.iter().map(ShareMember::epoch).collect();
        let assignments: Vec<_> = self
            .members
            .iter()
            .map(|member| member.partitions(topic))
            .collect();
        let assigned: BTreeSet<_> = assignments.iter().flatten().collect();
        epochs.len() == 1
            && !assignments.iter().any(BTreeSet::is_empty)
            && assigned.len() == topic.leaders.len()
    }

    fn send_heartbeats(&mut self) -> client::Result<()> {
        (self.members.iter_mut())
            .try_for_each(|member| self.cluster.retry(|cluster| member.heartbeat(cluster)))
    }

    /// Sends the members' heartbeats from another thread while `work` runs.
    pub fn keep_alive_during<T>(&mut self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (working, worked) = flume::bounded::<()>(0);
        thread::scope(|scope| {
            let heartbeats = scope.spawn(|| self.keep_alive(&worked));
            let outcome = work();
            drop(working);
            let kept_alive = heartbeats.join().expect("the group's thread panicked");
            outcome.and_then(|value| Ok(kept_alive.map(|()| value)?))
        })
    }

    fn keep_alive(&mut self, worked: &Receiver<()>) -> client::Result<()> {
        while worked.recv_deadline(self.members[0].next_heartbeat()) == Err(RecvTimeoutError::Timeout) {
            self.send_heartbeats()?;
        }
        Ok(())
    }
}

impl Drop for ShareGroup {
    fn drop(&mut self) {
        let deleted = self.cluster.retry(|cluster| {
            self.members
                .iter_mut()
                .try_for_each(|member| member.leave(cluster))?;
            cluster.delete_group(&self.name)
        });
        if let Err(error) = deleted {
            eprintln!(
                "warning: group {} is left behind: {}",
                self.name,
                printable(error)
            );
        }
    }
}
