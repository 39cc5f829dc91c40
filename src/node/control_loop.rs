//! Runs the controller: one operation at a time is decided, committed, applied everywhere and answered.

use std::sync::Arc;

use crate::config::NodeConfig;
use crate::controller::{Operation, Proposal, RegisterNode};
use crate::env::Env;
use crate::log::sweep;
use crate::metadata::{Image, Node};
use crate::quorum::{Quorum, QuorumError};
use crate::shard::{Job, Stage, Update};

pub struct ControlLoop {
    pub config: Arc<NodeConfig>,
    pub node: Node,
    pub jobs: flume::Receiver<Job>,
    /// One for each shard. When they close, the shards stop.
    pub mailboxes: Vec<flume::Sender<Update>>,
}

impl ControlLoop {
    /// Ends when no shard can send a job any more, or when the metadata cannot be stored.
    pub async fn run<E: Env>(self) -> Result<(), QuorumError> {
        let mut quorum = Quorum::<E>::open(&self.config.data_dir, self.node.id).await?;
        let image = quorum.image().clone();
        let known =
            |name: &str, index| image.topics.get(name).is_some_and(|topic| index < topic.partitions.len());
        sweep::<E>(&self.config.data_dir, known).await?;
        drop(image);
        self.carry_out(&mut quorum, |proposal| RegisterNode(self.node.clone()).decide(proposal)).await?;
        while let Ok(job) = E::across_shards(self.jobs.recv_async()).await {
            self.carry_out(&mut quorum, job).await?();
            E::yield_if_needed().await;
        }
        Ok(())
    }

    async fn carry_out<E: Env, T>(
        &self,
        quorum: &mut Quorum<E>,
        decide: impl FnOnce(&mut Proposal<'_>) -> T,
    ) -> Result<T, QuorumError> {
        let mut random = E::random;
        let mut proposal = Proposal::new(quorum.image(), &self.config.settings, &mut random);
        let reply = decide(&mut proposal);
        let records = proposal.into_records();
        if !records.is_empty() {
            quorum.commit(records).await?;
            for stage in [Stage::Prepare, Stage::Publish] {
                self.tell_shards::<E>(quorum.image(), stage).await;
            }
        }
        Ok(reply)
    }

    async fn tell_shards<E: Env>(&self, image: &Arc<Image>, stage: Stage) {
        let (done, all_done) = flume::bounded(0);
        for mailbox in &self.mailboxes {
            // Only a shard that is gone fails to take it, and then the node is stopping anyway.
            let _ = E::across_shards(mailbox.send_async(Update {
                image: image.clone(),
                stage,
                done: done.clone(),
            }))
            .await;
        }
        drop(done);
        let _ = E::across_shards(all_done.recv_async()).await;
    }
}
