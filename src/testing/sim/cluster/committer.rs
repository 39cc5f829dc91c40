//! A client that commits increasing offsets for one group, and checks that no acknowledged commit is lost.

use std::rc::Rc;

use super::client::{Connection, retry};
use super::history::Commits;
use super::scenario::PLAIN;
use super::{Cluster, milestones};
use crate::protocol::ids::Offset;
use crate::protocol::wire::*;

const GROUP: &str = "group";

impl Cluster {
    /// Commits the offset after `last_sent`. Returns `None` unless the coordinator acknowledges it.
    async fn commit(&self, coordinator: &mut Connection, last_sent: &mut Offset) -> Option<()> {
        *last_sent = *last_sent + 1;
        self.history.borrow_mut().commits.in_doubt.insert(*last_sent);
        let partitions = vec![CommitPartition {
            committed_offset: *last_sent,
            ..Default::default()
        }];
        let topics = vec![CommitTopic {
            name: PLAIN.into(),
            partitions,
            ..Default::default()
        }];
        let request = OffsetCommitRequest {
            group_id: GROUP.into(),
            topics,
            ..Default::default()
        };
        let code = coordinator.call(&request).await?.topics[0].partitions[0].error_code;
        tracing::debug!("commit of {last_sent} to {}: {code}", coordinator.broker);
        (!code.is_error()).then(|| {
            let commits = &mut self.history.borrow_mut().commits;
            commits.known = commits.in_doubt.pop_last();
            milestones::record("commit acknowledged", *last_sent);
        })
    }

    /// Fetches the group's offset from this broker, and panics if it is below the last acknowledged commit and is not
    /// one of [`Commits::in_doubt`]. Returns whether the broker answered as the coordinator, or `None` if the
    /// connection failed.
    pub(super) async fn check_commit(&self, connection: &mut Connection) -> Option<bool> {
        let Commits { known, in_doubt } = self.history.borrow().commits.clone();
        let topic = OffsetFetchTopic {
            name: PLAIN.into(),
            partition_indexes: vec![0],
            ..Default::default()
        };
        let request = OffsetFetchRequest {
            group_id: GROUP.into(),
            topics: Some(vec![topic]),
            ..Default::default()
        };
        let mut response = connection.call(&request).await?;
        let found = response.topics.pop().and_then(|mut topic| topic.partitions.pop());
        let found = found.filter(|found| !found.error_code.is_error() && !response.error_code.is_error());
        let Some(found) = found.map(|found| found.committed_offset) else {
            return Some(false);
        };
        assert!(
            known.is_none_or(|known| found >= known) || in_doubt.contains(&found),
            "stale or lost: {} has commit {found} after {known:?} was acknowledged",
            connection.broker
        );
        Some(true)
    }

    /// Runs the client until it has committed an offset after the faults have ended.
    pub(super) async fn run_committer(self: Rc<Self>) {
        let mut last_sent = Offset(0);
        retry(async || self.commit_to_one_coordinator(&mut last_sent).await).await;
    }

    /// Finds the coordinator and commits to it repeatedly. Returns `None` at the first failure, and `Some` after the
    /// final commit.
    async fn commit_to_one_coordinator(&self, last_sent: &mut Offset) -> Option<()> {
        let mut coordinator = self.connect_to_coordinator(GROUP.into(), 0).await?;
        loop {
            let is_last = self.is_healed.get();
            self.check_commit(&mut coordinator)
                .await
                .filter(|has_answered| *has_answered)?;
            self.commit(&mut coordinator, last_sent).await?;
            if is_last {
                return Some(());
            }
            self.idle().await;
        }
    }
}
