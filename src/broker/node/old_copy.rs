//! Keeps a node whose data directory has gone back in time from voting with metadata that is out of date.
//!
//! Raft trusts a voter to remember what it has acknowledged. An old copy of a directory does not, and with a voter that
//! lags it would make a majority that lacks committed entries. Two things guard against that:
//!
//! - A peer that knows of a later run of the directory, or a controller that has had more entries acknowledged by it,
//!   proves it old. The node exits, and its next start joins the cluster as a new member.
//! - Any copy may be old, even if no node that is up can tell. So it votes only once it has heard how far enough of the
//!   other voters have come, and then only for a candidate that has come as far.

use std::rc::Rc;

use super::messages::Outdated;
use super::metadata_service::Control;
use super::run_record::{self, RunRecord};
use crate::metadata::raft::{Quorum, QuorumError, RaftMessage, RaftPosition};
use crate::net::internode::Hello;
use crate::protocol::ids::NodeId;
use crate::runtime::env::{DiskError, Env};

impl<E: Env> Control<E> {
    /// Gives up the identity of a directory that its last start found to be an old copy.
    pub(super) async fn rejoin_if_outdated(&self) -> Result<(), QuorumError> {
        let dir = &self.config.data_dir;
        if !self.config.is_standalone()
            && RunRecord::load::<E>(dir, self.cluster_id.get()).await?.is_some_and(|it| it.is_outdated)
        {
            tracing::warn!(
                "{} is an old copy, so this node joins the cluster as a new member",
                dir.display()
            );
            Quorum::<E>::rejoin(dir, self.config.node_id).await?;
            RunRecord::default().store::<E>(dir).await?;
        }
        Ok(())
    }

    /// Numbers this run, before the node says anything to another. A standalone node has nobody to disagree with.
    pub(super) async fn begin_run(&self) -> Result<(), DiskError> {
        if self.config.is_standalone() {
            return Ok(());
        }
        let dir = &self.config.data_dir;
        let raft_id = self.raft_id();
        let known = self.view.borrow().image.nodes.get(&self.config.node_id).cloned();
        let registered = known.filter(|known| known.raft_id() == raft_id).unwrap_or_default().run;
        let record =
            RunRecord::next::<E>(RunRecord::load::<E>(dir, self.cluster_id.get()).await?, registered);
        self.run_record.set(RunRecord { cluster_id: self.cluster_id.get(), ..record });
        match self.store_run_record().await {
            Ok(()) => self.node.borrow_mut().run = record.run,
            // The node must start on a full disk, so that a topic can be deleted. This run then has no number.
            Err(error) if error.is_full() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// The node has applied this run's registration, and so has every entry that was committed before it.
    pub(super) async fn confirm_run(&self) -> Result<(), DiskError> {
        if self.config.is_standalone() {
            return Ok(());
        }
        self.run_record.update(|record| RunRecord { is_registered: true, is_copy: false, ..record });
        self.store_run_record().await.or_else(|error| if error.is_full() { Ok(()) } else { Err(error) })
    }

    async fn store_run_record(&self) -> Result<(), DiskError> {
        let _storing = self.storing_run_record.acquire().await;
        self.run_record.get().store::<E>(&self.config.data_dir).await
    }

    /// Whether the sender of `hello` runs on an old copy of its directory. If so, it is told.
    pub(super) fn turn_away_if_outdated(self: &Rc<Self>, hello: &Hello) -> bool {
        let view = self.view.borrow();
        let known = view.image.nodes.get(&NodeId::of_raft_id(hello.raft_id));
        let is_outdated =
            known.is_some_and(|it| it.raft_id() == hello.raft_id && hello.run.has_missed(it.run));
        drop(view);
        // A greeting names this node's own run, so it can send nothing before it has numbered that.
        if is_outdated && self.node.borrow().run.number > 0 {
            self.send(hello.raft_id, Outdated { node_epoch: hello.node_epoch });
        }
        is_outdated
    }

    /// Records the verdict of the node with the Raft id `witness`, and gives the error with which this node exits.
    pub(super) async fn exit_as_outdated(&self, witness: u64) -> QuorumError {
        self.run_record.update(|record| RunRecord { is_outdated: true, ..record });
        if let Err(error) = self.store_run_record().await {
            return error.into();
        }
        QuorumError::Refused(format!(
            "{} is an old copy: node {} knows that this node has come further since. Put the current directory back, or \
             start the node again. It then joins the cluster as a new member, and copies what it lacks from the others",
            self.config.data_dir.display(),
            NodeId::of_raft_id(witness),
        ))
    }

    /// The latest term and entry that this node may have acknowledged and then forgotten. It is `None` until enough
    /// of the other voters have sent their positions, and zero for a directory that is no copy.
    pub(super) fn forgotten_progress(&self) -> Option<RaftPosition> {
        let node = self.config.node_id;
        let peers = &self.config.peers;
        if !self.run_record.get().is_copy || !peers.contains_key(&node) {
            return Some(RaftPosition::default());
        }
        if self.forgotten_progress.get().is_none() {
            let liveness = self.liveness.borrow();
            let mut others: Vec<_> =
                liveness.alive().map(|raft_id| (NodeId::of_raft_id(raft_id), raft_id)).collect();
            others.retain(|(other, _)| *other != node && peers.contains_key(other));
            let positions = others.iter().filter_map(|(_, raft_id)| Some(liveness.pulse(*raft_id)?.position));
            let furthest = positions.fold(RaftPosition::default(), RaftPosition::furthest);
            others.sort();
            others.dedup_by_key(|(other, _)| *other);
            // So many that every majority which this node was part of has another member among them.
            let needed = (peers.len() - peers.len() / 2).min(peers.len() - 1);
            self.forgotten_progress.set((others.len() >= needed).then_some(furthest));
        }
        self.forgotten_progress.get()
    }

    /// Whether a message of Raft may be taken or sent.
    pub(super) fn may_pass(&self, message: &RaftMessage) -> bool {
        self.forgotten_progress().is_some_and(|floor| message.is_safe_after_forgetting(floor))
    }

    /// Why the node is still waiting, if the reason is that it runs on a copy.
    pub(super) fn why_copy_waits(&self) -> Option<String> {
        let dir = &self.config.data_dir;
        self.run_record.get().is_copy.then(|| {
            format!(
                "waiting for the other nodes in --peers: {} is a copy, and may lack what this node has acknowledged. If \
                 you know that the node has not run since the copy was made, stop it and remove {}",
                dir.display(),
                run_record::path_in(dir).display(),
            )
        })
    }
}
