//! Cordons and uncordons nodes. A cordoned node keeps the replicas that it has, and gets no new ones.

use super::{Proposal, internal_topics};
use crate::metadata::{Image, Node, ProtocolVersion, Replica};
use crate::protocol::ids::NodeId;
use crate::protocol::wire::{ApiError, Cordon, ErrorCode};
use crate::util::words::list_briefly;

/// Cordons or uncordons the whole node of which the given broker is a shard.
pub(super) fn apply(cordon: &Cordon, proposal: &mut Proposal<'_>) -> Result<(), ApiError> {
    let Cordon {
        broker_id,
        is_cordoned,
    } = *cordon;
    let image = &proposal.draft;
    // A controller of an older release would drop the mark when it next changed the node's registration.
    if image.protocol_version < ProtocolVersion::CORDONS {
        let reason = "that needs every node to be up and to run this release";
        return Err(ErrorCode::UNSUPPORTED_VERSION.because(reason));
    }
    let Some((id, _)) = broker_id.split().filter(|_| image.has_broker(broker_id)) else {
        return Err(ErrorCode::BROKER_ID_NOT_REGISTERED.because(format!("there is no broker {broker_id}")));
    };
    let node = &image.nodes[&id];
    if node.is_cordoned == is_cordoned {
        return Ok(());
    }
    if is_cordoned && !(image.nodes.values()).any(|other| other.id != id && other.takes_replicas()) {
        return Err(ErrorCode::INVALID_REQUEST.because("no other node could take new replicas"));
    }
    proposal.add(Node {
        is_cordoned,
        ..node.clone()
    });
    internal_topics::add_missing_replicas(proposal);
    Ok(())
}

/// Fails if one of the `new` replicas, which a client has chosen, is on a cordoned node.
pub(super) fn check_not_cordoned<'a>(
    image: &Image,
    mut new: impl Iterator<Item = &'a Replica>,
) -> Result<(), ApiError> {
    let is_cordoned = |id: NodeId| image.nodes.get(&id).is_some_and(|node| node.is_cordoned);
    match new.find(|replica| is_cordoned(replica.node)) {
        Some(Replica { node, .. }) => Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(format!(
            "node {node} is cordoned; `raudal cluster uncordon {node}` lets it take replicas again"
        ))),
        None => Ok(()),
    }
}

/// Returns the end of a message about too few nodes, which names the cordoned ones. It is empty if there are none.
pub(super) fn mention_cordoned(image: &Image) -> String {
    let cordoned: Vec<_> = image.nodes.values().filter(|node| node.is_cordoned).collect();
    if cordoned.is_empty() {
        return String::new();
    }
    let ids = list_briefly(cordoned.iter().map(|node| node.id));
    format!("; cordoned nodes ({ids}) do not count until `raudal cluster uncordon`")
}
