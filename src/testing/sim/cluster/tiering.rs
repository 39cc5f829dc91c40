//! The object store's part in a run with tiered topics: its faults, and the check of what it holds in the end.
//!
//! The clients need no part of their own. They read from any offset of any replica, and so also from the store.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;

use super::scenario::EXPIRING_BYTES;
use super::{Cluster, Partition, Sim, milestones, one_in, pick, sleep_ms, with_timeout, world};
use crate::protocol::batch::batches;
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};
use crate::protocol::wire::MetadataRequest;
use crate::runtime::env::Runtime;
use crate::storage::remote::{
    Extent, Manifest, ObjectKind, ObjectName, Page, RemoteSegment, SegmentIndex, partition_dir, topic_dir,
};
use crate::testing::sim::object_store::MAX_DELAY;

/// A deleted topic's objects are removed twice, at least 500 ms apart in a simulation. An upload that was under way is
/// certain to be removed only if it arrives within this time.
const LATEST_REMOVED_UPLOAD_MS: i64 = 400;
/// How long the store gets to reach its final state, before the nodes are restarted and again after that.
const SETTLING_TIMES: [Duration; 2] = [Duration::from_secs(4), Duration::from_secs(40)];

/// The reason why the store is not in its final state yet.
type Unsettled = String;

/// Returns the remote segments in `dir`, if it holds one manifest, the objects which that names, and nothing else. Moves
/// their names out of `unexplained`.
fn segments_in(dir: &str, unexplained: &mut BTreeSet<String>) -> Result<Vec<RemoteSegment>, Unsettled> {
    let in_dir = |path: &String| ObjectName::parse(path.strip_prefix(dir)?.strip_prefix('/')?);
    let Some(name) = (unexplained.iter().filter_map(in_dir)).find(|name| name.kind == ObjectKind::Manifest)
    else {
        return Ok(Vec::new());
    };
    let mut take = |name: ObjectName| {
        let path = name.in_dir(dir);
        unexplained.remove(&path);
        world(|world| world.bucket.bytes_of(&path)).map_err(|error| format!("lost: {error}"))
    };
    let manifest = Manifest::decode(dir, &take(name)?, name).unwrap();
    let mut segments = Vec::new();
    for page in &manifest.pages {
        segments.extend(Page::decode(dir, &take(page.object())?, page).unwrap().segments);
    }
    segments.extend(manifest.latest);
    for name in segments.iter().flat_map(RemoteSegment::objects) {
        take(name)?;
    }
    Ok(segments)
}

impl Cluster {
    /// Takes the store down and up again, and varies how many of its requests go wrong, until the faults have ended.
    pub(super) async fn disturb_object_store(&self) {
        while !self.is_healed.get() {
            let (is_down, fault_rate) = (one_in(5), pick(&[0, 20, 100, 300]));
            if is_down {
                milestones::record("object store down", ());
            }
            world(|world| (world.bucket.is_down, world.bucket.fault_rate) = (is_down, fault_rate));
            sleep_ms(100..4000).await;
        }
    }

    pub(super) fn heal_object_store(&self) {
        world(|world| (world.bucket.is_down, world.bucket.fault_rate) = (false, 0));
    }

    /// Waits until the store holds every committed record that has not expired, and no orphan.
    ///
    /// A request that lands after its leader's search for orphans is found only by a much later search, or by the next
    /// leader's. So if orphans remain, the nodes are restarted once.
    pub(super) async fn verify_object_store(&self) {
        Sim::sleep(MAX_DELAY).await;
        if let Err(reason) = self.wait_until_store_settles(SETTLING_TIMES[0]).await {
            milestones::record("restart to settle the object store", reason);
            join_all(self.nodes.iter().map(|node| node.stop_cleanly())).await;
            self.nodes.iter().for_each(|node| node.start());
            let settled = self.wait_until_store_settles(SETTLING_TIMES[1]).await;
            settled.unwrap_or_else(|reason| panic!("{reason}"));
            with_timeout("full ISRs", self.wait_for_full_isrs(pick(&self.nodes).host)).await;
        }
        if world(|world| world.bucket.downloads_to_files) > 0 {
            milestones::record("read from the object store", ());
        }
    }

    async fn wait_until_store_settles(&self, limit: Duration) -> Result<(), Unsettled> {
        let deadline = Sim::now() + limit;
        loop {
            match self.check_object_store().await {
                Err(_) if Sim::now() < deadline => sleep_ms(250..800).await,
                outcome => return outcome,
            }
        }
    }

