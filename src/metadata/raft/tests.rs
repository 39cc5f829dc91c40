//! The metadata log of a standalone node on a simulated disk, through crashes and damage.

use std::time::Duration;

use super::*;
use crate::metadata::{Node, ProducerIdReservation, ProtocolUpgrade};
use crate::protocol::ids::{NodeId, ProducerId};
use crate::runtime::env::{Runtime, race};
use crate::testing::sim::{self, Faults, Sim, world};

async fn open() -> Result<Quorum<Sim>, QuorumError> {
    let dir = Path::new("/");
    let node = NodeId(1);
    if Quorum::<Sim>::cluster_of(dir, node).await?.is_none() {
        Quorum::<Sim>::create(dir, node, None, None).await?;
    }
    let mut quorum = Quorum::open(dir, node).await?;
    quorum.set_snapshot_after_bytes(2 << 10);
    Ok(quorum)
}

/// Commits an entry that raises the next producer id by one, and returns the new value. The padding makes the log
/// outgrow its snapshot every few commits.
async fn increment(quorum: &mut Quorum<Sim>, padding_bytes: usize) -> Result<i64, QuorumError> {
    let next = ProducerId(quorum.image().next_producer_id.0 + 1);
    let padding = Node {
        shards: vec![Default::default(); padding_bytes / 4],
        ..Node::default()
    };
    quorum.propose(&vec![ProducerIdReservation { next }.into(), padding.into()])?;
    quorum.advance(drop).await?;
    Ok(next.0)
}

#[test]
fn a_commit_survives_crashes_at_any_step_including_founding_and_snapshots() {
    let mut snapshots = 0;
    for seed in 0..25 {
        sim::reset(seed);
        let mut committed = 0;
        let mut cluster_id = None;
        for _ in 0..12 {
            let lifetime = Duration::from_micros(world(|world| world.random.u64(..40_000)));
            world(|world| {
                world.faults = Faults {
                    failed_writes: 10,
                    failed_syncs: 10,
                    ..Faults::default()
                }
            });
            let run_until_crash = async {
                let mut quorum = open().await?;
                assert_eq!(
                    *cluster_id.get_or_insert(quorum.image().cluster_id),
                    quorum.image().cluster_id
                );
                let found = quorum.image().next_producer_id.0;
                assert!(
                    (committed..=committed + 1).contains(&found),
                    "seed {seed}: {found} after {committed}"
                );
                committed = found;
                loop {
                    committed = increment(&mut quorum, 40_000).await?;
                }
            };
            let outcome: Option<Result<(), _>> = sim::run(race(run_until_crash, Sim::sleep(lifetime)));
            assert!(
                matches!(outcome, None | Some(Err(QuorumError::Disk(_)))),
                "seed {seed}: {outcome:?}"
            );
            world(|world| {
                world
                    .random
                    .bool()
                    .then(|| world.files.cut_power(&mut world.random))
            });
        }
        snapshots += usize::from(world(|world| world.files.file("/metadata/snapshot").cached.len()) > 40_000);
    }
    assert!(snapshots > 10, "only {snapshots} runs took a snapshot");
}

#[test]
fn an_unknown_protocol_version_in_the_log_or_the_snapshot_stops_the_node() {
    let version = ProtocolVersion(ProtocolVersion::NEWEST.0 + 1);
    let upgrade = vec![Record::from(ProtocolUpgrade { version })];
    let assert_refused = |error: Option<QuorumError>| {
        let refusal = error.expect("a refusal").to_string();
        assert!(
            refusal.contains(&format!("uses protocol version {version}, and this release")),
            "{refusal}"
        );
    };

    sim::reset(1);
    assert_refused(sim::run(async {
        let mut quorum = open().await.unwrap();
        quorum.propose(&upgrade).unwrap();
        quorum.advance(drop).await.err()
    }));
    assert_refused(sim::run(open()).err());

    sim::reset(1);
    sim::run(Quorum::<Sim>::found(Path::new("/"), NodeId(1), upgrade)).unwrap();
    assert_refused(sim::run(open()).err());
}

#[test]
fn damage_to_any_committed_entry_stops_the_start() {
    sim::reset(1);
    let before_bytes = sim::run(async {
        let mut quorum = open().await.unwrap();
        let before_bytes = quorum.wal.size_bytes() as usize;
        increment(&mut quorum, 0).await.unwrap();
        before_bytes
    });
    world(|world| world.files.file("/metadata/log").cached[before_bytes + 20] ^= 1);
    let refusal = sim::run(open()).err().unwrap().to_string();
    assert!(
        refusal.starts_with(&format!(
            "/metadata/log is damaged: the frame at byte {before_bytes} is bad"
        )),
        "{refusal}"
    );
}

#[test]
fn a_log_that_has_lost_its_synced_end_stops_the_start() {
    sim::reset(1);
    let before_bytes = sim::run(async {
        let mut quorum = open().await.unwrap();
        let before_bytes = quorum.wal.size_bytes() as usize;
        increment(&mut quorum, 0).await.unwrap();
        before_bytes
    });
    world(|world| world.files.file("/metadata/log").cached.truncate(before_bytes));
    let refusal = sim::run(open()).err().unwrap().to_string();
    assert!(
        refusal.contains(&format!("were synced, but only {before_bytes} can be read")),
        "{refusal}"
    );
}

#[test]
fn a_directory_that_is_not_this_nodes_is_refused() {
    let refusal = |change: fn(String) -> String| {
        sim::reset(1);
        sim::run(open()).unwrap();
        world(|world| {
            let file = world.files.file("/meta.properties");
            file.cached = change(String::from_utf8(file.cached.clone()).unwrap()).into();
        });
        sim::run(open()).err().unwrap().to_string()
    };
    assert!(refusal(|text| text.replace("node.id=1", "node.id=2")).contains("pass --node-id 2"));
    assert!(refusal(|text| text.replace("raudal.format=2", "raudal.format=3")).contains("has data format 3"));
    assert!(refusal(|text| text.replace("raudal.format", "version")).contains("Apache Kafka"));
    sim::run(Sim::remove_file(Path::new("/meta.properties"))).unwrap();
    assert!(
        sim::run(open())
            .err()
            .unwrap()
            .to_string()
            .contains("holds data but no meta.properties")
    );
}

#[test]
fn invalid_bytes_in_meta_properties_stop_the_start() {
    sim::reset(1);
    sim::run(open()).unwrap();
    world(|world| world.files.file("/meta.properties").cached.extend(b"# \xff\n"));
    let refusal = sim::run(open()).err().unwrap().to_string();
    assert!(
        refusal.starts_with("/meta.properties is damaged: it is not valid UTF-8"),
        "{refusal}"
    );
}
