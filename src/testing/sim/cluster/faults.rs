//! Strikes the cluster with faults, staying within what its settings promise to survive.
//!
//! One node at a time may lose data, until it is back in sync. Any number may be killed, paused or cut
//! off, and under `--fsync always` any number may lose power.

use std::path::PathBuf;
use std::rc::Rc;

use super::nodes::Node;
use super::{Cluster, Host, draw, milestones, one_in, pick, sleep_ms, world};
use crate::config::Fsync;
use crate::protocol::ids::BrokerId;
use crate::runtime::env::race;
use crate::testing::sim::file_system::Backup;
use crate::testing::sim::log_ends::LOG_ENDS;
use crate::testing::sim::{Bug, Faults};

struct Havoc<'a> {
    cluster: &'a Cluster,
    /// The node that has lost data, and is not known to have it back.
    loser: Option<Rc<Node>>,
    /// A copy of each node's directory from some earlier time.
    backups: Vec<Backup>,
}

impl Cluster {
    /// Leaves the cluster with no fault, and every node started.
    pub(super) async fn wreak_havoc(&self) {
        let mut havoc = Havoc { cluster: self, loser: None, backups: Vec::new() };
        world(|world| world.faults.cold_reads = [0, 200][world.random.usize(..2)]);
        for _ in 0..draw(3..9) {
            havoc.linger().await;
            if havoc.backups.is_empty() || one_in(3) {
                havoc.backups = self.nodes.iter().map(|node| node.host.back_up()).collect();
            }
            havoc.forgive().await;
            if one_in(3) {
                self.change_voters().await;
            }
            if one_in(3) {
                race(self.delete_records(), sleep_ms(0..200)).await;
            }
            self.start_surge();
            sleep_ms(0..pick(&[1, 3, 30])).await;
            havoc.strike().await;
            if one_in(2) {
                havoc.linger().await;
                havoc.heal();
            }
        }
        havoc.linger().await;
        havoc.heal();
    }
}

