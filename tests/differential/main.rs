//! Sends the same seeded requests, valid and invalid, to Apache Kafka and to a node, and compares the replies.
//!
//! `cargo test --test differential -- --include-ignored` needs what `scripts/kafka` needs. `RAUDAL_TEST_SEEDS`
//! sets the number of episodes, and `RAUDAL_TEST_SEED` runs the listed ones and prints their exchanges.

#[path = "../support/mod.rs"]
pub mod support;

mod brokers;
#[path = "../../src/protocol/wire/tests/debug_tree.rs"]
mod debug_tree;
mod group_settings;
mod groups;
mod intended;
mod logs;
mod reply;
mod security;
mod share_fetch;
mod share_groups;
#[path = "../support/tables.rs"]
mod tables;
mod topics;
mod transactions;
mod world;
mod zeros;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::ops::Range;

use self::intended::INTENDED;
use self::world::{Exchange, Step, World};

const DEFAULT_SEEDS: u64 = FIRST_OF_MORE_THEMES + EPISODES_PER_THEME * MORE_THEMES.len() as u64;
/// In every block of [`DEFAULT_SEEDS`] episodes, those from this index on use [`MORE_THEMES`].
const FIRST_OF_MORE_THEMES: u64 = 96;
const EPISODES_PER_THEME: u64 = 8;
/// In every such block, these episodes send zeros in place of defaults.
const WITH_ZEROS: Range<u64> = 72..FIRST_OF_MORE_THEMES;
const STEPS: usize = 60;
const EPISODES_AT_ONCE: usize = 3;
/// The sets of steps, of which each episode uses one. A step that is listed twice is twice as likely.
const THEMES: [&[Step]; 6] = [
    topics::STEPS,
    logs::STEPS,
    groups::CLASSIC,
    groups::CONSUMER,
    transactions::STEPS,
    security::STEPS,
];
/// Each of these themes has a run of seeds to itself, so one that is added at the end changes no other episode.
const MORE_THEMES: &[&[Step]] = &[group_settings::STEPS, share_groups::STEPS, share_fetch::STEPS];

fn all_themes() -> impl Iterator<Item = &'static [Step]> {
    THEMES.iter().chain(MORE_THEMES).copied()
}

/// Returns the position of a seed's theme in [`all_themes`].
fn theme_of(seed: u64) -> usize {
    match (seed % DEFAULT_SEEDS).checked_sub(FIRST_OF_MORE_THEMES) {
        Some(index) => THEMES.len() + (index / EPISODES_PER_THEME) as usize,
        None => seed as usize % THEMES.len(),
    }
}

fn numbers(variable: &str) -> Option<Vec<u64>> {
    std::env::var(variable).ok().map(|text| {
        text.split(',')
            .map(|word| word.parse().expect(variable))
            .collect()
    })
}

