//! Acts as the operator in a run that has no faults. The operator restarts nodes, reassigns partitions, elects
//! preferred leaders and deletes records.

use super::{Cluster, Sim, draw, milestones, one_in, pick, sleep_ms, with_timeout};
use crate::runtime::env::Runtime;

impl Cluster {
    pub(super) async fn change_leaders_as_planned(&self) {
        for _ in 0..draw(4..9) {
            sleep_ms(0..pick(&[30, 600])).await;
            milestones::record("planned change", ());
            if !one_in(4) {
                self.pause_a_node_briefly();
            }
            self.start_burst();
            sleep_ms(0..20).await;
            match draw(0..8) {
                0 | 1 => self.restart_a_node().await,
                2 | 3 => self.reassign().await,
                4 => self.elect_preferred_leaders().await,
                5 => _ = self.delete_records().await,
                6 => _ = self.move_as_balancer().await,
                _ => _ = self.move_between_shards().await,
            }
            sleep_ms(400..500).await;
        }
    }

    /// Pauses a random node so that it falls behind, but too briefly for the cluster to consider it failed.
    pub(super) fn pause_a_node_briefly(&self) {
        let host = pick(&self.nodes).host;
        host.pause();
        Sim::spawn(async move {
            sleep_ms(100..400).await;
            host.resume();
        });
    }

    /// Restarts a random node and waits for full ISRs, like one step of a rolling restart.
    async fn restart_a_node(&self) {
        let node = pick(&self.nodes);
        node.stop_cleanly().await;
        self.start_burst();
        sleep_ms(0..500).await;
        node.start();
        with_timeout("a restart", node.wait_until_ready()).await;
        with_timeout("full ISRs", self.wait_for_full_isrs(node.host)).await;
    }
}
