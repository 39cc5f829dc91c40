//! Injects random faults into the cluster, but only combinations that the cluster is guaranteed to survive with its
//! settings.
//!
//! Only one node at a time may lose data, until it is back in every ISR. Any number of nodes may be killed, paused or
//! disconnected, and under `--fsync always` any number may lose power.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::nodes::Node;
use super::scenario::VOTERS;
use super::{Cluster, Partition, SimHost, draw, milestones, one_in, pick, sleep_ms, world};
use crate::config::Fsync;
use crate::protocol::ids::BrokerId;
use crate::runtime::env::race;
use crate::testing::sim::Faults;
use crate::testing::sim::file_system::Backup;
use crate::testing::sim::log_ends::LOG_ENDS;

/// Which directions of a node's links still work during a network partition.
#[derive(Clone, Copy, Debug)]
struct WorkingDirections {
    sends: bool,
    receives: bool,
}

/// One way in which a disk fails. The rates are in thousandths.
#[derive(Clone, Copy, Debug, Default)]
struct DiskFailure {
    failed_writes: u32,
    failed_syncs: u32,
    is_full: bool,
}

/// Chooses and injects the faults of one run.
pub(super) struct FaultInjector<'a> {
    cluster: &'a Cluster,
    /// The node that may have lost data, and is not yet known to have copied it back.
    node_with_data_loss: Option<Rc<Node>>,
    /// An earlier copy of each node's directory, for the faults that roll files back.
    backups: Vec<Backup>,
}

impl Cluster {
    /// Injects a random series of faults. When this returns, no fault is active and every node has been started.
    pub(super) async fn inject_faults(&self) {
        let mut injector = FaultInjector::new(self);
        world(|world| world.faults.cold_reads = [0, 200][world.random.usize(..2)]);
        for _ in 0..draw(3..9) {
            injector.wait_random_time().await;
            if injector.backups.is_empty() || one_in(3) {
                injector.backups = self.nodes.iter().map(|node| node.host.back_up()).collect();
            }
            injector.check_data_recovered().await;
            if one_in(3) {
                self.change_voters().await;
            }
            if one_in(3) {
                race(self.delete_records(), sleep_ms(0..200)).await;
            }
            self.start_burst();
            sleep_ms(0..pick(&[1, 3, 30])).await;
            injector.inject_one_fault().await;
            if one_in(2) {
                injector.wait_random_time().await;
                injector.heal();
            }
        }
        injector.wait_random_time().await;
        injector.heal();
    }

    /// Returns the last known leader of `partition`, or a random node if no leader is known.
    pub(super) fn leader_node(&self, partition: Partition) -> Rc<Node> {
        match self
            .history
            .borrow()
            .latest_leader(partition)
            .and_then(BrokerId::split)
        {
            Some((leader, _)) => self.nodes[usize::from(leader.0) - 1].clone(),
            None => pick(&self.nodes),
        }
    }
}

/// Waits a few seconds at most for a log under `root` to be truncated, and returns its directory. Internal topics do not
/// count.
pub async fn wait_for_truncation(root: &Path) -> Option<PathBuf> {
    LOG_ENDS.with_borrow_mut(|ends| ends.last_shortened = None);
    let is_wanted = |dir: &PathBuf| dir.starts_with(root) && !dir.to_string_lossy().contains("__");
    let truncation = async {
        loop {
            match LOG_ENDS.with_borrow_mut(|ends| ends.last_shortened.take_if(|dir| is_wanted(dir))) {
                Some(dir) => return dir,
                None => sleep_ms(0..1).await,
            }
        }
    };
    race(truncation, sleep_ms(2000..3000)).await
}

