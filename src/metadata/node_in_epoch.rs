//! Names a node in one of its runs, so that what it said before a restart can be told apart.

use super::Image;
use crate::protocol::ids::NodeId;
use crate::protocol::wire::structs;

structs! {
    #[derive(Copy, Eq)]
    NodeInEpoch { id: NodeId, epoch: u64 }
}

impl NodeInEpoch {
    /// A node that has restarted since it was seen may no longer have what it had.
    pub fn is_live(self, image: &Image) -> bool {
        image.nodes.get(&self.id).is_some_and(|node| node.epoch == self.epoch && !node.is_fenced)
    }
}
