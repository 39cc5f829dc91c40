//! Keeps a node that starts from an old copy of its data directory from voting with metadata that is out of date.
//!
//! Raft relies on a voter to remember what it has acknowledged. An old copy has forgotten some of that, and together
//! with a lagging voter it could form a majority that lacks committed entries. There are two defences:
//!
//! - A peer may know of a later run of the directory, or the controller may know that it acknowledged more entries.
//!   Either proves that the copy is old. The node then exits, and joins the cluster as a new member at its next start.
//! - A copy may be old even if no running node can prove it. So a node on any copy votes only after it has learnt the
//!   Raft positions of enough other voters, and only for a candidate whose log is at least as up to date as theirs.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use super::liveness::Liveness;
use super::local_node::LocalNode;
use super::messages::OldCopyNotice;
use super::quorum_connections::QuorumConnections;
use super::quorum_view::QuorumView;
use super::run_record::{self, RunRecord};
use crate::metadata::raft::{Quorum, QuorumError, RaftMessage, RaftPosition};
use crate::net::internode::Hello;
use crate::protocol::ids::RaftId;
use crate::runtime::env::{DiskError, Env, Lock};

pub struct OldCopyGuard<E: Env> {
    node: Rc<LocalNode>,
    view: Rc<QuorumView>,
    liveness: Rc<RefCell<Liveness>>,
    connections: Rc<QuorumConnections<E>>,
    run_record: Cell<RunRecord>,
    /// Held while the run record is written, since both the Raft loop and the publisher may write it.
    store_lock: Lock,
    /// The result of [`Self::forgotten_position`] on a copy, which does not change once it is known.
    forgotten_position: Cell<Option<RaftPosition>>,
}

impl<E: Env> OldCopyGuard<E> {
    pub fn new(
        node: Rc<LocalNode>,
        view: Rc<QuorumView>,
        liveness: Rc<RefCell<Liveness>>,
        connections: Rc<QuorumConnections<E>>,
    ) -> Self {
        Self {
            node,
            view,
            liveness,
            connections,
            run_record: Cell::default(),
            store_lock: Lock::default(),
            forgotten_position: Cell::new(None),
        }
    }

    /// Gives the data directory a new identity in the quorum if the previous run found that it is an old copy.
    pub async fn rejoin_if_old_copy(&self) -> Result<(), QuorumError> {
        let dir = &self.node.config.data_dir;
        if !self.node.config.is_standalone()
            && self
                .load_run_record()
                .await?
                .is_some_and(|record| record.is_old_copy)
        {
            tracing::warn!(
                "{} is an old copy, so this node joins the cluster as a new member",
                dir.display()
            );
            Quorum::<E>::rejoin(dir, self.node.id()).await?;
            RunRecord::default().store::<E>(dir).await?;
        }
        Ok(())
    }

