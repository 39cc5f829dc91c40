//! Answers an observer on another thread. A shard copies its figures only when it is asked, so they need
//! no lock, and cost nothing while nobody looks.

pub(super) mod lag;
mod replica_metrics;

use std::rc::Rc;
use std::sync::Arc;

pub use replica_metrics::{Holdings, ReplicaFigures, TopicFigures};

use crate::broker::rpc::{self, Errand, Outcome};
use crate::broker::state::{Counters, Meters, Phase, QuorumState, Shard};
use crate::metadata::Image;
use crate::protocol::ids::BrokerId;
use crate::runtime::env::{Env, Load, race};
use crate::storage::journal::JournalMetrics;
use crate::util::histogram::Histogram;

/// How many questions may wait for a shard, and how many it works on. Further ones get no answer.
pub const MAX_QUESTIONS: usize = 64;

/// Each comes with the place for its answer.
pub enum Question {
    Image(flume::Sender<Arc<Image>>),
    Vitals(flume::Sender<Box<Vitals>>),
    Holdings(flume::Sender<Holdings>),
    /// For any broker of the cluster.
    Errand(BrokerId, Errand, flume::Sender<Outcome>),
}

/// The figures whose number does not grow with the shard's partitions.
#[derive(Default)]
pub struct Vitals {
    pub counters: Counters,
    pub meters: Meters,
    pub load: Load,
    /// Only shard 0 has it.
    pub quorum: Option<QuorumState>,
    pub sync_times: Histogram,
    pub cold_read_bytes: u64,
    pub held_bytes: usize,
    pub queued_bytes: usize,
    pub tail_bytes: usize,
    pub producer_bytes: usize,
    pub producer_refusals: u64,
    pub journal: JournalMetrics,
    pub is_out_of_room: bool,
}

impl Vitals {
    fn of<E: Env>(shard: &Shard<E>) -> Self {
        Self {
            counters: Counters::clone(&shard.counters),
            meters: Meters::clone(&shard.meters),
            load: E::load(),
            quorum: shard.quorum.get(),
            sync_times: shard.storage.sync_times.clone(),
            // Recovery's reads are not a reader's.
            cold_read_bytes: if shard.lifecycle.is_starting() {
                0
            } else {
                shard.storage.cold_read_bytes.get()
            },
            held_bytes: shard.clients.held_bytes(),
            queued_bytes: shard.storage.queued_bytes(),
            tail_bytes: shard.storage.tail_bytes(),
            producer_bytes: shard.storage.producer_room.used_bytes(),
            producer_refusals: shard.storage.producer_room.refusals.get(),
            journal: shard.storage.journal.metrics(),
            is_out_of_room: shard.storage.room.is_used_up(),
        }
    }
}

/// Runs until the shard stops.
pub async fn answer<E: Env>(shard: &Rc<Shard<E>>, questions: flume::Receiver<Question>) {
    let tickets = Rc::new(());
    let answering = async {
        while let Ok(question) = E::across_shards(questions.recv_async()).await {
            if Rc::strong_count(&tickets) <= MAX_QUESTIONS {
                let shard = shard.clone();
                let ticket = tickets.clone();
                E::spawn(async move {
                    answer_one(&shard, question).await;
                    drop(ticket);
                });
            }
        }
    };
    race(answering, shard.lifecycle.reached(Phase::Stopping)).await;
}

async fn answer_one<E: Env>(shard: &Shard<E>, question: Question) {
    match question {
        Question::Image(to) => drop(to.try_send(shard.metadata.published_image())),
        Question::Vitals(to) => drop(to.try_send(Box::new(Vitals::of(shard)))),
        // A shard that was stuck finds questions that nobody waits for any more.
        Question::Holdings(to) if to.is_disconnected() => {}
        Question::Errand(.., to) if to.is_disconnected() => {}
        Question::Holdings(to) => drop(to.try_send(Holdings::of(shard).await)),
        Question::Errand(broker, errand, to) => {
            if let Some(outcome) = rpc::send(shard, broker, errand).await {
                let _ = to.try_send(outcome);
            }
        }
    }
}
