//! `raudal cluster status`: shows the quorum, the nodes and their shards, and the addresses and partitions that need
//! attention.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::addresses::{UnreachableBroker, find_unreachable};
use super::shards::{ShardStatus, count_replicas, write_shards};
use crate::cli::CommandResult;
use crate::cli::retry::is_retriable;
use crate::cli::stdout::{Stdout, print};
use crate::cli::text::{cell, joined, write_line, write_table};
use crate::client::{self, Cluster, PartitionName, QuorumDescription};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::QuorumReplica;
use crate::tools::rebalance::layout::{Layout, Partition, broker_numbers, node_of};
use crate::util::words::{count_with_plural, list_briefly};

/// The pause between two checks under `--wait`.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The most rows that a table shows. One node that is down can leave thousands under-replicated. The
/// JSON output lists them all.
const MAX_ROWS: usize = 20;
/// The smallest quorum that survives the loss of one voter.
const FAULT_TOLERANT_VOTERS: usize = 3;

/// The command's report. Its fields are the JSON output.
#[derive(Serialize)]
struct Status {
    cluster_id: String,
    healthy: bool,
    problems: Vec<String>,
    controller: Option<i32>,
    voters: Vec<i32>,
    non_voters: Vec<i32>,
    nodes: Vec<NodeStatus>,
    shards: Vec<ShardStatus>,
    unreachable: Vec<UnreachableBroker>,
    partitions: usize,
    offline: Vec<PartitionStatus>,
    under_replicated: Vec<PartitionStatus>,
    damaged: Vec<PartitionStatus>,
    reassignments: Vec<PartitionStatus>,
    /// The number of partitions whose leadership the controller has yet to return to their preferred replica.
    awaiting_preferred_leader: usize,
}

#[derive(Serialize)]
struct NodeStatus {
    node: i32,
    address: String,
    rack: String,
    shards: usize,
    live: bool,
    cordoned: bool,
    leaders: usize,
    replicas: usize,
}

#[derive(Serialize)]
struct PartitionStatus {
    #[serde(flatten)]
    name: PartitionName,
    leader: Option<i32>,
    replicas: Vec<i32>,
    isr: Vec<i32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    damaged: Vec<i32>,
    adding: Vec<i32>,
    removing: Vec<i32>,
}

/// Prints the status. With `wait`, it first polls until the cluster is healthy, and fails if that takes too
/// long. Each poll connects again, because the bootstrap broker itself may be restarting.
pub fn run(
    connect: impl Fn() -> client::Result<Cluster>,
    wait: Option<Duration>,
    json: bool,
) -> CommandResult {
    let deadline = Instant::now() + wait.unwrap_or_default();
    let (mut status, mut cluster) = loop {
        let found = connect().and_then(|mut cluster| Ok((read(&mut cluster)?, cluster)));
        let may_improve = match &found {
            Ok((status, _)) => !status.healthy,
            Err(error) => is_retriable(error),
        };
        if !may_improve || Instant::now() >= deadline {
            break found?;
        }
        std::thread::sleep(POLL_INTERVAL);
    };
    for shard in &mut status.shards {
        if status
            .unreachable
            .iter()
            .all(|other| other.broker != shard.broker)
        {
            shard.read_usage(&mut cluster);
        }
    }
    print(|out| match json {
        true => Ok(write_line(serde_json::to_string(&status)?, out)?),
        false => Ok(write_status(&status, out)?),
    })?;
    match wait.filter(|_| !status.healthy) {
        Some(wait) => Err(format!(
            "not healthy after {} s: {}",
            wait.as_secs(),
            status.problems.join("; ")
        ))?,
        None => Ok(()),
    }
}

/// Reads the status once. A cluster without a controller still has a status, from the broker's own metadata.
fn read(cluster: &mut Cluster) -> client::Result<Status> {
    let (layout, quorum) = match cluster.describe_quorum() {
        Ok(described) if described.quorum.leader_id.0 >= 0 => (Layout::read(cluster)?, Some(described)),
        Err(error) if error.code().is_none() || !is_retriable(&error) => return Err(error),
        // No controller is known or answers. Only the controller can list the reassignments, so none are shown.
        _ => (Layout::read_with(cluster, BTreeMap::new())?, None),
    };
    Ok(summarise(&layout, quorum, find_unreachable(cluster)?))
}

