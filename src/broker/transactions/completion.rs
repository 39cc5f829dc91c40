//! Sees a decided transaction through: gets a marker into each of its partitions, however long that takes.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::broker::coordinators::{DecidedTransaction, TransactionRuntime};
use crate::broker::replicas::Claim;
use crate::broker::rpc::messages::{Marked, Markers};
use crate::broker::rpc::send;
use crate::broker::state::Shard;
use crate::coordinator::transaction::Ending;
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, race};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// `decision` is the place in the coordinator's log at which `ending` was stored.
async fn complete<E: Env>(shard: &Shard<E>, host: &TransactionRuntime<E>, ending: Ending, decision: Claim) {
    // If a marker came first, the next coordinator might decide otherwise for the other partitions.
    while host.log.committed(decision, host.timeout()).await.is_err() {
        E::sleep(LONGEST_PAUSE / 10).await;
    }
    let Ending { id, producer: (producer_id, epoch), commits, topics } = ending;
    let mut unmarked: Vec<_> =
        topics.iter().flat_map(|it| it.partitions.iter().map(|&index| (it.topic.as_str(), index))).collect();
    let mut pause = FIRST_PAUSE;
    loop {
        let image = shard.replicas.applied_image();
        let mut by_leader = BTreeMap::<BrokerId, (Vec<_>, Vec<_>)>::new();
        for (name, index) in unmarked {
            // A topic that has been deleted needs none.
            let Some((topic, partition)) =
                image.topics.get(name).and_then(|it| Some((it, it.partitions.get(index as usize)?)))
            else {
                continue;
            };
            let marked = Marked { topic_id: topic.id, index, leader_epoch: partition.leader_epoch };
            by_leader.entry(partition.leader_broker()).or_default().extend([((name, index), marked)]);
        }
        let attempts = by_leader.into_iter().map(async |(leader, (names, partitions))| {
            let markers = Markers {
                producer_id,
                epoch,
                commits,
                coordinator_epoch: host.log.epoch.0,
                decision: decision.end,
                partitions,
            };
            let codes = send(shard, leader, markers).await.unwrap_or_default().codes;
            names
                .into_iter()
                .enumerate()
                .filter(move |(place, _)| codes.get(*place) != Some(&ErrorCode::NONE))
                .map(|(_, name)| name)
        });
        unmarked = join_all(attempts).await.into_iter().flatten().collect();
        #[cfg(test)]
        unmarked.retain(|_| !crate::testing::sim::Bug::CompletesEarly.is_planted());
        if unmarked.is_empty() {
            // If this record is lost, the next coordinator writes the markers again, which does no harm.
            let _ = host.apply(None, |coordinator, turn| coordinator.complete(&id, turn));
            return;
        }
        E::sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

/// Starts a task for each transaction that the shard's coordinators decide.
pub async fn run_marker_sender<E: Env>(shard: &Rc<Shard<E>>) {
    loop {
        let (DecidedTransaction { ending, decision, .. }, runtime) =
            shard.coordinators.transactions.next_decided().await;
        let shard = shard.clone();
        E::spawn(
            async move { _ = race(complete(&shard, &runtime, ending, decision), runtime.resigned()).await },
        );
    }
}
