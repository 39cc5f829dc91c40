//! Clients that each stay connected to one broker. They check that it never answers as a partition's leader or a
//! group's coordinator after another broker has taken over.

use std::cell::Cell;
use std::rc::Rc;

use super::client::{Connection, back_off, metadata_request};
use super::scenario::PLAIN;
use super::{Cluster, Partition, Sim, one_in, sleep_ms};
use crate::protocol::ids::{BrokerId, LeaderEpoch, NodeId, ShardId};
use crate::protocol::wire::*;
use crate::runtime::env::Runtime;

const WATCHED: Partition = Partition {
    topic: PLAIN,
    index: 0,
};

impl Cluster {
    /// Starts one watcher for each broker id that the cluster can have.
    pub(super) fn start_watchers(self: &Rc<Self>) {
        // This holds the highest leader epoch in which any broker has answered as the leader.
        let served = Rc::new(Cell::new(LeaderEpoch::NONE));
        for (node, shard) in self
            .nodes
            .iter()
            .flat_map(|node| [0, 1].map(|shard| (node.host.0, shard)))
        {
            let cluster = self.clone();
            let served = served.clone();
            Sim::spawn(async move {
                while !cluster.is_healed.get() {
                    cluster
                        .watch(BrokerId::of(NodeId(node), ShardId(shard)), &served)
                        .await;
                    back_off().await;
                }
            });
        }
    }

    /// Checks one broker repeatedly, until the connection fails, its leader epoch changes or the faults end.
    async fn watch(&self, broker: BrokerId, served: &Cell<LeaderEpoch>) -> Option<()> {
        let mut connection = Connection::open(broker).await?;
        let mut response = connection.call(&metadata_request(WATCHED.topic)).await?;
        let epoch = response.topics.pop()?.partitions.first()?.leader_epoch;
        while !self.is_healed.get() {
            self.check_end(&mut connection, epoch, served).await?;
            if one_in(3) {
                self.check_commit(&mut connection).await?;
            }
            sleep_ms(20..300).await;
        }
        Some(())
    }

    /// Asks the broker for the latest offset in leader epoch `epoch`. Panics if it answers as the leader after a later
    /// epoch was `served`, or with less than was already committed. Returns `None` if the epoch is fenced.
    async fn check_end(
        &self,
        connection: &mut Connection,
        epoch: LeaderEpoch,
        served: &Cell<LeaderEpoch>,
    ) -> Option<()> {
        let served_before = served.get();
        let end_before = self.history.borrow().committed_end(WATCHED);
        let ListedPartition {
            error_code, offset, ..
        } = connection
            .list_offset(WATCHED, special_timestamp::LATEST, epoch)
            .await?;
        let broker = connection.broker;
        if [ErrorCode::NONE, ErrorCode::OFFSET_NOT_AVAILABLE].contains(&error_code) {
            assert!(
                epoch >= served_before,
                "stale leader: {broker} serves epoch {epoch} after another has served {served_before}"
            );
            served.update(|latest| latest.max(epoch));
        }
        assert!(
            error_code.is_error() || offset >= end_before,
            "stale end: {broker} says {offset} after {end_before} was committed"
        );
        (error_code != ErrorCode::FENCED_LEADER_EPOCH).then_some(())
    }
}
