//! Fuzzes the objects that describe a backup. An input is the content of a manifest, of a segment list and of the
//! index of that list's first segment. The checksums of the first two are added here.

use std::collections::BTreeMap;

use super::remote::segment;
use super::{SEPARATOR, checksummed, encoded, parts};
use crate::broker::api::backup::ClusterDescription;
use crate::coordinator::group::ExportedGroup;
use crate::metadata::controller::Access;
use crate::protocol::ids::{Offset, TopicIdPartition};
use crate::storage::delivery_state::{StoredRange, StoredState};
use crate::storage::remote::{ObjectName, SegmentIndex};
use crate::storage::stored::{decode, decode_checksummed};
use crate::tools::backup::manifest::*;

pub fn run(input: &[u8]) -> bool {
    let mut parts = parts(input);
    let mut next_part = || parts.next().unwrap_or_default();
    let is_manifest_valid =
        Manifest::decode(&checksummed(MANIFEST_MAGIC, next_part())).is_ok_and(use_manifest);
    let list = decode_checksummed(LIST_MAGIC, &checksummed(LIST_MAGIC, next_part()));
    let is_list_valid = match (list, decode(next_part())) {
        (Ok(list), Ok(index)) => use_list(&list, &index),
        _ => false,
    };
    is_manifest_valid && is_list_valid
}

/// Derives the totals, the names and the queues' states from a manifest. Returns whether its id is that of its cut.
fn use_manifest(mut manifest: Manifest) -> bool {
    let stored = manifest.encode();
    let again = Manifest::decode(&stored).expect("an encoded manifest is valid");
    assert_eq!(again.encode(), stored);
    let mut ends = BTreeMap::new();
    for (key, partition) in manifest.topics.iter().flat_map(BackedUpTopic::keyed_partitions) {
        // A restore cuts the states at the ends of real logs, which are never negative.
        ends.insert(key, partition.end.max(Offset(0)));
        if let Some(list) = partition.list {
            assert_eq!(ListId::parse(&list.to_string()), Some(list));
        }
    }
    assert!(manifest.totals().partitions >= ends.len());
    manifest.queues.retain_mut(|queue| queue.cut_at(&ends));
    (backup_id(manifest.cut_ms), time_of_id(&manifest.id)) == (manifest.id, Some(manifest.cut_ms))
}

/// Names the objects of a list's segments. Returns whether `index` is that of the first segment.
fn use_list(list: &SegmentList, index: &SegmentIndex) -> bool {
    for name in list.segments.iter().flat_map(|listed| listed.segment.objects()) {
        assert!(ObjectName::parse(&name.to_string()).is_none_or(|parsed| parsed == name));
    }
    let first = list.segments.first();
    first.is_some_and(|first| SegmentIndex::decode("index", &index.encode(), &first.segment).is_ok())
}

fn manifest(end: Offset) -> Manifest {
    let cut_ms = 1_769_850_000_120;
    let topic = BackedUpTopic {
        name: "jobs".into(),
        settings: vec![Default::default()],
        partitions: vec![BackedUpPartition {
            end,
            list: Some(ListId::default()),
            ..Default::default()
        }],
        ..Default::default()
    };
    let state = StoredState {
        is_started: true,
        ranges: vec![StoredRange {
            len: 2,
            delivery_count: 1,
            ..Default::default()
        }],
        ..Default::default()
    };
    Manifest {
        id: backup_id(cut_ms),
        cut_ms,
        cluster: ClusterDescription {
            access: Access {
                credentials: vec![Default::default()],
                acls: vec![Default::default()],
                quotas: vec![Default::default()],
            },
            group_settings: vec![Default::default()],
            ..Default::default()
        },
        topics: vec![topic],
        groups: vec![ExportedGroup {
            id: "readers".into(),
            offsets: vec![Default::default()],
        }],
        queues: vec![Queue {
            group_id: "workers".into(),
            partitions: vec![QueuePartition {
                partition: TopicIdPartition::default(),
                state,
            }],
        }],
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let [(first, index, _), (last, ..)] = [0, 3].map(segment);
    let list = SegmentList {
        cut_end: last.extent.end,
        segments: Vec::from([first, last].map(|segment| ListedSegment {
            segment,
            last_batch_crc: 0,
        })),
    };
    vec![[encoded(&manifest(list.cut_end)), encoded(&list), encoded(&index)].join(SEPARATOR)]
}
