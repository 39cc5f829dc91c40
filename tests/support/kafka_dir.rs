//! Builds a log directory like one that a stopped Kafka leaves, for the states in which a real Kafka is hard to stop.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use raudal::protocol::batch::{BatchBuilder, Compression, Header, Marker};
use raudal::protocol::ids::{LeaderEpoch, Offset, ProducerId, ProducerIdAndEpoch, Uuid};
use raudal::protocol::wire::{Wire, Writer};
use tempfile::TempDir;

use super::{Node, Process, Topic, altered, keyed_batch, now_ms, raudal, serve, temp_dir};

pub const METADATA_LOG: &str = "__cluster_metadata-0/00000000000000000000.log";

pub struct KafkaDir {
    dir: TempDir,
    /// The offset of the next metadata record.
    pub metadata_end: i64,
}

/// Encodes values one after another. The first argument says whether to use Kafka's flexible encoding.
#[macro_export]
macro_rules! encoded {
    ($flexible:expr $(, $value:expr)*) => {
        $crate::support::encode_with($flexible, |_to| { $(raudal::protocol::wire::Wire::write(&$value, _to);)* })
    };
}

pub fn encode_with(flexible: bool, write: impl FnOnce(&mut Writer<'_>)) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(&mut Writer::new(&mut bytes, &mut Vec::new(), 0, flexible));
    bytes
}

/// Returns a batch of one record at this offset.
pub fn raw_batch(offset: i64, key: Option<&[u8]>, value: Option<&[u8]>) -> Vec<u8> {
    let mut builder = BatchBuilder::default();
    let mut batch = Vec::new();
    builder.push(now_ms(), key, value, &[]);
    builder.finish(Compression::None, None, &mut batch).unwrap();
    placed(&batch, offset, 0)
}

/// Returns a copy of `batch` with this base offset and leader epoch.
pub fn placed(batch: &[u8], offset: i64, epoch: i32) -> Vec<u8> {
    altered(batch, |header, _| {
        header.base_offset = Offset(offset);
        header.leader_epoch = LeaderEpoch(epoch);
    })
}

/// Returns a [`keyed_batch`] at this offset.
pub fn batch_at(offset: i64, words: &str) -> Vec<u8> {
    placed(&keyed_batch(Compression::None, now_ms(), words), offset, 0)
}

pub fn in_transaction(batch: &[u8], producer_id: i64) -> Vec<u8> {
    altered(batch, |header, _| {
        let producer_id = ProducerId(producer_id);
        *header = Header {
            producer_id,
            producer_epoch: 0,
            base_sequence: 0,
            ..header.with_transactional()
        };
    })
}

pub fn marker_at(offset: i64, producer_id: i64, commits: bool) -> Vec<u8> {
    let (header, body) = Marker {
        commits,
        coordinator_epoch: 9,
    }
    .batch(ProducerIdAndEpoch::new(ProducerId(producer_id), 0), now_ms());
    placed(&[&header.encode()[..], &body].concat(), offset, 0)
}

/// Returns the path of a partition's segment with this base offset, relative to the log directory.
pub fn segment(topic: &Topic, index: usize, base: i64) -> String {
    format!("{}-{index}/{base:020}.log", topic.name)
}

impl KafkaDir {
    pub fn new(broker: i32) -> Self {
        let kafka = Self {
            dir: temp_dir(),
            metadata_end: 0,
        };
        kafka.append(
            "meta.properties",
            format!("#\nnode.id={broker}\nversion=1\ncluster.id=first\n"),
        );
        kafka
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn root(&self) -> &str {
        self.dir.path().to_str().unwrap()
    }

    pub fn append(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(self.path(name))
            .unwrap();
        file.write_all(bytes.as_ref()).unwrap();
    }

    /// Adds a metadata record of version 0. `fields` must end with the count of tagged fields.
    pub fn record(&mut self, kind: u8, fields: Vec<u8>) {
        self.record_in(0, kind, fields);
    }

    pub fn record_in(&mut self, version: u8, kind: u8, fields: Vec<u8>) {
        self.append(
            METADATA_LOG,
            raw_batch(
                self.metadata_end,
                None,
                Some(&[vec![1, kind, version], fields].concat()),
            ),
        );
        self.metadata_end += 1;
    }

    /// Adds the metadata records of a topic. Each partition is given as its replicas and the number of them, from the
    /// first, that are in the ISR. Every leader epoch is 5.
    pub fn placed_topic(&mut self, name: &str, partitions: &[(&[i32], usize)]) -> Topic {
        let id = Uuid::generate(|| fastrand::u64(..));
        self.record(2, encoded!(true, name.to_owned(), id, 0u8));
        for (index, (replicas, in_sync)) in (0i32..).zip(partitions) {
            let all = replicas.to_vec();
            let in_sync = replicas[..*in_sync].to_vec();
            let none = Vec::<i32>::new();
            self.record(
                3,
                encoded!(
                    true,
                    index,
                    id,
                    all,
                    in_sync,
                    none,
                    none,
                    replicas[0],
                    5i32,
                    0i32,
                    0u8
                ),
            );
        }
        Topic {
            name: name.into(),
            id,
        }
    }

    /// Adds a topic whose partitions are empty and all on broker 1.
    pub fn topic(&mut self, name: &str, partitions: usize) -> Topic {
        let topic = self.placed_topic(name, &vec![(&[1][..], 1); partitions]);
        (0..partitions).for_each(|index| self.create_partition_dir(&topic, index));
        topic
    }

    /// Creates a partition's directory with its `partition.metadata`.
    pub fn create_partition_dir(&self, topic: &Topic, index: usize) {
        let path = format!("{}-{index}/partition.metadata", topic.name);
        self.append(&path, format!("version: 0\ntopic_id: {}", topic.id));
    }

    /// Adds a metadata record that sets or removes a setting of the resource with this type and name.
    pub fn set(&mut self, (kind, resource): (i8, &str), name: &str, value: Option<&str>) {
        let value = value.map(str::to_owned);
        self.record(
            4,
            encoded!(true, kind, resource.to_owned(), name.to_owned(), value, 0u8),
        );
    }

    /// Adds a metadata record that has the fields in `head` and one tagged field.
    pub fn record_tagged(&mut self, kind: u8, head: Vec<u8>, tag: u32, value: &impl Wire) {
        self.record(
            kind,
            [head, vec![1], encode_with(true, |to| to.tagged_field(tag, value))].concat(),
        );
    }

    pub fn import_into(&self, data_dir: &std::path::Path, args: &[&str]) -> Process {
        Process::spawn(
            raudal()
                .args(["log", "import", self.root(), "--data-dir"])
                .arg(data_dir)
                .args(args),
        )
    }

    /// Imports the directory and starts a node on the result. Returns the node and the import's warnings.
    #[track_caller]
    pub fn imported(&self, args: &[&str]) -> (Node, String) {
        self.imported_and_served_with(args, &[])
    }

    #[track_caller]
    pub fn imported_and_served_with(&self, args: &[&str], serve_args: &[&str]) -> (Node, String) {
        let mut warnings = String::new();
        let node = Node::start_command(|dir| {
            let mut import = self.import_into(dir, args);
            assert!(import.wait().success());
            warnings = import.stderr();
            Process::spawn(raudal().args(["log", "verify"]).arg(dir)).assert_succeeds();
            serve(dir, 2, serve_args)
        });
        (node, warnings)
    }

    /// Checks that an import fails with these words, and leaves nothing in the data directory but its lock file.
    #[track_caller]
    pub fn assert_refused(&self, args: &[&str], words: &[&str]) {
        let target = temp_dir();
        self.import_into(target.path(), args).assert_fails_with(words);
        let left = fs::read_dir(target.path())
            .unwrap()
            .map(|entry| entry.unwrap().file_name());
        assert_eq!(left.filter(|name| name != ".lock").count(), 0);
    }
}
