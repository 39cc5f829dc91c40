//! A directory that stands in for a bucket, and what a tiered partition has uploaded to it.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use raudal::storage::generation::GENERATION_DIR;
use raudal::storage::remote::{Manifest, ObjectKind, ObjectName, Page, RemoteSegment, SegmentIndex};
use tempfile::TempDir;

use super::{Cluster, Node, Topic, WITH_HTTP, temp_dir, wait_for};

/// The settings that make a node upload, delete and search for orphans without delay, and give its manifests pages.
const EAGER_TIERING: [&str; 6] = [
    "log.cleaner.backoff.ms=50",
    "remote.log.manager.task.interval.ms=20",
    "log.retention.check.interval.ms=50",
    "raudal.remote.upload.interval.ms=0",
    "raudal.remote.generation.ms=400",
    "raudal.remote.manifest.page.segments=2",
];
/// The topic settings with which records leave the disk as soon as they are uploaded.
pub const ONLY_REMOTE: [(&str, &str); 2] = [("remote.storage.enable", "true"), ("local.retention.ms", "0")];

pub struct BucketDir(TempDir);

/// The remote segments of a partition.
#[derive(Default)]
pub struct Uploaded {
    pub segments: Vec<RemoteSegment>,
    pub indexes: Vec<SegmentIndex>,
    /// The content of the segments' `.log` objects, one after the other.
    pub batches: Vec<u8>,
}

impl BucketDir {
    pub fn create() -> Self {
        let bucket = Self(temp_dir());
        fs::create_dir(bucket.path()).unwrap();
        bucket
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("bucket")
    }

    /// Returns the flags of a node that uses this bucket eagerly. Each of `settings` is `NAME=VALUE`, and replaces the
    /// eager value of that setting.
    pub fn flags(&self, settings: &[&str]) -> Vec<String> {
        let name = |setting: &str| setting.split('=').next().map(str::to_owned);
        let eager =
            (EAGER_TIERING.iter()).filter(|eager| settings.iter().all(|given| name(given) != name(eager)));
        let settings = eager.chain(settings).flat_map(|setting| ["--set", *setting]);
        let url = format!("file://{}", self.path().display());
        settings
            .chain(["--object-store", &url])
            .map(String::from)
            .collect()
    }

    /// Starts a node of one shard with [`Self::flags`].
    pub fn start_node(&self, settings: &[&str]) -> Node {
        Node::start(
            1,
            &Vec::from_iter(self.flags(settings).iter().map(String::as_str)),
        )
    }

    pub fn start_again(&self, node: &mut Node, settings: &[&str]) {
        node.start_again(
            1,
            &Vec::from_iter(self.flags(settings).iter().map(String::as_str)),
        );
    }

    /// Starts three nodes with [`Self::flags`].
    pub fn start_cluster(&self) -> Cluster {
        let mut cluster = Cluster::unstarted(1, &[]);
        cluster.args.extend(self.flags(&[]));
        cluster.args.extend(WITH_HTTP.map(String::from));
        cluster.start(&[1, 2, 3]);
        cluster
    }

    /// Makes every request fail, or makes them work again.
    pub fn set_down(&self, is_down: bool) {
        let mut paths = [self.path(), self.0.path().join("away")];
        paths.rotate_left(usize::from(!is_down));
        fs::rename(&paths[0], &paths[1]).unwrap();
    }

