//! Tests of the objects' formats, and of manifests on the simulator's object store.

use super::*;
use crate::protocol::batch::{BatchBuilder, Compression, Header};
use crate::protocol::ids::{LeaderEpoch, Offset, TopicIdPartition};
use crate::runtime::env::ObjectStore;
use crate::testing::sim::{self, SimObjectStore};

const PAGE_SEGMENTS: usize = 4;

fn id(sequence: u64, epoch: i32) -> ObjectId {
    ObjectId {
        sequence,
        leader_epoch: LeaderEpoch(epoch),
        random: 0xabc,
    }
}

/// Returns a batch of one record, whose timestamp is ten times its offset.
fn batch(offset: i64) -> Vec<u8> {
    let mut builder = BatchBuilder::default();
    builder.push(offset * 10, None, Some(b"value"), &[]);
    let mut bytes = Vec::new();
    let header = builder.finish(Compression::None, None, &mut bytes).unwrap();
    let header = Header {
        base_offset: Offset(offset),
        leader_epoch: LeaderEpoch(offset as i32 / 3),
        ..header
    };
    bytes[..Header::LEN].copy_from_slice(&header.encode());
    bytes
}

/// Returns a remote segment with a batch at each of `offsets`, and two batches in each chunk.
fn segment(id: ObjectId, offsets: &[i64]) -> (RemoteSegment, SegmentIndex, Vec<u8>) {
    let bytes: Vec<u8> = offsets.iter().copied().flat_map(batch).collect();
    let mut builder = IndexBuilder::new(id, 2 * batch(0).len() as u64);
    builder.add(&bytes).unwrap();
    let (entry, index) = builder.finish(Vec::new(), 0).unwrap();
    (entry, index, bytes)
}

#[test]
fn a_name_is_parsed_only_in_the_form_in_which_it_is_written() {
    let name = segment(id(7, 2), &[5, 6]).0.object(ObjectKind::Log);
    let text = "00000000000000000005-00000000000000000007-7-2-0000000000000abc.log";
    assert_eq!(
        (name.to_string().as_str(), ObjectName::parse(text)),
        (text, Some(name))
    );
    for other in [&text[1..], &format!("{text}.tmp"), "notes.txt", ""] {
        assert_eq!(ObjectName::parse(other), None, "{other}");
    }
}

#[test]
fn an_index_finds_offsets_and_notices_any_change_to_a_chunk() {
    let (entry, index, bytes) = segment(id(1, 0), &[0, 1, 2, 5, 6]);
    assert_eq!(
        SegmentIndex::decode("x", &index.encode(), &entry).as_ref(),
        Ok(&index)
    );
    assert_eq!(
        [0, 1, 2, 4, 6, 7].map(|offset| index.chunk_at(Offset(offset))),
        [0, 0, 1, 1, 2, 3]
    );
    let epochs = index.epochs.iter().map(|entry| (entry.epoch.0, entry.start.0));
    assert_eq!(Vec::from_iter(epochs), [(0, 0), (1, 5), (2, 6)]);
    assert_eq!(
        (entry.extent.max_timestamp_ms, entry.last_epoch),
        (60, LeaderEpoch(2))
    );

    let chunk = index.chunks[1];
    let mut content = bytes[chunk.byte as usize..chunk.bytes().end as usize].to_vec();
    assert!(chunk.matches(&content));
    for at in 0..content.len() {
        content[at] ^= 1;
        assert!(!chunk.matches(&content));
        content[at] ^= 1;
    }
}

#[test]
fn the_index_of_another_segment_is_refused() {
    let (entry, ..) = segment(id(1, 0), &[0, 1]);
    for (_, other, _) in [segment(id(2, 0), &[0, 1]), segment(id(1, 0), &[0])] {
        assert!(SegmentIndex::decode("x", &other.encode(), &entry).is_err());
    }
}

#[test]
fn damaged_incomplete_or_misplaced_batches_get_no_index() {
    let add = |bytes: &[u8]| IndexBuilder::new(id(1, 0), CHUNK_BYTES).add(bytes);
    let mut damaged = batch(0);
    damaged[Header::LEN] ^= 1;
    assert!(matches!(add(&damaged), Err(InvalidBatch::Batch(_))));
    assert!(matches!(
        add(&batch(0)[..Header::LEN]),
        Err(InvalidBatch::Incomplete)
    ));
    assert!(matches!(
        add(&[batch(1), batch(1)].concat()),
        Err(InvalidBatch::OutOfOrder(Offset(1)))
    ));
}