    async fn check_object_store(&self) -> Result<(), Unsettled> {
        let metadata = self.call_any_node(&MetadataRequest::default()).await;
        let topics = metadata.ok_or("no progress: the nodes do not answer")?.topics;
        let mut unexplained = self.objects_of_topics();
        let mut checked = BTreeMap::new();
        for topic in &topics {
            for (index, _) in PartitionIndex::enumerate(&topic.partitions) {
                let topic_id = topic.topic_id;
                let dir = partition_dir(TopicIdPartition { topic_id, index });
                let segments = segments_in(&dir, &mut unexplained)?;
                checked.insert(
                    (topic.name.as_deref().unwrap_or_default(), index.0),
                    (dir, segments),
                );
            }
        }
        if let Some(orphan) = unexplained.first() {
            return Err(format!("orphan: {orphan} and {} more", unexplained.len() - 1));
        }
        for partition in self.scenario.all_partitions() {
            let found = checked.get(&(partition.topic, partition.index));
            let (dir, segments) = found.ok_or("no progress: a topic is not in the metadata")?;
            self.check_remote_batches(partition, dir, segments);
            self.check_remote_extent(partition, segments)?;
        }
        Ok(())
    }

    /// Returns the names of the objects that belong to topics, apart from uploads that outlasted their topic's deletion.
    fn objects_of_topics(&self) -> BTreeSet<String> {
        let deleted = self.deleted_topics.borrow();
        let is_excused = |name: &str, modified_ms| {
            (deleted.iter()).any(|(id, at_ms)| {
                name.starts_with(&topic_dir(*id)) && modified_ms > at_ms + LATEST_REMOVED_UPLOAD_MS
            })
        };
        world(|world| {
            let objects = world.bucket.objects.iter();
            objects
                .filter(|(name, object)| name.starts_with("topics/") && !is_excused(name, object.modified_ms))
                .map(|(name, _)| name.clone())
                .collect()
        })
    }

    /// Panics unless the segments' batches follow each other without a gap, and agree with their indexes and the history.
    fn check_remote_batches(&self, partition: Partition, dir: &str, segments: &[RemoteSegment]) {
        let mut next = segments.first().map(|first| first.extent.base);
        for segment in segments {
            let read =
                |kind| world(|world| world.bucket.bytes_of(&segment.object(kind).in_dir(dir))).unwrap();
            let bytes = read(ObjectKind::Log);
            for chunk in SegmentIndex::decode(dir, &read(ObjectKind::Index), segment)
                .unwrap()
                .chunks
            {
                assert!(chunk.matches(&bytes[chunk.bytes().start as usize..chunk.bytes().end as usize]));
            }
            for (header, batch) in batches(&bytes).map(Result::unwrap) {
                let expected = next.replace(header.next_offset());
                assert_eq!(
                    Some(header.base_offset),
                    expected,
                    "gap: {partition:?} in the object store"
                );
                if self.scenario.partitions.contains(&partition) {
                    self.history
                        .borrow_mut()
                        .record_fetched_batch(partition, header, batch);
                }
            }
            assert_eq!(
                Some(segment.extent.end),
                next,
                "gap: {partition:?} in the object store"
            );
        }
    }

    /// Checks that uploads have reached the partition's end, and that exactly the right segments have gone from its start.
    fn check_remote_extent(&self, partition: Partition, segments: &[RemoteSegment]) -> Result<(), Unsettled> {
        let deletions = Some(self.deletions.get()).filter(|_| partition.is_trimmed());
        let deletions = deletions.unwrap_or_default();
        let committed_end = self.history.borrow().committed_end(partition);
        let Some(all) = Extent::of_all(segments.iter().map(|segment| segment.extent)) else {
            let may_be_empty = partition.is_compacted() || committed_end <= deletions.highest_requested;
            return may_be_empty
                .then_some(())
                .ok_or(format!("not uploaded: all of {partition:?}"));
        };
        assert!(
            !partition.is_compacted(),
            "{partition:?} is not tiered, but was uploaded"
        );
        assert!(
            partition.expires() || all.base <= deletions.highest_requested,
            "lost: {partition:?} starts at {} in the object store",
            all.base
        );
        let first = segments[0].extent;
        if all.end < committed_end {
            Err(format!("not uploaded: {partition:?} from {} on", all.end))
        } else if first.end <= deletions.highest_acknowledged
            || partition.expires() && all.size_bytes - first.size_bytes >= EXPIRING_BYTES
        {
            Err(format!("not deleted: {partition:?} below {}", first.end))
        } else {
            Ok(())
        }
    }
}
