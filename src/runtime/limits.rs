//! Checks the host's limits on CPUs and open files.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::host_error::HostError;

/// The file descriptors set aside for a shard's rings, event descriptors and listener, and for the files that its
/// helper threads have open.
const DESCRIPTORS_PER_SHARD: u64 = 32;
/// How many connections the HTTP port serves at once. A further connection replaces the oldest one that is not waiting
/// for a response, or is closed if all are waiting.
pub const MAX_HTTP_CONNECTIONS: usize = 32;
/// The file descriptors set aside once for the whole process, including the HTTP connections.
const DESCRIPTORS_PER_NODE: u64 = 32 + MAX_HTTP_CONNECTIONS as u64;
/// The file descriptors set aside for a shard's journal and helper threads in each data directory after the first.
const DESCRIPTORS_PER_FURTHER_DIR: u64 = 12;
/// The fewest log files that each shard must be able to keep open in each data directory.
const MIN_FILES_PER_SHARD: u64 = 32;

/// Returns the CPUs in the process's affinity mask.
pub fn allowed_cpus() -> Vec<usize> {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    cores.iter().map(|core| core.id).collect()
}

/// Returns the CPU to pin each shard to, or `None` for a shard that the kernel should place. `chosen` and `shards`
/// are the values of `--cpus` and `--shards`.
pub fn shard_cpus(
    chosen: Option<Vec<usize>>,
    shards: Option<u16>,
    is_in_container: bool,
) -> Result<Vec<Option<usize>>, HostError> {
    let allowed = allowed_cpus();
    if let Some(cpu) = chosen.iter().flatten().find(|cpu| !allowed.contains(cpu)) {
        return Err(HostError(format!(
            "--cpus names CPU {cpu}, but this process may use only {allowed:?}"
        )));
    }
    // The standard library's count respects the CPU quota of a cgroup of either version.
    let quota = std::thread::available_parallelism().map_or(1, usize::from);
    place_shards(allowed, quota, chosen, shards, is_in_container)
}

/// Places one shard on each usable CPU, unless `shards` gives their number. With more shards, the CPUs repeat.
///
/// Other containers may be using the `allowed` CPUs too if the `quota` is below their number, or if this container's
/// shards take at most half of them. Pinned shards would then crowd onto the same first CPUs in every container, and only
/// the kernel knows which CPUs are free.
fn place_shards(
    allowed: Vec<usize>,
    quota: usize,
    chosen: Option<Vec<usize>>,
    shards: Option<u16>,
    is_in_container: bool,
) -> Result<Vec<Option<usize>>, HostError> {
    let takes_few = shards.is_some_and(|shards| usize::from(shards) <= allowed.len() / 2);
    let shares_cpus = quota < allowed.len() || (is_in_container && takes_few);
    let pins = chosen.is_some() || !shares_cpus;
    let cpus = chosen.unwrap_or(allowed);
    if cpus.is_empty() {
        return Err(HostError(
            "cannot find out which CPUs this process may use".to_owned(),
        ));
    }
    let usable = cpus.len().min(quota);
    let shards = shards.map_or(usable, usize::from);
    if shards > usable {
        tracing::warn!("{shards} shards will share {usable} CPU(s), which is slower than one shard for each");
    }
    Ok(cpus
        .into_iter()
        .cycle()
        .take(shards)
        .map(|cpu| pins.then_some(cpu))
        .collect())
}

/// Raises a resource's soft limit to its hard limit, and returns the limit that is then in force.
pub fn raise_soft_limit(resource: Resource) -> u64 {
    let Rlimit { maximum, .. } = getrlimit(resource);
    // If the kernel refuses, the caller checks the unchanged limit and reports it if it is too low.
    let _ = setrlimit(
        resource,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

pub const RAISE_NOFILE: &str =
    "raise it with `ulimit -n`, LimitNOFILE= in a systemd unit, or `docker run --ulimit nofile=`";

/// The file descriptors that a node needs.
pub struct DescriptorsNeeded {
    /// The number that it uses apart from client connections and logs.
    pub fixed: u64,
    /// The lowest open-file limit that it can start with.
    pub lowest_limit: u64,
}

/// Counts the file descriptors that a node needs. `connections` is `max.connections`, if the operator set it.
pub fn descriptors_needed(
    shards: usize,
    dirs: usize,
    peers: usize,
    connections: Option<u64>,
) -> DescriptorsNeeded {
    let shards = shards as u64;
    let dirs = dirs as u64;
    // Each pair of a local and a remote shard has 4 connections: each side opens one for replica fetches and one for
    // shard requests. With as many shards on the other nodes as on this one, there are `shards * shards` such pairs for
    // each peer. The `+ 1` adds 4 more connections for each peer, for the metadata quorum and for queries of consumer
    // lag.
    let cluster = 4 * peers as u64 * (shards * shards + 1);
    let fixed = DESCRIPTORS_PER_NODE + DESCRIPTORS_PER_SHARD * shards + cluster;
    let fixed = fixed + DESCRIPTORS_PER_FURTHER_DIR * (dirs - 1) * shards;
    let least = fixed + MIN_FILES_PER_SHARD * dirs * shards;
    // Unless `max.connections` is set, client connections get two fifths of the limit, so `least` must fit in the other
    // three fifths.
    let lowest_limit = connections.map_or((least * 5).div_ceil(3), |connections| least + connections);
    DescriptorsNeeded { fixed, lowest_limit }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_shards_are_pinned_if_they_have_most_of_the_allowed_cpus_or_cpus_were_chosen() {
        let place = |quota, chosen, shards| place_shards(vec![2, 4, 6], quota, chosen, shards, true).unwrap();
        assert_eq!(place(3, None, None), [Some(2), Some(4), Some(6)]);
        assert_eq!(place(3, None, Some(2)), [Some(2), Some(4)]);
        assert_eq!(place(3, None, Some(1)), [None]);
        assert_eq!(place(3, Some(vec![4]), Some(1)), [Some(4)]);
        assert_eq!(place(2, None, None), [None, None]);
        assert_eq!(place(2, None, Some(1)), [None]);
        assert_eq!(place(2, Some(vec![6, 4, 2]), None), [Some(6), Some(4)]);
    }
}