fn summarise(
    layout: &Layout,
    described: Option<QuorumDescription>,
    unreachable: Vec<UnreachableBroker>,
) -> Status {
    let quorum = described.as_ref().map(|described| &described.quorum);
    // Nothing is awaited if `auto.leader.rebalance.enable` is off, since the leaders would never return by themselves.
    let rebalances_leaders = described
        .as_ref()
        .is_some_and(|described| described.rebalances_leaders);
    let awaiting = (layout.partitions.iter()).filter(|partition| {
        rebalances_leaders && !partition.is_moving() && partition.awaits_preferred_leader()
    });
    let ids = |replicas: &[QuorumReplica]| {
        Vec::from_iter(BTreeSet::from_iter(
            replicas.iter().map(|replica| replica.replica_id.0),
        ))
    };
    let partitions_where = |test: fn(&Partition) -> bool| {
        layout
            .partitions
            .iter()
            .filter(|partition| test(partition))
            .map(PartitionStatus::from)
            .collect()
    };
    let nodes = layout.nodes.iter().map(|node| NodeStatus {
        node: node.id.0.into(),
        address: node.address.clone(),
        rack: node.rack.clone(),
        shards: node.shards,
        live: node.is_live,
        cordoned: node.is_cordoned,
        leaders: layout
            .partitions
            .iter()
            .filter(|found| found.leader.map(node_of) == Some(node.id))
            .count(),
        replicas: layout
            .partitions
            .iter()
            .filter(|found| found.involves(node.id))
            .count(),
    });
    let mut status = Status {
        cluster_id: layout.cluster_id.clone(),
        healthy: false,
        problems: Vec::new(),
        controller: quorum.map(|quorum| quorum.leader_id.0),
        voters: quorum.map_or(Vec::new(), |quorum| ids(&quorum.current_voters)),
        non_voters: quorum.map_or(Vec::new(), |quorum| ids(&quorum.observers)),
        nodes: nodes.collect(),
        shards: count_replicas(layout),
        unreachable,
        partitions: layout.partitions.len(),
        offline: partitions_where(|partition| partition.leader.is_none()),
        under_replicated: partitions_where(|partition| {
            partition.leader.is_some() && partition.is_under_replicated()
        }),
        damaged: partitions_where(|partition| !partition.damaged.is_empty()),
        reassignments: partitions_where(Partition::is_moving),
        awaiting_preferred_leader: awaiting.count(),
    };
    status.problems = status.find_problems(described.as_ref());
    status.healthy = status.problems.is_empty();
    status
}

impl From<&Partition> for PartitionStatus {
    fn from(partition: &Partition) -> Self {
        Self {
            name: partition.name.clone(),
            leader: partition.leader.map(|leader| leader.0),
            replicas: broker_numbers(&partition.replicas),
            isr: broker_numbers(&partition.isr),
            damaged: broker_numbers(&partition.damaged),
            adding: broker_numbers(&partition.adding),
            removing: broker_numbers(&partition.removing),
        }
    }
}

impl Status {
    /// Returns each list of partitions that need attention, with the word for their state.
    fn partition_lists(&self) -> [(&str, &[PartitionStatus]); 4] {
        [
            ("offline", &self.offline),
            ("under-replicated", &self.under_replicated),
            ("damaged", &self.damaged),
            ("moving", &self.reassignments),
        ]
    }

    /// Returns a phrase for each reason that the cluster is not healthy.
    fn find_problems(&self, quorum: Option<&QuorumDescription>) -> Vec<String> {
        let (peers, live_controllers, next_voters): (&[_], &[_], &[_]) = match quorum {
            Some(quorum) => (&quorum.peers, &quorum.live_controllers, &quorum.next_voters),
            None => Default::default(),
        };
        let mut problems = Vec::new();
        if self.controller.is_none() {
            problems.push("there is no controller, so the rest may be out of date".to_owned());
        }
        let down = self.nodes.iter().filter(|node| !node.live).map(|node| node.node);
        let absent = self
            .voters
            .iter()
            .copied()
            .filter(|&id| !live_controllers.contains(&BrokerId(id)))
            .filter(|&id| self.nodes.iter().all(|node| node.node != id));
        problems.extend(down.chain(absent).map(|node| format!("node {node} is down")));
        problems.extend(
            next_voters
                .iter()
                .map(|node| format!("node {node} is about to become a voter")),
        );
        // A node that is in the controller's `--peers` and does not vote is a problem only while there are too few
        // voters. A node that was removed stays in `--peers` until a rolling restart takes it out. If it counted as a
        // problem, `--wait` would block every step of that restart.
        if self.voters.len() < FAULT_TOLERANT_VOTERS {
            let awaited = peers
                .iter()
                .filter(|peer| !self.voters.contains(&peer.0) && !next_voters.contains(peer));
            problems.extend(
                awaited.map(|node| format!("node {node} is in the controller's --peers and does not vote")),
            );
        }
        let unreachable = self.unreachable.iter().filter(|broker| !broker.local_only);
        let addresses: Vec<_> = unreachable.map(|broker| &broker.address).collect();
        if !addresses.is_empty() {
            let brokers = count_with_plural(addresses.len(), "broker is", "brokers are");
            problems.push(format!(
                "{brokers} unreachable from here, at {}",
                list_briefly(addresses)
            ));
        }
        for (state, list) in self
            .partition_lists()
            .into_iter()
            .filter(|(_, list)| !list.is_empty())
        {
            problems.push(format!(
                "{} {state}",
                count_with_plural(list.len() as u64, "partition is", "partitions are")
            ));
        }
        if self.awaiting_preferred_leader > 0 {
            let partitions =
                count_with_plural(self.awaiting_preferred_leader, "partition has", "partitions have");
            problems.push(format!("{partitions} yet to return to the preferred leader"));
        }
        problems
    }
}

