//! Fuzzes the Raft messages between the node that founds a metadata quorum and a node that joins it. Each part of an
//! input is one step: a byte that selects the node, a byte that selects the action, and the message if there is one.

use std::collections::VecDeque;
use std::path::Path;

use super::{decode, encode};
use crate::metadata::ProducerIdReservation;
use crate::metadata::raft::{Membership, Quorum, RaftMessage};
use crate::protocol::ids::{NodeId, ProducerId};
use crate::runtime::env::Disk;
use crate::testing::fuzz::simulate;
use crate::testing::sim::Sim;

const MESSAGE: u8 = 0;
const TICKS: u8 = 1;
const PROPOSAL: u8 = 2;
const NEW_LEARNER: u8 = 3;
const NEW_VOTER: u8 = 4;
const HAND_OVER: u8 = 5;

/// Creates and opens a node's metadata log. The node joins the cluster of `cluster` if that is given, and otherwise
/// founds one.
async fn start(node: u16, cluster: Option<&Quorum<Sim>>) -> Quorum<Sim> {
    let dir = Path::new("/").join(node.to_string());
    let node = NodeId(node);
    Sim::create_dir(&dir).await.expect("the disk is sound");
    Quorum::<Sim>::create(
        &dir,
        node,
        cluster.map(|founder| founder.image().cluster_id),
        None,
    )
    .await
    .expect("it is unused");
    let mut quorum = Quorum::open(&dir, node).await.expect("it is new");
    quorum.set_snapshot_after_bytes(2 << 10);
    quorum
}

async fn pair() -> [Quorum<Sim>; 2] {
    let founder = start(1, None).await;
    let joiner = start(2, Some(&founder)).await;
    [founder, joiner]
}

/// Runs one step, and returns the steps that would deliver the messages that the node sends. Returns `None` if the step
/// is malformed or fails.
async fn run_step(pair: &mut [Quorum<Sim>; 2], step: &[u8]) -> Option<Vec<Vec<u8>>> {
    let [node_index @ (0 | 1), action, frame @ ..] = step else {
        return None;
    };
    let raft_id = pair[usize::from(1 - node_index)].id();
    let quorum = &mut pair[usize::from(*node_index)];
    match *action {
        MESSAGE => quorum.step(raft_id, decode(frame)?),
        TICKS => (0..2).for_each(|_| quorum.tick(!frame.is_empty())),
        _ if !quorum.may_propose() => return None,
        PROPOSAL => {
            _ = quorum
                .propose(&vec![ProducerIdReservation { next: ProducerId(9) }.into()])
                .ok()?
        }
        HAND_OVER => quorum.transfer_leadership(raft_id),
        _ => quorum
            .propose_membership(
                Membership {
                    raft_id,
                    is_member: true,
                    is_voter: *action == NEW_VOTER,
                },
                Vec::new(),
            )
            .ok()?,
    }
    let mut sent = Vec::new();
    let send =
        |message: RaftMessage| sent.push([vec![1 - node_index, MESSAGE], encode(&message, &[])].concat());
    quorum.advance(send).await.ok()?;
    Some(sent)
}

pub fn run<'a>(steps: impl Iterator<Item = &'a [u8]>) -> bool {
    simulate(async {
        let mut pair = pair().await;
        for step in steps {
            if run_step(&mut pair, step).await.is_none() {
                return false;
            }
        }
        true
    })
}

/// Returns the real exchanges between the two nodes while the second joins, becomes a voter and takes over the
/// leadership.
pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let sequence = [
        [0, NEW_LEARNER],
        [0, TICKS],
        [0, PROPOSAL],
        [0, NEW_VOTER],
        [0, HAND_OVER],
        [1, PROPOSAL],
        [1, TICKS],
    ];
    simulate(async {
        let mut pair = pair().await;
        let mut steps = Vec::new();
        let mut seeds = Vec::new();
        for event in sequence {
            let mut due = VecDeque::from([event.to_vec()]);
            while let Some(step) = due.pop_front() {
                due.extend(run_step(&mut pair, &step).await.expect("the story is possible"));
                steps.push(step);
            }
            seeds.push(steps.clone());
        }
        seeds
    })
}
