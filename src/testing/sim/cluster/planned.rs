//! Changes leaders in every way that an operator can, with no fault in between.

use super::{Cluster, Sim, draw, in_time, milestones, one_in, pick, sleep_ms};
use crate::runtime::env::Runtime;

impl Cluster {
    pub(super) async fn change_leaders_as_planned(&self) {
        for _ in 0..draw(4..9) {
            sleep_ms(0..pick(&[30, 600])).await;
            milestones::note("planned change", ());
            if !one_in(4) {
                self.hold_up_a_node();
            }
            self.start_surge();
            sleep_ms(0..20).await;
            match draw(0..7) {
                0 | 1 => self.restart_a_node().await,
                2 | 3 => self.reassign().await,
                4 => self.elect_preferred_leaders().await,
                5 => _ = self.delete_records().await,
                _ => _ = self.move_between_shards().await,
            }
            sleep_ms(400..500).await;
        }
    }

    /// Lets a node fall behind, too briefly for anyone to take it for failed.
    fn hold_up_a_node(&self) {
        let host = pick(&self.nodes).host;
        host.pause();
        Sim::spawn(async move {
            sleep_ms(100..400).await;
            host.resume();
        });
    }

    /// One step of a rolling restart.
    async fn restart_a_node(&self) {
        let node = pick(&self.nodes);
        node.stop_in_time().await;
        self.start_surge();
        sleep_ms(0..500).await;
        node.start();
        in_time("a restart", node.ready()).await;
        in_time("full ISRs", self.in_sync(node.host)).await;
    }
}