/// Runs one episode for each seed against a broker, and returns their exchanges. Each episode has its own topics,
/// groups and users, so episodes can run concurrently. Those of one theme share a thread, though: Kafka verifies
/// concurrent transactions in one request, and gives all of them the error codes of the first one's version.
fn play(address: &str, seeds: &[u64], start_ms: i64) -> BTreeMap<u64, Vec<Exchange>> {
    let episode = |&seed: &u64| {
        let mut world = World::new(address, seed, start_ms);
        let steps = all_themes().nth(theme_of(seed)).unwrap();
        world.sends_zeros = WITH_ZEROS.contains(&(seed % DEFAULT_SEEDS));
        let has_transactions = steps.iter().any(|(api, _)| *api == "EndTxn");
        if has_transactions && world.sends_zeros {
            transactions::init_twice_with_zeros(&mut world);
        }
        while world.transcript.len() < STEPS && !world.is_over {
            world.step(steps);
        }
        if has_transactions && !world.is_over {
            transactions::init_in_a_wrong_epoch(&mut world);
        } else if world.sends_zeros && !world.is_over && steps.iter().any(|(api, _)| *api == "Fetch") {
            logs::fetch_as_replica_0(&mut world);
        }
        if steps.iter().any(|(api, _)| *api == "DeleteRecords") && !world.is_over {
            logs::produce_twice(&mut world);
            logs::produce_unreadable_frames(&mut world);
        }
        (seed, world.transcript)
    };
    std::thread::scope(|scope| {
        let play_share = move |thread| {
            let is_ours = |seed: &&u64| theme_of(**seed) % EPISODES_AT_ONCE == thread;
            Vec::from_iter(seeds.iter().filter(is_ours).map(episode))
        };
        let threads: Vec<_> = (0..EPISODES_AT_ONCE)
            .map(|thread| scope.spawn(move || play_share(thread)))
            .collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[derive(Default)]
struct Comparison {
    /// The APIs and versions of the exchanges that agreed.
    agreed: Vec<(&'static str, i16)>,
    refused: usize,
    intended: BTreeSet<usize>,
    faults: String,
}

impl Comparison {
    /// Compares the exchanges of one episode. Stops at a difference that may have left the two brokers in different
    /// states.
    fn compare(&mut self, seed: u64, kafka: &[Exchange], ours: &[Exchange]) {
        for (step, (kafka, ours)) in kafka.iter().zip(ours).enumerate() {
            let Exchange {
                api,
                version,
                request,
                ..
            } = ours;
            assert_eq!(
                (kafka.api, kafka.version),
                (*api, *version),
                "seed {seed} drew other steps"
            );
            let differences = reply::differences(&kafka.reply, &ours.reply);
            let mut goes_on = true;
            for difference in &differences {
                match INTENDED
                    .iter()
                    .position(|intended| intended.covers(ours, difference))
                {
                    Some(index) => {
                        self.intended.insert(index);
                        // The states differ if only the node accepted the request, or if the two assigned a member
                        // different partitions.
                        goes_on &= difference.ours != "NONE" && !difference.path.starts_with(".assignment.");
                    }
                    None => {
                        writeln!(
                            self.faults,
                            "seed {seed}, step {step}, {api} v{version}: {difference}\n    {request}"
                        )
                        .unwrap();
                        goes_on &= ours.only_reads();
                    }
                }
            }
            if !goes_on {
                return;
            }
            if differences.is_empty() {
                self.agreed.push((api, *version));
                self.refused += usize::from(reply::has_error(&ours.reply));
            }
        }
    }
}

#[test]
fn every_advertised_api_has_a_generator() {
    let generated: BTreeSet<_> = all_themes().flatten().map(|(api, _)| *api).collect();
    let missing = raudal::broker::api::versions()
        .into_iter()
        .map(|(name, _)| name)
        .filter(|name| !generated.contains(name));
    assert_eq!(Vec::from_iter(missing), [""; 0]);
}

#[test]
#[ignore = "needs Java and Maven, to run Apache Kafka"]
fn a_node_answers_as_kafka_does() {
    let only = numbers("RAUDAL_TEST_SEED");
    let count = numbers("RAUDAL_TEST_SEEDS");
    let seeds = only
        .clone()
        .unwrap_or(Vec::from_iter(0..count.map_or(DEFAULT_SEEDS, |count| count[0])));
    let mut kafka = brokers::Kafka::launch();
    let node = brokers::node();
    let start_ms = support::now_ms();
    let ours = play(&brokers::prepared(node.address()), &seeds, start_ms);
    let theirs = play(&brokers::prepared(kafka.address()), &seeds, start_ms);

    let mut comparison = Comparison::default();
    seeds
        .iter()
        .for_each(|seed| comparison.compare(*seed, &theirs[seed], &ours[seed]));
    for seed in only.iter().flatten() {
        for (step, (kafka, ours)) in theirs[seed].iter().zip(&ours[seed]).enumerate() {
            println!(
                "{seed}/{step} v{} {}\n    Kafka  {}\n    Raudal {}",
                ours.version, ours.request, kafka.reply, ours.reply
            );
        }
    }
    let Comparison {
        agreed,
        refused,
        intended,
        faults,
    } = comparison;
    let versions = BTreeSet::from_iter(&agreed).len();
    println!(
        "{} exchanges agreed, {refused} of them with an error, in {versions} versions of APIs",
        agreed.len()
    );
    assert!(faults.is_empty(), "{faults}");
    if seeds.len() as u64 >= DEFAULT_SEEDS {
        for (name, _) in raudal::broker::api::versions() {
            assert!(
                agreed.iter().any(|(api, _)| *api == name),
                "no exchange of {name} was compared"
            );
        }
        for (index, difference) in INTENDED.iter().enumerate() {
            assert!(
                intended.contains(&index),
                "this difference was not seen: {}",
                difference.case
            );
        }
    }
}
