//! Runs the simulated cluster with many seeds, and checks that the simulation detects each [`Bug`] that a test plants
//! in the production code.
//!
//! `RAUDAL_TEST_SEEDS=10000` runs more seeds. A failure names its seed, and `RAUDAL_TEST_SEED=17` runs that seed alone
//! and prints its logs. `RAUDAL_TEST_FIRST_SEED` sets the first seed, so that a long run can be split into parts.
//! `RAUDAL_TEST_TIERED_ONE_IN=1` gives every seed tiered topics, and `RAUDAL_TEST_QUEUE_ONE_IN=1` a share group.

use std::ops::Range;
use std::panic::{UnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use super::focused_faults::FocusedFault;
use super::milestones::{self, Counts};
use super::scenario::{Scenario, VOTERS};
use super::simulate;
use crate::config::Fsync;
use crate::testing::sim::Bug;

/// The simulator spends much of its time allocating, and the binary's allocator is quicker than the system's.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const DEFAULT_SEEDS: u64 = 50;
/// One seed in this many has tiered topics.
const DEFAULT_TIERED_ONE_IN: u64 = 5;
const DEFAULT_QUEUE_ONE_IN: u64 = 4;
/// The search for a planted bug ends at its first find. Any change to the broker changes which seed that is.
const MAX_SEEDS_TO_CATCH_BUG: u64 = 200;
/// On average, each of the rare events that [`milestones`] counts must be reached at least once in this many seeds.
const SEEDS_PER_OCCURRENCE: u64 = 50;
/// A short run can miss such an event by chance. It then goes on, for at most this many more seeds.
const MAX_EXTRA_SEEDS: usize = 100;

/// Returns the number in an environment variable, if it is set.
fn env_number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{variable} must be a number"))
    })
}

/// Draws the scenario of a seed in which no bug is planted.
fn usual_scenario(seed: u64) -> Scenario {
    let queue_one_in = env_number("RAUDAL_TEST_QUEUE_ONE_IN").unwrap_or(DEFAULT_QUEUE_ONE_IN);
    let tiered_one_in = env_number("RAUDAL_TEST_TIERED_ONE_IN").unwrap_or(DEFAULT_TIERED_ONE_IN);
    let mut scenario = Scenario::draw(queue_one_in as usize);
    scenario.is_tiered = seed.is_multiple_of(tiered_one_in);
    scenario
}

/// Runs one seed, and returns the message of its failure. Returns `None` if it passes.
fn failure(seed: u64, draw_scenario: impl FnOnce() -> Scenario + UnwindSafe) -> Option<String> {
    let outcome = catch_unwind(move || simulate(seed, draw_scenario));
    let unexpected_error = milestones::take_unexpected_error();
    let Err(panic) = outcome else {
        return unexpected_error;
    };
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let literal = panic.downcast_ref::<&str>().copied();
    Some(formatted.or(literal).unwrap_or_default().to_owned())
}

#[test]
fn a_cluster_keeps_its_promises_through_crashes_lost_writes_partitions_and_pauses() {
    if let Some(seed) = env_number("RAUDAL_TEST_SEED") {
        return assert_eq!(
            milestones::with_log_scanner(true, || failure(seed, || usual_scenario(seed))),
            None
        );
    }
    let seeds = env_number("RAUDAL_TEST_SEEDS").unwrap_or(DEFAULT_SEEDS);
    let first = env_number("RAUDAL_TEST_FIRST_SEED").unwrap_or(0);
    let mut counts = Counts::new();
    run_seeds(first..first + seeds, &mut counts);
    let is_too_rare = |count: &u64| *count < seeds / SEEDS_PER_OCCURRENCE;
    for next in (first + seeds..).take(MAX_EXTRA_SEEDS) {
        if !counts.values().any(is_too_rare) {
            break;
        }
        run_seeds(next..next + 1, &mut counts);
    }
    println!("{counts:?}");
    counts.retain(|_, count| is_too_rare(count));
    assert!(
        counts.is_empty(),
        "these milestones are reached too rarely: {counts:?}"
    );
}

/// Runs `seeds` on all cores, and adds the milestones that they reach to `counts`. Panics if any seed fails.
fn run_seeds(seeds: Range<u64>, counts: &mut Counts) {
    let next = AtomicU64::new(seeds.start);
    let work = || {
        let claimed_seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|seed| seeds.contains(seed));
        let failures: Vec<_> = claimed_seeds
            .filter_map(|seed| Some((seed, failure(seed, || usual_scenario(seed))?)))
            .map(|(seed, message)| format!("seed {seed}: {:.200}", message.replace('\n', "")))
            .inspect(|failure| println!("{failure}"))
            .collect();
        (failures, milestones::counts())
    };
    let mut failures = Vec::new();
    thread::scope(|scope| {
        let threads: Vec<_> = (0..thread::available_parallelism().map_or(1, usize::from))
            .map(|_| scope.spawn(|| milestones::with_log_scanner(false, work)))
            .collect();
        for (failed, counted) in threads.into_iter().map(|thread| thread.join().unwrap()) {
            failures.extend(failed);
            counted
                .into_iter()
                .for_each(|(what, count)| *counts.entry(what).or_default() += count);
        }
    });
    assert!(
        failures.is_empty(),
        "{} of the seeds {seeds:?} fail:\n{}",
        failures.len(),
        failures.join("\n")
    );
}

