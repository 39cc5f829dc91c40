//! Repairs a follower's damaged batches with its leader's copy of them.
//!
//! The follower stays in the ISR meanwhile, and the rest of its log is left as it is. So replicas that are damaged in
//! different places can all be repaired, each from whichever replica leads.

use super::messages::{RepairRequest, RepairResponse};
use crate::broker::replicas::{Replica, ReplicaManager};
use crate::protocol::ids::NodeId;
use crate::runtime::env::Env;
use crate::storage::log::Log;

/// The most repairs that a follower requests in one frame, and that a leader answers.
pub const MAX_REPAIRS_PER_FRAME: usize = 16;
/// The most bytes in one repair response, unless its first batch is larger.
const MAX_REPAIR_BYTES: usize = 1 << 20;

/// Returns the request for the first damaged range of a follower's log, if there is one.
pub fn next_repair_request<E: Env>(replica: &Replica<E>, log: &Log<E>) -> Option<RepairRequest> {
    let from = log.first_damage()?.from.offset;
    Some(RepairRequest {
        key: replica.key,
        leader_epoch: replica.state().leader_epoch,
        from,
    })
}

/// Reads the batches that `follower` requests. Returns `None` if this shard does not lead the partition for that
/// follower in the requested epoch, or cannot read them.
pub async fn read_repair<E: Env>(
    replicas: &ReplicaManager<E>,
    follower: NodeId,
    request: RepairRequest,
) -> Option<RepairResponse> {
    let replica = replicas.topics().replica(request.key)?;
    let leads_for_follower = || replica.leads_for(follower, request.leader_epoch);
    let log = replica.log().filter(|_| leads_for_follower())?;
    let mut records = Vec::new();
    if request.from >= log.first_stored_offset() {
        let slice = log
            .read_for_follower(request.from, MAX_REPAIR_BYTES)
            .await
            .ok()??;
        slice.copy_to(&mut records).await.ok()?;
    }
    leads_for_follower().then_some(RepairResponse {
        request,
        records: records.into(),
    })
}

/// Writes the leader's batches over the damaged ones. Returns whether any were written, in which case the follower
/// should request more at once. If the log cannot be repaired in place and the leader is not listed as damaged, the log
/// is closed so that all of it is copied again.
pub async fn apply_repair<E: Env>(replica: &Replica<E>, log: &Log<E>, repair: &RepairResponse) -> bool {
    if replica.state().leader_epoch != repair.request.leader_epoch {
        return false;
    }
    let outcome = log.repair(repair.request.from, &repair.records).await;
    // The log is given up only if the leader is intact. Copying from a damaged leader would stop halfway, and this log
    // may have the batches that the leader lacks.
    let is_leader_intact = !replica.state().damaged_replicas.contains(&replica.state().leader);
    match outcome {
        _ if replica.state().leader_epoch != repair.request.leader_epoch => {}
        Ok(has_written) => return has_written,
        Err(error) if is_leader_intact && log.is_online() => {
            replica
                .close_as_lost(&format!("it cannot be repaired in place: {error}"))
                .await;
        }
        Err(_) => {}
    }
    false
}