    /// Gives this run its number and stores it. This must happen before the node sends any quorum message. A standalone
    /// node does not number its runs, since no peer could compare them.
    pub async fn begin_run(&self) -> Result<(), DiskError> {
        if self.node.config.is_standalone() {
            return Ok(());
        }
        let raft_id = self.node.raft_id();
        let registration = self.view.snapshot().image.nodes.get(&self.node.id()).cloned();
        let registered_run = registration
            .filter(|node| node.raft_id() == raft_id)
            .unwrap_or_default()
            .run;
        let record = RunRecord::next::<E>(self.load_run_record().await?, registered_run);
        self.run_record.set(RunRecord {
            cluster_id: self.node.cluster_id.get(),
            ..record
        });
        match self.store_run_record().await {
            Ok(()) => self.node.registration.borrow_mut().run = record.run,
            // The node must be able to start on a full disk, so that a topic can be deleted. The run then has no
            // number.
            Err(error) if error.is_full() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Records that the node has applied this run's registration. It then has every entry that was committed before,
    /// so the directory no longer counts as a copy.
    pub async fn confirm_run(&self) -> Result<(), DiskError> {
        if self.node.config.is_standalone() {
            return Ok(());
        }
        self.run_record.update(|record| RunRecord {
            is_registered: true,
            is_copy: false,
            ..record
        });
        match self.store_run_record().await {
            Err(error) if error.is_full() => Ok(()),
            outcome => outcome,
        }
    }

    async fn load_run_record(&self) -> Result<Option<RunRecord>, DiskError> {
        RunRecord::load::<E>(&self.node.config.data_dir, self.node.cluster_id.get()).await
    }

    async fn store_run_record(&self) -> Result<(), DiskError> {
        let _guard = self.store_lock.acquire().await;
        self.run_record.get().store::<E>(&self.node.config.data_dir).await
    }

    /// Returns whether the sender of `hello` runs on an old copy of its data directory, and notifies it if so.
    pub fn reject_if_old_copy(&self, hello: &Hello) -> bool {
        let quorum = self.view.snapshot();
        let registration = quorum.image.nodes.get(&hello.raft_id.node());
        let is_old_copy = registration
            .is_some_and(|node| node.raft_id() == hello.raft_id && hello.run.has_missed(node.run));
        drop(quorum);
        // Sending opens a connection whose greeting names this node's own run, so that run must have its number first.
        if is_old_copy && self.node.registration.borrow().run.number > 0 {
            self.connections.send(
                hello.raft_id,
                OldCopyNotice {
                    node_epoch: hello.node_epoch,
                },
            );
        }
        is_old_copy
    }

    /// Stores that this node's directory is an old copy, as the node with the Raft id `witness` has proved. Returns the
    /// error with which this node must exit.
    pub async fn record_old_copy(&self, witness: RaftId) -> QuorumError {
        self.run_record.update(|record| RunRecord {
            is_old_copy: true,
            ..record
        });
        if let Err(error) = self.store_run_record().await {
            return error.into();
        }
        QuorumError::Refused(format!(
            "{} is an old copy: node {} knows that this node has come further since. Put the current directory back, or \
             start the node again. It then joins the cluster as a new member, and copies what it lacks from the others",
            self.node.config.data_dir.display(),
            witness.node(),
        ))
    }

    /// Returns whether this node may send or receive a Raft message, given what it may have forgotten.
    pub fn allows(&self, message: &RaftMessage) -> bool {
        self.forgotten_position()
            .is_some_and(|floor| message.is_safe_after_forgetting(floor))
    }

    /// Returns the latest term and entry that this node may have acknowledged and then forgotten. The position is zero
    /// unless the node is on a copy, and is then `None` until enough other voters have sent theirs. A copy that knows
    /// itself as a learner waits too, because the node may have become a voter since the copy was made.
    fn forgotten_position(&self) -> Option<RaftPosition> {
        if !self.run_record.get().is_copy {
            return Some(RaftPosition::default());
        }
        if self.forgotten_position.get().is_none() {
            self.forgotten_position
                .set(self.furthest_position_of_other_voters());
        }
        self.forgotten_position.get()
    }

    /// Returns the furthest position in the other voters' heartbeats, or `None` if too few of those voters are alive.
    fn furthest_position_of_other_voters(&self) -> Option<RaftPosition> {
        let voters = self.view.possible_voters();
        let liveness = self.liveness.borrow();
        let mut live_voters = BTreeSet::new();
        let mut furthest = RaftPosition::default();
        for raft_id in liveness.alive() {
            let other = raft_id.node();
            if other != self.node.id()
                && voters.contains(&other)
                && let Some(heartbeat) = liveness.last_heartbeat(raft_id)
            {
                live_voters.insert(other);
                furthest = RaftPosition::furthest(furthest, heartbeat.position);
            }
        }
        // With n voters, a majority that included this node had at least n / 2 other members, rounded down. Any
        // n - n / 2 of the n - 1 other voters include one of those members. The `min` covers a cluster with only one
        // voter.
        let other_count = voters.iter().filter(|&&voter| voter != self.node.id()).count();
        let needed = voters.len().div_ceil(2).min(other_count);
        (live_voters.len() >= needed).then_some(furthest)
    }

    /// Returns the warning that explains why the node cannot register yet, if it runs on a copy.
    pub fn waiting_warning(&self) -> Option<String> {
        let dir = &self.node.config.data_dir;
        self.run_record.get().is_copy.then(|| {
            format!(
                "waiting for the other nodes in --peers: {} is a copy, and may lack what this node has acknowledged. \
                 Give it a --peers with today's voters. If you know that the node has not run since the copy was \
                 made, stop it and remove {}",
                dir.display(),
                run_record::path_in(dir).display(),
            )
        })
    }
}