#[test]
fn equal_seeds_give_equal_traces() {
    let trace = |seed| simulate(seed, || usual_scenario(seed));
    let traces = move || milestones::with_log_scanner(false, || (0..2).map(trace).collect::<Vec<_>>());
    let first = traces();
    assert_eq!(first, thread::spawn(traces).join().unwrap());
    assert_ne!(first[0], first[1]);
}

/// Adds to the smallest scenario what some bug needs. At least one seed in five should then expose the bug.
type Focus = fn(&mut Scenario);

/// Runs one seed with three nodes, one partition, random faults, and whatever `focus` changes.
fn failure_with(seed: u64, focus: Focus) -> Option<String> {
    let draw_scenario = move || {
        let mut scenario = Scenario::draw(1);
        scenario.node_count = VOTERS;
        scenario.partitions.truncate(1);
        scenario.has_faults = true;
        scenario.has_watchers = false;
        scenario.has_transactions = false;
        scenario.has_queue = false;
        scenario.recreates_topic = false;
        scenario.has_unclean_topic = false;
        scenario.has_two_dirs = false;
        focus(&mut scenario);
        scenario
    };
    milestones::with_log_scanner(false, || failure(seed, draw_scenario))
}

/// Plants `bug`, and returns the first seed that fails with a message that contains `expected_words`. Panics if there is
/// none. It uses a thread of its own, because a bug stays planted for the life of its thread.
fn assert_caught(bug: Bug, expected_words: &'static str, focus: Focus) -> u64 {
    let search = move || {
        bug.plant();
        let catches = |&seed: &u64| failure_with(seed, focus).is_some_and(|why| why.contains(expected_words));
        (0..MAX_SEEDS_TO_CATCH_BUG).find(catches)
    };
    let seed = thread::spawn(search).join().unwrap();
    seed.unwrap_or_else(|| panic!("no seed catches {bug:?}"))
}

#[test]
fn truncating_to_the_high_watermark_is_caught() {
    assert_caught(Bug::TruncatesToHighWatermark, "lost", |scenario| {
        scenario.only_fault = Some(FocusedFault::LeadersKilledInTurn);
    });
}

#[test]
fn acknowledging_early_is_caught() {
    assert_caught(Bug::AcknowledgesEarly, "lost", |scenario| {
        scenario.only_fault = Some(FocusedFault::LeaderCutOff);
    });
}

#[test]
fn acknowledging_before_the_journal_has_written_is_caught() {
    assert_caught(Bug::AcknowledgesBeforeJournalWrite, "lost", |scenario| {
        scenario.fsync = Fsync::Always;
        scenario.only_fault = Some(FocusedFault::PowerCutDuringSlowWrites);
    });
}

#[test]
fn answering_a_share_consumer_before_the_followers_have_its_acknowledgement_is_caught() {
    assert_caught(Bug::CommitsShareStateEarly, "delivered again", |scenario| {
        scenario.has_queue = true;
        scenario.only_fault = Some(FocusedFault::LeaderCutOff);
    });
}

#[test]
fn delivering_a_locked_record_is_caught() {
    assert_caught(Bug::IgnoresLocks, "held twice", |scenario| {
        scenario.has_queue = true
    });
}

#[test]
fn electing_a_replica_that_has_lost_acknowledgements_is_caught() {
    let focus: Focus = |scenario| {
        scenario.has_queue = true;
        scenario.fsync = Fsync::Never;
        // Each roll syncs records, while the share state stays in the page cache.
        scenario.segment_bytes = 2000;
        scenario.only_fault = Some(FocusedFault::PowerCutAfterFollowersDie);
    };
    let seed = assert_caught(Bug::ElectsOldShareState, "delivered again", focus);
    // This is the test of the copying of share state, which few of the usual seeds need.
    assert_eq!(failure_with(seed, focus), None);
}

#[test]
fn replaying_truncated_data_is_caught() {
    assert_caught(
        Bug::ReplaysTruncatedData,
        "removed records are back",
        |scenario| {
            scenario.fsync = Fsync::Always;
            scenario.only_fault = Some(FocusedFault::PowerCutAfterTruncation);
        },
    );
}

#[test]
fn completing_a_transaction_before_all_its_markers_is_caught() {
    assert_caught(Bug::CompletesEarly, "not atomic", |scenario| {
        scenario.has_transactions = true;
        scenario.only_fault = Some(FocusedFault::LeaderKilledDuringCommit);
    });
}

#[test]
fn serving_without_a_lease_is_caught() {
    assert_caught(Bug::IgnoresLease, "stale leader", |scenario| {
        scenario.has_watchers = true;
        scenario.only_fault = Some(FocusedFault::LeaderCutOff);
    });
}

#[test]
fn handing_over_before_the_successor_has_caught_up_is_caught() {
    // Only a run without faults can expose this bug, because a fault may lose `acks=1` records.
    assert_caught(Bug::HandsOverAtOnce, "has another record", |scenario| {
        scenario.has_faults = false;
        scenario.only_fault = Some(FocusedFault::LeaderStoppedDuringPause);
    });
}

#[test]
fn deleting_a_local_segment_before_its_upload_is_caught() {
    assert_caught(Bug::DeletesBeforeUpload, "lost", |scenario| {
        scenario.is_tiered = true;
        scenario.segment_bytes = 2000;
    });
}
