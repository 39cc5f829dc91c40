//! Decides how the controller changes the members of the metadata quorum.
//!
//! Every node follows the metadata log as a learner, and becomes a voter if the [`VoterPlan`] says so.

use super::liveness::Liveness;
use crate::metadata::controller::VoterPlan;
use crate::metadata::raft::{Membership, Quorum};
use crate::protocol::ids::RaftId;
use crate::runtime::env::Env;

/// Returns the next change of membership that is due. Admitting a new node comes first, and demoting a voter last.
pub fn next_membership_change<E: Env>(
    quorum: &Quorum<E>,
    liveness: &Liveness,
    plan: &VoterPlan<'_>,
) -> Option<Membership> {
    // The members stay as they are while any node's lease is revoked, until that node has been fenced or has returned.
    // Otherwise a majority of new voters could report the lease as expired while grants from the old voters still last.
    // A wiped node could also replace its former self while the former process still holds the lease.
    if quorum.image().nodes.values().any(|node| node.is_lease_revoked) {
        return None;
    }
    let for_newcomer = liveness
        .alive()
        .find_map(|raft_id| change_for_newcomer(raft_id, quorum, liveness));
    for_newcomer
        .or_else(|| removal_of_unregistered(quorum, liveness))
        .or_else(|| change_of_vote(quorum, plan))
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

/// Returns the removal of a member that is dead and unregistered, if there is one.
fn removal_of_unregistered<E: Env>(quorum: &Quorum<E>, liveness: &Liveness) -> Option<Membership> {
    let is_gone = |&member: &RaftId| {
        member != quorum.id()
            && !quorum.image().nodes.contains_key(&member.node())
            && liveness.is_dead(member)
    };
    quorum.members().find(is_gone).map(removal)
}

/// Returns a promotion or a demotion that `plan` asks for, of a member that has caught up.
fn change_of_vote<E: Env>(quorum: &Quorum<E>, plan: &VoterPlan<'_>) -> Option<Membership> {
    // The controller never demotes itself. It is a learner if Raft elected it before it applied the entry that demoted
    // it, and it may then have to promote itself.
    let promotions = plan.next_voters().into_iter().map(|raft_id| (raft_id, true));
    let demotions = plan.spare_voters().filter(|&raft_id| raft_id != quorum.id());
    let (raft_id, is_voter) = promotions
        .chain(demotions.map(|raft_id| (raft_id, false)))
        .find(|&(raft_id, _)| quorum.matched_index(raft_id) == quorum.applied_index())?;
    Some(Membership {
        raft_id,
        is_member: true,
        is_voter,
    })
}

fn removal(raft_id: RaftId) -> Membership {
    Membership {
        raft_id,
        is_member: false,
        is_voter: false,
    }
}
