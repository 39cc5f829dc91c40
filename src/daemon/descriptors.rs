//! Divides the process's open-file limit between connections and log files.

use rustix::process::Resource;

use crate::config::NodeConfig;
use crate::runtime::host_error::{HostError, failed_to};
use crate::runtime::limits::{DescriptorsNeeded, RAISE_NOFILE, descriptors_needed, raise_soft_limit};
use crate::runtime::object_store;

/// Raises the open-file limit as far as allowed, and divides it between connections and each shard's files so that
/// neither can starve the other. Connections get two fifths, unless the operator has set a `max.connections` that fits.
pub fn share_descriptors(config: &mut NodeConfig, shards: usize) -> Result<(), HostError> {
    const MAX_CONNECTIONS: &str = "max.connections";
    let limit = raise_soft_limit(Resource::Nofile).min(i32::MAX as u64);
    let for_store = config
        .object_store
        .as_ref()
        .map_or(0, |_| object_store::MAX_DESCRIPTORS);
    let needed = |connections| {
        let others = descriptors_needed(
            shards,
            config.replica_dirs().len(),
            config.peers.len(),
            connections,
        );
        DescriptorsNeeded {
            fixed: others.fixed + for_store,
            // Connections may get two fifths of any rise in the limit.
            lowest_limit: others.lowest_limit + 2 * for_store,
        }
    };
    // The default, which a file may spell out, means that the operator sets no limit.
    let asked = Some(config.settings.max_connections as u64).filter(|asked| *asked < i32::MAX as u64);
    let given = asked.filter(|_| needed(asked).lowest_limit <= limit);
    let DescriptorsNeeded { fixed, lowest_limit } = needed(given);
    if limit < lowest_limit {
        return Err(HostError(format!(
            "the open file limit is {limit}, and {shards} shard(s) need at least {lowest_limit}; {RAISE_NOFILE}"
        )));
    }
    let connections = given.unwrap_or(limit * 2 / 5);
    if asked != given {
        tracing::warn!(
            "using {MAX_CONNECTIONS}={connections}, since the open file limit of {limit} is too low for more; {RAISE_NOFILE}"
        );
    }
    config
        .settings
        .set(MAX_CONNECTIONS, &connections.to_string())
        .map_err(failed_to("limit connections"))?;
    config.open_files_per_shard = ((limit - fixed - connections) / shards as u64) as usize;
    Ok(())
}
