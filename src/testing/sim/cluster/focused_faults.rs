//! Repeats one fault in a healthy cluster. The tests of planted bugs do this, because the random faults would need
//! hundreds of seeds to expose some of them.

use std::path::Path;

use futures_util::future::join_all;

use super::faults::{FaultInjector, wait_for_truncation};
use super::nodes::Node;
use super::scenario::{TRANSACTIONAL, TRANSACTIONAL_PARTITIONS};
use super::{Cluster, Partition, draw, milestones, sleep_ms, with_timeout};

const REPETITIONS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub enum FocusedFault {
    LeaderCutOff,
    LeaderKilledDuringCommit,
    LeaderStoppedDuringPause,
    LeadersKilledInTurn,
    PowerCutAfterFollowersDie,
    PowerCutAfterTruncation,
    PowerCutDuringSlowWrites,
}

impl Cluster {
    /// Injects `fault` a few times, and lets the cluster recover before each. When this returns, no fault is active.
    pub(super) async fn repeat_fault(&self, fault: FocusedFault) {
        for _ in 0..REPETITIONS {
            let recoveries = self.nodes.iter().map(async |node| {
                node.wait_until_ready().await;
                self.wait_for_full_isrs(node.host).await;
            });
            with_timeout("full ISRs", join_all(recoveries)).await;
            // The clients need this time to find the leaders again.
            sleep_ms(500..1000).await;
            let mut injector = FaultInjector::new(self);
            let leader = injector.pick_leader();
            match fault {
                FocusedFault::LeaderCutOff => injector.cut_off_until_replaced(&leader).await,
                FocusedFault::LeaderKilledDuringCommit => self.kill_leader_during_commit().await,
                FocusedFault::LeaderStoppedDuringPause => self.stop_during_pause(&leader).await,
                FocusedFault::LeadersKilledInTurn => self.kill_leaders_in_turn(&leader).await,
                FocusedFault::PowerCutAfterFollowersDie => injector.cut_power_after_followers_die().await,
                FocusedFault::PowerCutAfterTruncation => injector.cut_power_after_truncation(&leader).await,
                FocusedFault::PowerCutDuringSlowWrites => injector.cut_all_power(Some(5..30)).await,
            }
            injector.heal();
        }
    }

    /// Stops a leader cleanly while a node is paused, and so may lack the latest records. This must lose nothing.
    async fn stop_during_pause(&self, leader: &Node) {
        self.pause_a_node_briefly();
        self.start_burst();
        sleep_ms(20..50).await;
        leader.stop_cleanly().await;
    }

    /// Kills a leader before its followers know the high watermark. If one of them then truncates its log, this kills the
    /// next leader too, so that the truncated log is elected.
    async fn kill_leaders_in_turn(&self, leader: &Node) {
        self.start_burst();
        sleep_ms(5..25).await;
        milestones::record("kill", leader.host);
        leader.kill();
        if let Some(dir) = wait_for_truncation(Path::new("/")).await {
            milestones::record("kill of all but the node with", &dir);
            let others = self.nodes.iter().filter(|node| !dir.starts_with(node.host.dir()));
            others.for_each(|node| node.kill());
        }
    }

    /// Kills a partition's leader just when a producer asks to commit a transaction, so that its marker must be retried.
    async fn kill_leader_during_commit(&self) {
        let commits_sent = || self.transactions.borrow().commits_sent();
        let before = commits_sent();
        let next_commit = async {
            while commits_sent() == before {
                sleep_ms(1..2).await;
            }
        };
        self.start_burst();
        with_timeout("a commit to be sent", next_commit).await;
        let leader = self.leader_node(Partition {
            topic: TRANSACTIONAL,
            index: draw(0..TRANSACTIONAL_PARTITIONS as usize) as i32,
        });
        milestones::record("kill", leader.host);
        leader.kill();
    }
}