/// Runs `test` on a partition that has one remote segment for each offset below `count`, each from a manifest of its
/// own. The replaced manifests are left as orphans.
fn with_segments(count: i64, test: impl AsyncFnOnce(RemoteLog<'_, SimObjectStore>) + 'static) {
    sim::reset(0);
    sim::run(async move {
        let mut log = RemoteLog {
            store: &SimObjectStore,
            cache: &ManifestCache::default(),
            key: TopicIdPartition::default(),
            tiered: TieredLog::default(),
        };
        for offset in 0..count {
            log.tiered = upload(&log, id(offset as u64 + 1, 0), offset).await;
        }
        // The test reads the objects, and not what their writer has cached.
        let cache = &ManifestCache::default();
        test(RemoteLog { cache, ..log }).await;
    });
}

async fn upload(log: &RemoteLog<'_, SimObjectStore>, id: ObjectId, offset: i64) -> TieredLog {
    let (entry, index, bytes) = segment(id, &[offset]);
    let batches = bytes.into();
    let new = NewSegment {
        entry,
        batches,
        index,
    };
    new.upload(log.store, &partition_dir(log.key)).await.unwrap();
    let mut edit = ManifestEdit::begin(log, id).await.unwrap();
    edit.append(&[entry], PAGE_SEGMENTS).await.unwrap();
    edit.store().await.unwrap().tiered
}

async fn object_count() -> usize {
    SimObjectStore.list("topics", None, 1000).await.unwrap().len()
}

#[test]
fn segments_are_found_by_offset_and_time_in_every_page() {
    with_segments(10, async |log| {
        assert_eq!(log.manifest().await.unwrap().pages.len(), 2);
        let base =
            |found: Result<Option<RemoteSegment>, _>| found.unwrap().map(|segment| segment.extent.base.0);
        for offset in 0..=10 {
            let expected = Some(offset).filter(|offset| *offset < 10);
            assert_eq!(base(log.segment_at(Offset(offset)).await), expected);
            assert_eq!(
                base(log.segment_at_time(Offset(0), offset * 10 - 5).await),
                expected
            );
            assert_eq!(base(log.segment_at_time(Offset(offset), 0).await), expected);
        }
    });
}

#[test]
fn removing_segments_gives_up_exactly_the_objects_that_are_no_longer_named() {
    for removed in 0..=10 {
        with_segments(10, async move |mut log| {
            assert_eq!(log.delete_orphans(LeaderEpoch(0)).await, Ok(9));
            let mut edit = ManifestEdit::begin(&log, id(11, 0)).await.unwrap();
            edit.remove_first(Offset(0), |segment| segment.extent.base.0 < removed)
                .await
                .unwrap();
            let StoredManifest { tiered, replaced } = edit.store().await.unwrap();
            log.tiered = tiered;
            log.delete(replaced).await.unwrap();
            assert_eq!(log.delete_orphans(LeaderEpoch(0)).await, Ok(0));

            let left = 10 - removed as usize;
            assert_eq!((tiered.extent.base.0, tiered.extent.end.0), (removed, 10));
            assert_eq!(
                log.segment_at(Offset(0)).await.unwrap().unwrap_or_default(),
                tiered.oldest
            );
            let pages = log.manifest().await.unwrap().pages.len();
            assert_eq!(object_count().await, 2 * left + pages + left.min(1));
        });
    }
}

#[test]
fn a_lost_or_damaged_manifest_is_never_taken_for_an_empty_one() {
    for damaged_content in [None, Some("")] {
        with_segments(10, async move |log| {
            let path = log.path_of(log.tiered.manifest_object().unwrap());
            log.store.delete(&path).await.unwrap();
            if let Some(content) = damaged_content {
                log.store.put(&path, content.into()).await.unwrap();
            }
            let count = object_count().await;
            for error in [
                log.delete_orphans(LeaderEpoch(1)).await.err(),
                log.segment_at(Offset(0)).await.err(),
                ManifestEdit::begin(&log, id(11, 1)).await.err(),
            ] {
                assert!(error.is_some_and(|error| is_unreadable(&error) && error.message.contains(&path)));
            }
            // The earlier manifests are still there, and none of them may stand in for the lost one.
            assert!(log.find_later_objects().await.unwrap().is_none());
            assert_eq!(object_count().await, count);
        });
    }
}

#[test]
fn an_unconfirmed_upload_is_an_orphan_only_once_it_can_never_be_committed() {
    with_segments(1, async |mut log| {
        let winner = upload(&log, id(2, 1), 1).await;
        upload(&log, id(2, 0), 1).await;
        // The deposed leader knows neither of the new leader nor of its upload.
        assert_eq!(log.delete_orphans(LeaderEpoch(0)).await, Ok(0));
        assert_eq!(log.delete_orphans(LeaderEpoch(1)).await, Ok(3));
        log.tiered = winner;
        assert_eq!(log.delete_orphans(LeaderEpoch(1)).await, Ok(1));
        let segment = log.segment_at(Offset(1)).await.unwrap().unwrap();
        assert_eq!(log.index(&segment).await.unwrap().id, id(2, 1));
    });
}
