//! `raudal cluster recover`: makes a stopped node a cluster of its own, when too many voters are lost for good.

mod logs;
mod plan;

use std::error::Error;
use std::fs;
use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use serde::Serialize;

use self::plan::{Finding, ReplicaState};
use super::parse_node;
use crate::broker::node::recover_data_dirs;
use crate::cli::CommandResult;
use crate::cli::stdout::{Stdout, print};
use crate::cli::text::{write_json, write_line, write_table};
use crate::config::{Address, Fsync, LogDirConfig, NodeConfig, is_tiered};
use crate::metadata::Image;
use crate::metadata::raft::Survivor;
use crate::protocol::ids::NodeId;
use crate::runtime::io_mode;
use crate::runtime::linux::Linux;
use crate::storage::bucket::MARKER_DIR;
use crate::storage::dirs::{self, DataDirs};
use crate::util::words::count_with_plural;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct RecoverArgs {
    /// The data directory of the stopped node. Repeat it for each that the node has
    #[arg(
        long,
        value_name = "DIR",
        env = "RAUDAL_DATA_DIR",
        default_value = "./raudal-data"
    )]
    data_dir: Vec<PathBuf>,
    /// That node's id
    #[arg(long, value_name = "N", env = "RAUDAL_NODE_ID", default_value = "1", value_parser = parse_node)]
    node_id: NodeId,
    /// Say what may be missing, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// The command's report. Its fields are the JSON output.
#[derive(Serialize)]
struct Report {
    node: u16,
    /// The controller epoch, or Raft term, of the node's last metadata entry. Of two surviving nodes, the one with
    /// the higher epoch has the newer metadata.
    metadata_epoch: u64,
    /// The index of that entry, which decides between equal epochs. By itself it could mislead, because a replaced
    /// controller's log may end in many entries that were never committed.
    metadata_entry: u64,
    /// The id of the new cluster, or `None` in a dry run.
    cluster_id: Option<String>,
    /// The object that marks the old cluster's prefix in the object store, if it has tiered topics.
    old_marker: Option<String>,
    partitions: Vec<Finding>,
}

pub fn run(
    RecoverArgs {
        data_dir,
        node_id,
        dry_run,
    }: RecoverArgs,
    json: bool,
) -> CommandResult {
    let mut config = NodeConfig {
        node_id,
        data_dir: data_dir[0].clone(),
        log_dirs: data_dir.iter().map(LogDirConfig::new).collect(),
        open_files_per_shard: logs::OPEN_FILES * data_dir.len(),
        fsync: Fsync::Interval,
        ..Default::default()
    };
    dirs::survey(&mut config)?;
    check_owner(&config.data_dir)?;
    let locks = dirs::lock_for_tool(&config)?;
    let report = io_mode::run_tool(async move || recover(&config, &locks, dry_run).await)??;
    print(|out| {
        Ok(if json {
            write_json(&report, out)
        } else {
            write_text(&report, out)
        }?)
    })
}

/// Turns the node into a cluster of its own, or in a dry run only reports what would be missing. `locks` are the open
/// lock files of its data directories.
async fn recover(config: &NodeConfig, locks: &[fs::File], dry_run: bool) -> Result<Report, Box<dyn Error>> {
    let node_id = config.node_id;
    let dirs = DataDirs::new(config);
    let mut survivor = Survivor::<Linux>::read(&config.data_dir, node_id).await?;
    if survivor.is_alone {
        return Err(
            format!("node {node_id} is a cluster of its own already; start it without --peers").into(),
        );
    }
    let before = survivor.image.clone();
    let mut report = Report {
        node: node_id.0,
        metadata_epoch: survivor.entry_term,
        metadata_entry: survivor.index,
        cluster_id: None,
        old_marker: (before.topics.values().any(|topic| is_tiered(&topic.overrides)))
            .then(|| format!("{MARKER_DIR}/{}", before.cluster_id)),
        partitions: Vec::new(),
    };
    if dry_run {
        report.partitions = plan::findings(&before, node_id, &dirs);
        return Ok(report);
    }
    check_others_stopped(&before, node_id)?;
    let after = plan::standalone_image(&before, node_id)?;
    report.cluster_id = Some(survivor.leave_cluster().await?.to_string());
    // Replay before looking at the partitions. A power cut may have taken a new partition's directory, while
    // the journal still holds all of its records.
    let shard_count = before
        .nodes
        .get(&node_id)
        .map_or(1, |node| node.shards.len() as u16);
    let inventory = recover_data_dirs::<Linux>(config, &dirs, &before, &before, shard_count).await?;
    report.partitions = plan::findings(&before, node_id, &dirs);
    logs::prepare(config, &dirs, &after, inventory, &mut report.partitions).await?;
    // Closing an empty log syncs nothing, so sync each whole file system before the new metadata refers to it.
    for lock in locks {
        rustix::fs::syncfs(lock).map_err(|error| format!("cannot sync a data directory: {error}"))?;
    }
    survivor.found_cluster(after).await?;
    Ok(report)
}