impl Havoc<'_> {
    /// Waits for less time than it takes to notice a fault, or for more.
    async fn linger(&self) {
        sleep_ms(pick(&[0..50, 50..600, 600..2000, 2000..4500])).await;
    }

    /// Only the loser itself is sure to know that it has left the ISRs, so it is the one to ask. Damage may lie
    /// unnoticed in a replica that is in sync, so a node whose files were harmed stays the loser.
    async fn forgive(&mut self) {
        if let Some(loser) =
            self.loser.as_ref().filter(|loser| loser.is_ready() && !loser.host.has_been_harmed())
            && race(self.cluster.in_sync(loser.host), sleep_ms(100..500)).await.is_some()
        {
            self.loser = None;
        }
    }

    /// `wanted`, unless another node has yet to get its data back.
    fn choose_loser(&mut self, wanted: Rc<Node>) -> Rc<Node> {
        self.loser.get_or_insert(wanted).clone()
    }

    /// Leaders are where faults matter most.
    fn victim(&self) -> Rc<Node> {
        if one_in(2) { self.a_leader() } else { pick(&self.cluster.nodes) }
    }

    fn a_leader(&self) -> Rc<Node> {
        let Cluster { nodes, ledger, scenario, .. } = self.cluster;
        let leader = ledger.borrow().latest_leader(pick(&scenario.partitions));
        leader
            .and_then(BrokerId::split)
            .map_or_else(|| pick(nodes), |(leader, _)| nodes[usize::from(leader.0) - 1].clone())
    }

    async fn strike(&mut self) {
        let cluster = self.cluster;
        let victim = self.victim();
        let is_durable = cluster.scenario.fsync == Fsync::Always;
        // Only this fault can show that bug, and too rarely among all the others for a test that must be quick.
        if Bug::ReplaysTruncatedData.is_planted() && is_durable {
            return self.cut_power_after_truncation(&self.a_leader()).await;
        }
        match draw(0..31) {
            0 | 1 => {
                milestones::note("kill", victim.host);
                victim.kill();
            }
            2 => {
                milestones::note("kill of several", ());
                for node in cluster.nodes.iter().filter(|_| !one_in(4)) {
                    if is_durable && one_in(2) {
                        node.cut_power()
                    } else {
                        node.kill()
                    }
                    sleep_ms(0..pick(&[1, 10, 500])).await;
                }
            }
            3 | 4 => {
                let victim = if is_durable { victim } else { self.choose_loser(victim) };
                milestones::note("power cut", victim.host);
                victim.cut_power();
            }
            5 => {
                let victim = self.choose_loser(victim);
                milestones::note("wipe", victim.host);
                victim.kill();
                victim.host.wipe();
            }
            6 => {
                milestones::note("clean stop", victim.host);
                victim.stop_in_time().await;
            }
            7 if victim.is_running() => {
                milestones::note("pause", victim.host);
                victim.host.pause();
            }
            8 => {
                let victim = if is_durable { victim } else { self.choose_loser(victim) };
                self.break_disk(&victim).await;
            }
            9..12 => self.break_links(victim.host),
            12 | 13 => _ = race(cluster.reassign(), sleep_ms(0..200)).await,
            15 | 16 => self.cascade().await,
            14 => _ = race(cluster.elect_preferred_leaders(), sleep_ms(0..200)).await,
            17 | 18 if is_durable => self.cut_all_power().await,
            19 => _ = race(cluster.move_between_shards(), sleep_ms(0..200)).await,
            20 | 21 if is_durable => self.cut_power_after_truncation(&self.a_leader()).await,
            22..25 => self.harm_stopped(victim).await,
            25 | 26 => self.choose_loser(victim).host.rot_bit(),
            27 | 28 => self.split(victim.host).await,
            29 => {
                let step_ms = draw(0..20_000) as i64 - 10_000;
                milestones::note("wall clock set", (victim.host, step_ms));
                world(|world| world.skews.entry(victim.host).or_default().wall_ms = step_ms);
            }
            _ => {
                milestones::note("quick restart", victim.host);
                victim.kill();
                victim.start();
            }
        }
    }

    /// Stops a node, or all of them with that one last, and harms its files before it is started first.
    async fn harm_stopped(&mut self, wanted: Rc<Node>) {
        let victim = self.choose_loser(wanted);
        let stops_all = one_in(2);
        let others = self.cluster.nodes.iter().filter(|node| stops_all && node.host != victim.host);
        for node in others.chain([&victim]) {
            if one_in(3) { node.kill() } else { node.stop_in_time().await }
        }
        victim.host.harm_files(&self.backups[usize::from(victim.host.0) - 1]);
        victim.start();
        pick(&self.cluster.nodes).start();
    }

    /// Slow disks keep writes in flight for long enough that an early acknowledgement would reach its client.
    async fn cut_all_power(&self) {
        if one_in(2) {
            world(|world| world.are_disks_slow = true);
            self.cluster.start_surge();
            sleep_ms(5..150).await;
            world(|world| world.are_disks_slow = false);
        }
        milestones::note("all power cut at once", ());
        self.cluster.nodes.iter().for_each(|node| node.cut_power());
    }

    /// Cuts a node off until another leads and its logs have diverged. Soon after it has rejoined and truncated them,
    /// while its journal still has what was removed, it loses power.
    async fn cut_power_after_truncation(&self, victim: &Node) {
        let others = self.cluster.nodes.iter().map(|node| node.host).filter(|&host| host != victim.host);
        let links: Vec<_> = others.flat_map(|other| [(victim.host, other), (other, victim.host)]).collect();
        milestones::note("partition before a power cut", victim.host);
        world(|world| world.network.broken_links.extend(&links));
        // It takes records only until its lease ends.
        for _ in 0..20 {
            self.cluster.start_surge();
            sleep_ms(20..60).await;
        }
        sleep_ms(1700..3200).await;
        self.heal();
        LOG_ENDS.with_borrow_mut(|ends| ends.last_shortened = None);
        let is_its_log =
            |dir: &PathBuf| dir.starts_with(victim.host.dir()) && !dir.to_string_lossy().contains("__");
        let truncation = async {
            while !LOG_ENDS.with_borrow(|ends| ends.last_shortened.as_ref().is_some_and(is_its_log)) {
                sleep_ms(0..1).await;
            }
        };
        race(truncation, sleep_ms(2000..3000)).await;
        // Otherwise it soon copies more than it has removed, which would hide a return of that.
        if !one_in(4) {
            world(|world| world.network.broken_links.extend(links));
        }
        sleep_ms(0..pick(&[1, 10, 1000])).await;
        milestones::note("power cut", victim.host);
        victim.cut_power();
    }

    /// Shrinks the ISRs node by node, lets the last one lose data, and brings the nodes back in any order.
    async fn cascade(&mut self) {
        let last = self.choose_loser(self.victim());
        milestones::note("cascade", last.host);
        let mut nodes = self.cluster.nodes.clone();
        world(|world| world.random.shuffle(&mut nodes));
        for node in nodes.iter().filter(|node| node.host != last.host) {
            if one_in(4) {
                node.kill()
            } else {
                node.stop_in_time().await
            }
            self.cluster.start_surge();
            sleep_ms(0..pick(&[20, 300])).await;
        }
        last.cut_power();
        if one_in(3) {
            milestones::note("wipe", last.host);
            last.host.wipe();
        }
        world(|world| world.random.shuffle(&mut nodes));
        for node in nodes {
            node.start();
            self.linger().await;
        }
    }

    fn break_links(&self, victim: Host) {
        let hosts = self.cluster.nodes.iter().map(|node| node.host);
        let mut others: Vec<_> = hosts.filter(|&host| host != victim).collect();
        match draw(0..4) {
            0 => others = vec![pick(&others)],
            1 => others.push(Host::TEST),
            _ => {}
        }
        let (sends, hears) = pick(&[(false, false), (false, false), (true, false), (false, true)]);
        milestones::note(
            if sends || hears { "one-way partition" } else { "partition" },
            (victim, &others, sends, hears),
        );
        world(|world| {
            let links = &mut world.network.broken_links;
            links.extend(others.iter().filter(|_| !sends).map(|&other| (victim, other)));
            links.extend(others.iter().filter(|_| !hears).map(|&other| (other, victim)));
        });
    }

    /// Splits the nodes, and not their clients, for long enough that the far side gets new leaders. The victim
    /// may keep a companion, and may lose only some of its links, or only one direction of them.
    async fn split(&self, victim: Host) {
        let hosts: Vec<_> = self.cluster.nodes.iter().map(|node| node.host).collect();
        let near = [victim, if one_in(2) { victim } else { pick(&hosts) }];
        let far = hosts.iter().copied().filter(|host| !near.contains(host));
        let mut links: Vec<_> =
            far.flat_map(|far| near.map(|near| [(near, far), (far, near)])).flatten().collect();
        if one_in(2) {
            links.retain(|_| !one_in(3));
        }
        milestones::note("split", &links);
        world(|world| world.network.broken_links.extend(links));
        for _ in 0..draw(5..9) {
            sleep_ms(400..600).await;
            self.cluster.start_surge();
        }
    }

    /// A partition that has met a disk error is offline until a restart, so one follows.
    async fn break_disk(&self, victim: &Rc<Node>) {
        let (failed_writes, failed_syncs, is_full) =
            pick(&[(200, 0, false), (0, 200, false), (30, 30, false), (0, 0, true)]);
        milestones::note("disk errors", (victim.host, failed_writes, failed_syncs, is_full));

        let sound = world(|world| {
            (world.faulty_host, world.is_disk_full) = (victim.host, is_full);
            let faults = Faults { failed_writes, failed_syncs, ..world.faults };
            std::mem::replace(&mut world.faults, faults)
        });
        victim.host.resume();
        victim.start();
        self.linger().await;
        world(|world| (world.faults, world.is_disk_full) = (sound, false));
        if one_in(2) {
            victim.stop_in_time().await;
        }
        victim.kill();
        world(|world| world.faulty_host = Host::TEST);
    }

    fn heal(&self) {
        milestones::note("healing", ());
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