    /// Returns the number of the newest generation whose object is stored, or 0.
    pub fn generation(&self) -> u64 {
        let entries = fs::read_dir(self.path().join(GENERATION_DIR))
            .into_iter()
            .flatten()
            .flatten();
        let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.split_once('-')?.0.parse().ok());
        numbers.max().unwrap_or(0)
    }

    /// Does what the node's log says to do if the other copy of its cluster is gone for good.
    pub fn hand_over_to(&self, node: &Node) {
        const ADVICE: &str = "replace the objects in generation/ by the empty object ";
        node.wait_for_log_line(ADVICE);
        let log = node.process.stderr();
        let object = log
            .split(ADVICE)
            .nth(1)
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap();
        for entry in fs::read_dir(self.path().join(GENERATION_DIR)).unwrap() {
            fs::remove_file(entry.unwrap().path()).unwrap();
        }
        fs::write(self.path().join(object), "").unwrap();
    }

    /// Returns the directory of partition 0.
    pub fn dir_of(&self, topic: &Topic) -> PathBuf {
        self.path().join(format!("topics/{}/0", topic.id))
    }

    /// Returns the names of the objects of partition 0.
    pub fn objects(&self, topic: &Topic) -> Vec<ObjectName> {
        let entries = fs::read_dir(self.dir_of(topic)).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| ObjectName::parse(entry.file_name().to_str()?))
            .collect()
    }

    /// Reads partition 0, and checks each index against its batches. Returns `None` unless there is one manifest and
    /// it names exactly the objects that are there, as when the leader has finished its work.
    fn read(&self, topic: &Topic) -> Option<Uploaded> {
        let objects = self.objects(topic);
        let content = |name: ObjectName| fs::read(self.dir_of(topic).join(name.to_string())).ok();
        let name = *objects.iter().find(|name| name.kind == ObjectKind::Manifest)?;
        let manifest = Manifest::decode("manifest", &content(name)?, name).unwrap();
        let mut named = vec![name];
        let mut uploaded = Uploaded::default();
        for page in &manifest.pages {
            named.push(page.object());
            let page = Page::decode("page", &content(page.object())?, page).unwrap();
            uploaded.segments.extend(page.segments);
        }
        uploaded.segments.extend(manifest.latest);
        for segment in &uploaded.segments {
            named.extend(segment.objects());
            let batches = content(segment.object(ObjectKind::Log))?;
            let index = content(segment.object(ObjectKind::Index))?;
            let index = SegmentIndex::decode("index", &index, segment).unwrap();
            for chunk in &index.chunks {
                assert!(chunk.matches(&batches[chunk.byte as usize..chunk.bytes().end as usize]));
            }
            uploaded.batches.extend(batches);
            uploaded.indexes.push(index);
        }
        let texts = |names: &[ObjectName]| BTreeSet::from_iter(names.iter().map(ObjectName::to_string));
        (texts(&named) == texts(&objects)).then_some(uploaded)
    }

    /// Waits until partition 0 has the offsets from `start` up to `end` in the bucket, and no orphan. Checks that its
    /// segments have no gap.
    #[track_caller]
    pub fn wait_for_offsets(&self, topic: &Topic, start: i64, end: i64) -> Uploaded {
        let uploaded = wait_for(&format!("the bucket to hold offsets {start}..{end}"), || {
            let uploaded = self.read(topic)?;
            let found = (
                uploaded.segments.first()?.extent.base.0,
                uploaded.segments.last()?.extent.end.0,
            );
            (found == (start, end)).then_some(uploaded)
        });
        assert!(
            uploaded
                .segments
                .is_sorted_by(|one, next| one.extent.end == next.extent.base)
        );
        uploaded
    }

    #[track_caller]
    pub fn wait_until_empty(&self, topic: &Topic) {
        wait_for("the objects to go", || {
            self.objects(topic).is_empty().then_some(())
        });
    }
}

impl Node {
    /// Returns the base offset of the first segment of partition 0 on the disk.
    pub fn first_local_offset(&self, topic: &Topic) -> Option<i64> {
        let entries = fs::read_dir(self.dir_of(topic)).ok()?.flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".log")?.parse().ok())
            .min()
    }

    #[track_caller]
    pub fn wait_for_first_local_offset(&self, topic: &Topic, expected: i64) {
        wait_for(&format!("the first local segment to be {expected}"), || {
            (self.first_local_offset(topic) == Some(expected)).then_some(())
        });
    }
}
