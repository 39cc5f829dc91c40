//! Tests of which topics may be tiered, which manifests are committed, and the record of deleted topics.

use super::*;
use crate::metadata::ProtocolVersion;
use crate::protocol::ids::PartitionIndex;
use crate::protocol::wire::DeleteTopicsRequest;
use crate::storage::remote::{ObjectId, TieredLog};

/// Returns the image of a standalone node with the topic "a", whose only partition is in leader epoch 1.
fn image_with_topic() -> Image {
    let mut image = Image::default();
    start(&mut image, 1);
    create(&mut image, "a", 1, &[]);
    start(&mut image, 1);
    image
}

fn manifest(sequence: u64, epoch: i32, random: u64) -> ObjectId {
    ObjectId {
        sequence,
        leader_epoch: LeaderEpoch(epoch),
        random,
    }
}

/// Returns whether the controller makes `next` the current manifest.
fn commit(image: &mut Image, previous: ObjectId, next: ObjectId) -> bool {
    let key = image.topics["a"].key(PartitionIndex(0));
    let tiered = TieredLog {
        manifest: next,
        ..TieredLog::default()
    };
    run(
        image,
        CommitManifest {
            key,
            previous,
            tiered,
        },
    );
    image.partition(key).unwrap().tiered_or_default().manifest == next
}

#[test]
fn a_topic_is_tiered_only_once_the_protocol_version_and_every_node_allow_it() {
    let is_allowed = |version, has_object_store| {
        let mut image = image_with_topic();
        image.protocol_version = version;
        image.nodes.get_mut(&NodeId(1)).unwrap().has_object_store = has_object_store;
        let tiered = [("remote.storage.enable".to_owned(), "true".to_owned())].into();
        decide_on(&mut image, &NodeConfig::default(), |proposal| {
            proposal.check_tiering(&Default::default(), &tiered).is_ok()
        })
    };
    assert!(is_allowed(ProtocolVersion::TIERING, true));
    assert!(!is_allowed(ProtocolVersion::TIERING, false));
    assert!(!is_allowed(ProtocolVersion::FIRST, true));
}

#[test]
fn a_manifest_counts_only_if_the_current_leader_has_built_it_on_the_current_one() {
    let mut image = image_with_topic();
    let partition_epoch = image.topics["a"].partitions[0].partition_epoch;
    let none = ObjectId::default();
    let first = manifest(1, 1, 7);
    assert!(!commit(&mut image, none, manifest(1, 0, 7)));
    assert!(commit(&mut image, none, first));
    assert!(!commit(&mut image, none, manifest(1, 1, 8)));
    assert!(!commit(&mut image, manifest(1, 1, 8), manifest(2, 1, 9)));
    assert!(commit(&mut image, first, manifest(2, 1, 9)));
    assert!(!commit(&mut image, none, first));
    assert_eq!(image.topics["a"].partitions[0].partition_epoch, partition_epoch);
}

#[test]
fn a_deleted_topic_with_objects_stays_listed_through_a_snapshot_until_they_are_gone() {
    let mut image = image_with_topic();
    create(&mut image, "local", 1, &[]);
    commit(&mut image, ObjectId::default(), manifest(1, 1, 7));
    let topic_id = image.topics["a"].id;
    let mut request = DeleteTopicsRequest::default();
    for name in ["a", "local"] {
        request.topics.push(Default::default());
        request.topics.last_mut().unwrap().name = Some(name.to_owned());
    }
    run(&mut image, request);

    let mut restored = Image::default();
    (image.snapshot_records().iter()).for_each(|record| restored.replay(record).unwrap());
    assert!(restored.topics.is_empty());
    assert_eq!(Vec::from_iter(&restored.remote_deletions), [&topic_id]);
    run(&mut restored, FinishRemoteDeletion { topic_id });
    assert!(restored.remote_deletions.is_empty());
}
