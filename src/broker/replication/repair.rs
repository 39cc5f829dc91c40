//! Repairs a follower's damaged batches with its leader's copy of them.
//!
//! The follower stays in sync meanwhile, and the rest of its log stays as it is. So replicas that are damaged in
//! different places can all be made whole, each from whichever leads.

use super::messages::{Repair, RepairAsk};
use crate::broker::replicas::{Replica, ReplicaManager};
use crate::protocol::ids::NodeId;
use crate::protocol::wire::Bytes;
use crate::runtime::env::Env;
use crate::storage::log::Log;

/// The most that a follower asks for at once, and that a leader answers.
pub const MAX_REPAIRS_PER_FRAME: usize = 16;
const REPAIR_BYTES: usize = 1 << 20;

pub fn repair_ask<E: Env>(replica: &Replica<E>, log: &Log<E>) -> Option<RepairAsk> {
    let from = log.first_damage()?.from.offset;
    Some(RepairAsk { key: replica.key.into(), leader_epoch: replica.state().leader_epoch, from })
}

/// The leader's answer to `follower`, if it has one.
pub async fn supply_repair<E: Env>(
    replicas: &ReplicaManager<E>,
    follower: NodeId,
    ask: RepairAsk,
) -> Option<Repair> {
    let replica = replicas.topics().replica(ask.key.into())?;
    let is_led_for_it = || replica.leads_for(follower, ask.leader_epoch);
    let log = replica.log().filter(|_| is_led_for_it())?;
    let mut records = Bytes::default();
    if ask.from >= log.first_stored_offset() {
        log.read_for_follower(ask.from, REPAIR_BYTES).await.ok()??.copy_to(&mut records.0).await.ok()?;
    }
    is_led_for_it().then_some(Repair { ask, records })
}

/// Says whether the log has got any better, so that the follower should ask for more at once.
pub async fn take_repair<E: Env>(replica: &Replica<E>, log: &Log<E>, repair: &Repair) -> bool {
    if replica.state().leader_epoch != repair.ask.leader_epoch {
        return false;
    }
    let outcome = log.repair(repair.ask.from, &repair.records.0).await;
    // A copy from a damaged leader would stop halfway, and this log may hold what that one lacks.
    let is_leader_sound = !replica.state().damaged_replicas.contains(&replica.state().leader);
    match outcome {
        _ if replica.state().leader_epoch != repair.ask.leader_epoch => {}
        Ok(has_written) => return has_written,
        Err(error) if is_leader_sound && log.is_online() => {
            replica.give_up_log(&format!("it cannot be repaired in place: {error}")).await;
        }
        Err(_) => {}
    }
    false
}
