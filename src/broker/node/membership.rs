//! Decides how the controller changes the members of the metadata quorum.
//!
//! Every node follows the metadata log as a learner, and becomes a voter if it lists itself in `--peers`.

use super::liveness::Liveness;
use crate::metadata::raft::{Membership, Quorum};
use crate::protocol::ids::RaftId;
use crate::runtime::env::Env;

/// Returns the next change of membership that is due. Admitting a new node comes first.
pub fn next_membership_change<E: Env>(quorum: &Quorum<E>, liveness: &Liveness) -> Option<Membership> {
    // The members stay as they are while any node's lease is revoked, until that node has been fenced or has returned.
    // Otherwise a majority of new voters could report the lease as expired while grants from the old voters still last.
    // A wiped node could also replace its former self while the former process still holds the lease.
    if quorum.image().nodes.values().any(|node| node.is_lease_revoked) {
        return None;
    }
    let for_newcomer = liveness
        .alive()
        .find_map(|raft_id| change_for_newcomer(raft_id, quorum, liveness));
    for_newcomer.or_else(|| {
        quorum
            .members()
            .find_map(|member| change_for_member(member, quorum, liveness))
    })
}

/// Returns the next step towards making a live node a learner, unless it is a member already.
fn change_for_newcomer<E: Env>(
    raft_id: RaftId,
    quorum: &Quorum<E>,
    liveness: &Liveness,
) -> Option<Membership> {
    let is_member = quorum.members().any(|member| member == raft_id);
    // The heartbeat of a node with an older release may have arrived just before the cluster's version rose.
    let speaks_cluster_version = liveness
        .last_heartbeat(raft_id)
        .is_some_and(|heartbeat| heartbeat.highest_version >= quorum.image().protocol_version);
    if is_member || !speaks_cluster_version {
        return None;
    }
    let node_id = raft_id.node();
    match quorum.members().find(|&member| member.node() == node_id) {
        None => Some(Membership {
            raft_id,
            is_member: true,
            is_voter: false,
        }),
        // A wiped node has a new Raft id. It replaces the member with its node id, unless that member is still running.
        Some(former) if liveness.is_dead(former) => Some(removal(former)),
        Some(_) => None,
    }
}

/// Returns the change that is due for a member. A member that is dead and unregistered is removed. One that is
/// registered and has caught up becomes a voter or a learner, whichever its heartbeats ask for.
fn change_for_member<E: Env>(raft_id: RaftId, quorum: &Quorum<E>, liveness: &Liveness) -> Option<Membership> {
    let is_voter = quorum.voters().contains(&raft_id);
    // The controller never removes or demotes itself, so no change is due while it is a voter. It is a learner if Raft
    // elected it before it applied the entry that demoted it, and it may then have to promote itself.
    if raft_id == quorum.id() && is_voter {
        return None;
    }
    let registration = quorum.image().nodes.get(&raft_id.node());
    let is_registered = registration.is_some_and(|node| node.raft_id() == raft_id);
    let is_caught_up = quorum.matched_index(raft_id) == quorum.applied_index();
    match liveness.last_heartbeat(raft_id) {
        None if registration.is_none() && liveness.is_dead(raft_id) => Some(removal(raft_id)),
        Some(heartbeat) if heartbeat.wants_vote != is_voter && is_registered && is_caught_up => {
            Some(Membership {
                raft_id,
                is_member: true,
                is_voter: heartbeat.wants_vote,
            })
        }
        _ => None,
    }
}

fn removal(raft_id: RaftId) -> Membership {
    Membership {
        raft_id,
        is_member: false,
        is_voter: false,
    }
}