/// Fails unless the current user owns the data directory's `meta.properties`. If root ran the command, for example, the
/// new files would belong to root, and the node could not use them.
fn check_owner(data_dir: &Path) -> Result<(), String> {
    let dir = data_dir.display();
    let identity = fs::metadata(data_dir.join("meta.properties")).map_err(|error| {
        format!("cannot read meta.properties in {dir}: {error}; pass the node's --data-dir")
    })?;
    match identity.uid() {
        owner if owner == rustix::process::geteuid().as_raw() => Ok(()),
        owner => Err(format!(
            "the files in {dir} belong to the user with id {owner}; run this as that user"
        )),
    }
}

/// Fails if any other node accepts connections. Nodes that are still running may have a quorum, and two
/// clusters would then take writes for the same topics.
fn check_others_stopped(image: &Image, survivor: NodeId) -> Result<(), String> {
    for node in image.nodes.values().filter(|node| node.id != survivor) {
        if let Some(address) = node
            .cluster_address
            .as_ref()
            .filter(|address| accepts_connections(address))
        {
            return Err(format!(
                "node {} still answers at {address}; if most voters have their data, start them and the cluster heals by itself, and otherwise stop every node first",
                node.id
            ));
        }
    }
    Ok(())
}

fn accepts_connections(Address { host, port }: &Address) -> bool {
    let mut resolved = (host.as_str(), *port).to_socket_addrs().into_iter().flatten();
    resolved.any(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).is_ok())
}

fn write_text(report: &Report, out: &mut Stdout) -> io::Result<()> {
    let Report {
        node,
        metadata_epoch,
        metadata_entry,
        cluster_id,
        old_marker,
        partitions,
    } = report;
    let incomplete: Vec<_> = partitions
        .iter()
        .filter(|finding| finding.copy != ReplicaState::InSync)
        .collect();
    if !incomplete.is_empty() {
        let rows = incomplete.iter().map(|finding| {
            [
                format!("{}-{}", finding.topic, finding.partition),
                describe_loss(finding),
            ]
        });
        write_table(["PARTITION", "MISSING"], rows, out)?;
        write_line("", out)?;
    }
    let in_sync = partitions.len() - incomplete.len();
    let all = count_with_plural(partitions.len() as u64, "partition", "partitions");
    write_line(
        format!(
            "At epoch {metadata_epoch} and entry {metadata_entry} of the metadata, node {node} had {in_sync} of {all} in sync."
        ),
        out,
    )?;
    write_line(
        "If the other nodes went on without it, what they took since is missing too: records, committed offsets, and changes to topics, users and ACLs.",
        out,
    )?;
    let Some(id) = cluster_id else {
        return write_line("Nothing was changed.", out);
    };
    write_line(
        format!(
            "Node {node} is now the only node of the cluster {id}. Start it without --peers, or with peers whose data directories are empty."
        ),
        out,
    )?;
    old_marker.iter().try_for_each(|old| {
        write_line(
            format!(
                "Before that, rename {old} in the object store to {MARKER_DIR}/{id}, or nothing is uploaded."
            ),
            out,
        )
    })
}

/// Returns the text of a partition's MISSING column.
fn describe_loss(finding: &Finding) -> String {
    match (&finding.damage, finding.copy, finding.lost_offsets) {
        (Some(damage), ..) => format!("it stays offline, since {damage}"),
        (_, ReplicaState::Missing, _) => "every record, since this node had no copy".to_owned(),
        (.., Some([first, last])) => format!("offsets {first} to {last}, and any after them"),
        _ => "perhaps its last records, since this node was out of sync".to_owned(),
    }
}
