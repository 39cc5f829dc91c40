//! Commits ever higher offsets through a group's coordinator, and checks that none is forgotten.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::client::{Connection, back_off};
use super::scenario::PLAIN;
use super::{Cluster, milestones};
use crate::ids::Offset;
use crate::wire::*;

const GROUP: &str = "group";

struct Commits {
    last_sent: Offset,
    /// What the coordinator last acknowledged or reported.
    known: Offset,
    /// Sent and never acknowledged. One that was held up on its way may still land, even after later ones.
    in_doubt: BTreeSet<Offset>,
}

impl Commits {
    async fn commit(&mut self, coordinator: &mut Connection) -> Option<()> {
        self.last_sent = self.last_sent + 1;
        self.in_doubt.insert(self.last_sent);
        let partitions = vec![CommitPartition { committed_offset: self.last_sent, ..Default::default() }];
        let topics = vec![CommitTopic { name: PLAIN.into(), partitions, ..Default::default() }];
        let request = OffsetCommitRequest { group_id: GROUP.into(), topics, ..Default::default() };
        let code = coordinator.call(&request).await?.topics[0].partitions[0].error_code;
        tracing::debug!("commit of {} to {}: {code}", self.last_sent, coordinator.broker);
        (!code.is_error()).then(|| self.known = self.in_doubt.pop_last().unwrap())
    }

    /// A deposed coordinator may answer with old offsets until it learns of its successor, so a reply
    /// counts only if the same coordinator then gets a commit through.
    async fn check_and_commit(&mut self, coordinator: &mut Connection) -> Option<()> {
        let topic = OffsetFetchTopic { name: PLAIN.into(), partition_indexes: vec![0], ..Default::default() };
        let request =
            OffsetFetchRequest { group_id: GROUP.into(), topics: Some(vec![topic]), ..Default::default() };
        let mut response =
            coordinator.call(&request).await.filter(|response| !response.error_code.is_error())?;
        let found = response.topics.pop()?.partitions.pop().filter(|found| !found.error_code.is_error())?;
        let (found, known) = (found.committed_offset, self.known);
        let is_possible = found == known || self.in_doubt.contains(&found);
        self.commit(coordinator).await?;
        assert!(
            is_possible,
            "lost: {} has commit {found} after {known} was acknowledged",
            coordinator.broker
        );
        milestones::note("commit acknowledged", self.known);
        Some(())
    }
}

impl Cluster {
    /// Ends after a commit to the healed cluster.
    pub(super) async fn keep_committing(self: Rc<Self>) {
        let mut commits = Commits { last_sent: Offset(0), known: Offset::NONE, in_doubt: BTreeSet::new() };
        while self.commit_to_one_coordinator(&mut commits).await.is_none() {
            back_off().await;
        }
    }

    async fn commit_to_one_coordinator(&self, commits: &mut Commits) -> Option<()> {
        let mut coordinator = self.connect_to_coordinator(GROUP.into(), 0).await?;
        while !self.is_healed.get() {
            commits.check_and_commit(&mut coordinator).await?;
            self.idle().await;
        }
        commits.check_and_commit(&mut coordinator).await
    }
}
