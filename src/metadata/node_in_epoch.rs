//! A node's id together with its node epoch. The epoch changes at each start, so a message from before a restart can be
//! recognised.

use super::Image;
use crate::protocol::ids::{NodeEpoch, NodeId};
use crate::protocol::wire::structs;

structs! {
    #[derive(Copy, Eq)]
    NodeInEpoch { id: NodeId, epoch: NodeEpoch }
}

impl NodeInEpoch {
    /// Returns whether the node is unfenced and still in this epoch. A node that has restarted since may have lost the
    /// unsynced tail of its logs.
    pub fn is_live(self, image: &Image) -> bool {
        image
            .nodes
            .get(&self.id)
            .is_some_and(|node| node.epoch == self.epoch && !node.is_fenced)
    }
}

impl Image {
    /// Returns a registered node with its current epoch.
    pub fn node_in_epoch(&self, id: NodeId) -> Option<NodeInEpoch> {
        let epoch = self.nodes.get(&id)?.epoch;
        Some(NodeInEpoch { id, epoch })
    }
}