impl<'a> FaultInjector<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            node_with_data_loss: None,
            backups: Vec::new(),
        }
    }

    /// Sleeps for a random time, which may be shorter or longer than the cluster needs to detect a fault.
    async fn wait_random_time(&self) {
        sleep_ms(pick(&[0..50, 50..600, 600..2000, 2000..4500])).await;
    }

    /// Allows another node to lose data, once the node that lost data is back in every ISR.
    ///
    /// The check asks that node itself, because another node's metadata may be too old to show that it ever left the
    /// ISRs. A node with damaged files never counts as recovered, because damage can lie undetected in an in-sync
    /// replica.
    async fn check_data_recovered(&mut self) {
        let Some(node) = &self.node_with_data_loss else {
            return;
        };
        if !node.is_ready() || node.host.has_damaged_files() {
            return;
        }
        if race(self.cluster.wait_for_full_isrs(node.host), sleep_ms(100..500))
            .await
            .is_some()
        {
            self.node_with_data_loss = None;
        }
    }

    /// Returns the node that may lose data next. That is `wanted`, unless another node has yet to recover its data.
    fn choose_node_to_lose_data(&mut self, wanted: Rc<Node>) -> Rc<Node> {
        self.node_with_data_loss.get_or_insert(wanted).clone()
    }

    /// Picks the node for the next fault. Leaders are favoured, because faults matter most there.
    fn pick_target(&self) -> Rc<Node> {
        if one_in(2) {
            self.pick_leader()
        } else {
            pick(&self.cluster.nodes)
        }
    }

    /// Returns the last known leader of a random partition.
    pub fn pick_leader(&self) -> Rc<Node> {
        self.cluster.leader_node(pick(&self.cluster.scenario.partitions))
    }

    /// Injects one random fault or admin operation.
    async fn inject_one_fault(&mut self) {
        let cluster = self.cluster;
        let target = self.pick_target();
        let is_durable = cluster.scenario.fsync == Fsync::Always;
        let has_spare_node = cluster.nodes.len() > VOTERS.into();
        match draw(0..if has_spare_node { 35 } else { 31 }) {
            0 | 1 => {
                milestones::record("kill", target.host);
                target.kill();
            }
            2 => self.kill_several(is_durable).await,
            3 | 4 => {
                let target = if is_durable {
                    target
                } else {
                    self.choose_node_to_lose_data(target)
                };
                milestones::record("power cut", target.host);
                target.cut_power();
            }
            5 => {
                let target = self.choose_node_to_lose_data(target);
                milestones::record("wipe", target.host);
                target.kill();
                target.host.wipe();
            }
            6 => {
                milestones::record("clean stop", target.host);
                target.stop_cleanly().await;
            }
            7 if target.is_running() => {
                milestones::record("pause", target.host);
                target.host.pause();
            }
            8 => {
                // A node with two directories gives up the replicas in one that fails.
                let target = if is_durable && !cluster.scenario.has_two_dirs {
                    target
                } else {
                    self.choose_node_to_lose_data(target)
                };
                self.break_disk(&target).await;
            }
            9..12 => self.break_links(target.host),
            12 | 13 => _ = race(cluster.reassign(), sleep_ms(0..200)).await,
            15 | 16 => self.shrink_isrs_and_lose_data().await,
            14 => _ = race(cluster.elect_preferred_leaders(), sleep_ms(0..200)).await,
            17 | 18 if is_durable => self.cut_all_power(one_in(2).then_some(5..150)).await,
            17 | 18 => self.cut_power_after_followers_die().await,
            19 if one_in(2) => _ = race(cluster.move_as_balancer(), sleep_ms(0..200)).await,
            19 => _ = race(cluster.move_between_shards(), sleep_ms(0..200)).await,
            20 | 21 if is_durable => self.cut_power_after_truncation(&self.pick_leader()).await,
            22..25 => self.damage_stopped_node(target).await,
            25 | 26 => self.choose_node_to_lose_data(target).host.flip_bit_in_segment(),
            27 | 28 => self.split_cluster(target.host).await,
            29 => Self::step_wall_clock(target.host),
            31.. => {
                let target = self.choose_node_to_lose_data(target);
                // Only a cluster with a controller can unregister a node.
                self.heal();
                cluster.unregister(&target).await;
            }
            _ => {
                milestones::record("quick restart", target.host);
                target.kill();
                target.start();
            }
        }
    }

    /// Kills each node with a probability of 3 in 4, one shortly after another. If `may_cut_power` is set, some lose
    /// power instead.
    async fn kill_several(&self, may_cut_power: bool) {
        milestones::record("kill of several", ());
        for node in self.cluster.nodes.iter().filter(|_| !one_in(4)) {
            if may_cut_power && one_in(2) {
                node.cut_power()
            } else {
                node.kill()
            }
            sleep_ms(0..pick(&[1, 10, 500])).await;
        }
    }

    /// Sets a host's wall clock up to ten seconds ahead of the true time or behind it.
    fn step_wall_clock(host: SimHost) {
        let step_ms = draw(0..20_000) as i64 - 10_000;
        milestones::record("wall clock set", (host, step_ms));
        world(|world| world.skews.entry(host).or_default().wall_ms = step_ms);
    }

    /// Stops a node, damages its files and starts it again. Half of the time all the other nodes are stopped first, so
    /// that the damaged node was the last to run and is the first to return.
    async fn damage_stopped_node(&mut self, wanted: Rc<Node>) {
        let target = self.choose_node_to_lose_data(wanted);
        let stops_all = one_in(2);
        let others = self
            .cluster
            .nodes
            .iter()
            .filter(|node| stops_all && node.host != target.host);
        for node in others.chain([&target]) {
            if one_in(3) {
                node.kill()
            } else {
                node.stop_cleanly().await
            }
        }
        if self.cluster.scenario.has_two_dirs && !one_in(3) {
            target.host.replace_second_disk();
        } else {
            target
                .host
                .damage_files(&self.backups[usize::from(target.host.0) - 1]);
        }
        target.start();
        pick(&self.cluster.nodes).start();
    }

    /// Cuts the power of every node at once. With `slow_ms`, the disks are first slowed down for that long, which keeps
    /// writes in flight until a premature acknowledgement would have reached its client.
    pub async fn cut_all_power(&self, slow_ms: Option<Range<usize>>) {
        if let Some(slow_ms) = slow_ms {
            world(|world| world.are_disks_slow = true);
            self.cluster.start_burst();
            sleep_ms(slow_ms).await;
            world(|world| world.are_disks_slow = false);
        }
        milestones::record("all power cut at once", ());
        self.cluster.nodes.iter().for_each(|node| node.cut_power());
    }

    /// Breaks all links between `target` and the other nodes. Clients still reach it.
    fn cut_off(&self, target: &Node) {
        let others = self.cluster.nodes.iter().filter(|node| node.host != target.host);
        let links = others.flat_map(|other| [(target.host, other.host), (other.host, target.host)]);
        milestones::record("cut off", target.host);
        world(|world| world.network.broken_links.extend(links));
    }

    /// Disconnects a node until another node leads and their logs have diverged.
    pub async fn cut_off_until_replaced(&self, target: &Node) {
        self.cut_off(target);
        // The disconnected leader accepts records only until its lease ends, so make the producers send now.
        for _ in 0..20 {
            self.cluster.start_burst();
            sleep_ms(20..60).await;
        }
        sleep_ms(1700..3200).await;
    }

    /// Makes a node's log diverge, reconnects the node, waits for it to truncate a log, and cuts its power while its
    /// journal still holds the truncated records.
    pub async fn cut_power_after_truncation(&self, target: &Node) {
        self.cut_off_until_replaced(target).await;
        self.heal();
        wait_for_truncation(&target.host.dir()).await;
        // Usually disconnect the node again. Otherwise it soon fetches more records than it truncated, which would hide
        // a bug that brings the truncated records back.
        if !one_in(4) {
            self.cut_off(target);
        }
        sleep_ms(0..pick(&[1, 10, 1000])).await;
        milestones::record("power cut", target.host);
        target.cut_power();
    }

    /// Kills all nodes but a leader, lets that append more records, and cuts its power. It may then have the longest log,
    /// although it has lost some of what the others have.
    pub async fn cut_power_after_followers_die(&mut self) {
        let last = self.choose_node_to_lose_data(self.pick_leader());
        milestones::record("power cut after the others were killed", last.host);
        let others = self.cluster.nodes.iter().filter(|node| node.host != last.host);
        others.for_each(|node| node.kill());
        for _ in 0..draw(1..20) {
            self.cluster.start_burst();
            sleep_ms(0..10).await;
        }
        last.cut_power();
        self.heal();
    }

    /// Stops the nodes one by one so that the ISRs shrink, makes the last node lose data, and restarts the nodes in a
    /// random order.
    async fn shrink_isrs_and_lose_data(&mut self) {
        let last = self.choose_node_to_lose_data(self.pick_target());
        milestones::record("cascade", last.host);
        let mut nodes = self.cluster.nodes.clone();
        world(|world| world.random.shuffle(&mut nodes));
        for node in nodes.iter().filter(|node| node.host != last.host) {
            if one_in(4) {
                node.kill()
            } else {
                node.stop_cleanly().await
            }
            self.cluster.start_burst();
            sleep_ms(0..pick(&[20, 300])).await;
        }
        last.cut_power();
        if one_in(3) {
            milestones::record("wipe", last.host);
            last.host.wipe();
        }
        world(|world| world.random.shuffle(&mut nodes));
        for node in nodes {
            node.start();
            self.wait_random_time().await;
        }
    }

    /// Breaks the links between `target` and one other node, all other nodes, or all other nodes and the clients. The
    /// links may break in one direction only.
    fn break_links(&self, target: SimHost) {
        let hosts = self.cluster.nodes.iter().map(|node| node.host);
        let mut others: Vec<_> = hosts.filter(|&host| host != target).collect();
        match draw(0..4) {
            0 => others = vec![pick(&others)],
            1 => others.push(SimHost::TEST),
            _ => {}
        }
        let neither = WorkingDirections {
            sends: false,
            receives: false,
        };
        let only_sends = WorkingDirections {
            sends: true,
            receives: false,
        };
        let only_receives = WorkingDirections {
            sends: false,
            receives: true,
        };
        let working = pick(&[neither, neither, only_sends, only_receives]);
        milestones::record(
            if working.sends || working.receives {
                "one-way partition"
            } else {
                "partition"
            },
            (target, &others, working),
        );
        world(|world| {
            let links = &mut world.network.broken_links;
            if !working.sends {
                links.extend(others.iter().map(|&other| (target, other)));
            }
            if !working.receives {
                links.extend(others.iter().map(|&other| (other, target)));
            }
        });
    }

    /// Splits the nodes into two sides, for long enough that the side without `target` can elect new leaders if it has
    /// a majority of the voters. Clients still reach both sides. `target` may have a second node on its side, and some
    /// links between the sides may keep working in one direction or both.
    async fn split_cluster(&self, target: SimHost) {
        let hosts: Vec<_> = self.cluster.nodes.iter().map(|node| node.host).collect();
        let near = [target, if one_in(2) { target } else { pick(&hosts) }];
        let far = hosts.iter().copied().filter(|host| !near.contains(host));
        let mut links: Vec<_> = far
            .flat_map(|far| near.map(|near| [(near, far), (far, near)]))
            .flatten()
            .collect();
        if one_in(2) {
            links.retain(|_| !one_in(3));
        }
        milestones::record("split", &links);
        world(|world| world.network.broken_links.extend(links));
        for _ in 0..draw(5..9) {
            sleep_ms(400..600).await;
            self.cluster.start_burst();
        }
    }

    /// Makes a node's disk fail or fill up for a while, and then stops the node. The stop is needed because a partition
    /// that has hit a disk error stays offline until its node restarts.
    async fn break_disk(&self, target: &Rc<Node>) {
        let no_failure = DiskFailure::default();
        let failure = pick(&[
            DiskFailure {
                failed_writes: 200,
                ..no_failure
            },
            DiskFailure {
                failed_syncs: 200,
                ..no_failure
            },
            DiskFailure {
                failed_writes: 30,
                failed_syncs: 30,
                ..no_failure
            },
            DiskFailure {
                is_full: true,
                ..no_failure
            },
        ]);
        milestones::record("disk errors", (target.host, failure));
        let DiskFailure {
            failed_writes,
            failed_syncs,
            is_full,
        } = failure;

        let previous_faults = world(|world| {
            world.faulty_host = target.host;
            world.is_disk_full = is_full;
            let faults = Faults {
                failed_writes,
                failed_syncs,
                ..world.faults
            };
            std::mem::replace(&mut world.faults, faults)
        });
        target.host.resume();
        target.start();
        self.wait_random_time().await;
        world(|world| {
            world.faults = previous_faults;
            world.is_disk_full = false;
        });
        if one_in(2) {
            target.stop_cleanly().await;
        }
        target.kill();
        world(|world| world.faulty_host = SimHost::TEST);
    }

    /// Restores every link, resumes the paused nodes and starts the stopped ones.
    pub fn heal(&self) {
        milestones::record("healing", ());
        world(|world| {
            world.network.broken_links.clear();
            world.retransmit();
        });
        for node in &self.cluster.nodes {
            node.host.resume();
            node.start();
        }
    }
}