fn write_status(status: &Status, out: &mut Stdout) -> io::Result<()> {
    let list = |ids: &[i32]| cell(Some(joined(ids, ",")));
    let Status {
        cluster_id, problems, ..
    } = status;
    let verdict = if status.healthy {
        "healthy".to_owned()
    } else {
        format!("not healthy: {}", problems.join("; "))
    };
    write_line(format!("Cluster {cluster_id} is {verdict}"), out)?;
    let controller = cell(status.controller);
    let voters = list(&status.voters);
    let others = list(&status.non_voters);
    writeln!(
        out,
        "Controller {controller}, voters {voters}, non-voters {others}\n"
    )?;
    let rows = status.nodes.iter().map(|node| {
        let [shards, leaders, replicas] = [node.shards, node.leaders, node.replicas].map(|n| n.to_string());
        let state =
            if node.live { "live" } else { "down" }.to_owned() + if node.cordoned { ",cordoned" } else { "" };
        [
            node.node.to_string(),
            cell(Some(&node.address)),
            cell(Some(&node.rack)),
            shards,
            state,
            leaders,
            replicas,
        ]
    });
    write_table(
        [
            "NODE", "ADDRESS", "RACK", "SHARDS", "STATE", "LEADERS", "REPLICAS",
        ],
        rows,
        out,
    )?;
    writeln!(out)?;
    write_shards(&status.shards, out)?;
    write_unreachable(&status.unreachable, out)?;
    for (state, partitions) in status
        .partition_lists()
        .into_iter()
        .filter(|(_, list)| !list.is_empty())
    {
        writeln!(out)?;
        let rows = partitions.iter().take(MAX_ROWS).map(|found| {
            let PartitionStatus {
                name,
                leader,
                replicas,
                isr,
                damaged,
                adding,
                removing,
            } = found;
            let name = if damaged.is_empty() {
                name.to_string()
            } else {
                format!("{name} on {}", list(damaged))
            };
            [
                name,
                cell(*leader),
                list(replicas),
                list(isr),
                list(adding),
                list(removing),
            ]
        });
        write_table(
            [
                &state.to_uppercase(),
                "LEADER",
                "REPLICAS",
                "ISR",
                "ADDING",
                "REMOVING",
            ],
            rows,
            out,
        )?;
        write_rows_left_out(partitions.len(), out)?;
    }
    Ok(())
}

fn write_unreachable(brokers: &[UnreachableBroker], out: &mut Stdout) -> io::Result<()> {
    if brokers.is_empty() {
        return Ok(());
    }
    writeln!(out)?;
    let rows = brokers.iter().take(MAX_ROWS).map(|found| {
        let reason = if found.local_only {
            "several nodes advertise this loopback address, so it serves only each node's own host"
        } else {
            &found.reason
        };
        [
            found.broker.to_string(),
            cell(Some(&found.address)),
            cell(Some(reason)),
        ]
    });
    write_table(["UNREACHABLE", "ADDRESS", "REASON"], rows, out)?;
    write_rows_left_out(brokers.len(), out)
}

fn write_rows_left_out(row_count: usize, out: &mut Stdout) -> io::Result<()> {
    if row_count > MAX_ROWS {
        writeln!(out, "and {} more, which --json lists", row_count - MAX_ROWS)?;
    }
    Ok(())
}
