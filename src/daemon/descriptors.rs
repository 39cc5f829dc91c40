//! Divides the process's open-file limit between connections and log files.

use rustix::process::Resource;

use crate::config::NodeConfig;
use crate::runtime::host_error::{HostError, failed_to};
use crate::runtime::limits::{DescriptorsNeeded, RAISE_NOFILE, descriptors_needed, raise_soft_limit};

/// Raises the open-file limit as far as allowed, and divides it between connections and each shard's files so that
/// neither can starve the other. Connections get two fifths, unless the operator has set a `max.connections` that fits.
pub fn share_descriptors(config: &mut NodeConfig, shards: usize) -> Result<(), HostError> {
    const MAX_CONNECTIONS: &str = "max.connections";
    let limit = raise_soft_limit(Resource::Nofile).min(i32::MAX as u64);
    let needed = |connections| descriptors_needed(shards, config.peers.len(), connections);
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
