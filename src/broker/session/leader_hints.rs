//! Tells a client that has asked the wrong broker how to reach a partition's leader (KIP-951).

use super::client_session::ClientSession;
use crate::broker::state::Shard;
use crate::protocol::wire::{CurrentLeader, Endpoint};
use crate::runtime::env::Env;

/// Adds the address that `leader` has on the client's listener to the `endpoints` of a Produce or Fetch response. Does
/// nothing if there is no leader to name, or if the list already has it.
pub fn add_leader_endpoint<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    leader: &CurrentLeader,
    endpoints: &mut Vec<Endpoint>,
) {
    let leader_id = leader.leader_id;
    if leader_id.0 >= 0 && endpoints.iter().all(|endpoint| endpoint.node_id != leader_id) {
        endpoints.extend(
            shard
                .metadata
                .published_image()
                .endpoint(leader_id, client.listener(shard)),
        );
    }
}
