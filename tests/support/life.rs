//! Trimming a partition, and watching retention and compaction work on it.

use raudal::protocol::batch::Compression;
use raudal::protocol::ids::Offset;
use raudal::protocol::wire::*;

use super::{Node, Partition, Stop, Stored, headers, keyed_batch, newest, now_ms, stored, wait_for};

pub const MINUTE_MS: i64 = 60_000;
pub const HOUR_MS: i64 = 60 * MINUTE_MS;
/// Makes retention and compaction look for work often.
pub const EAGER: &[&str] =
    &["--set", "log.retention.check.interval.ms=50", "--set", "log.cleaner.backoff.ms=50"];

impl Node {
    /// Restarts an [`EAGER`] node of one shard, and connects to `partition` again.
    pub fn restart_eager(&mut self, how: Stop, partition: &Partition) -> Partition {
        self.stop(how);
        self.start_again(1, EAGER);
        self.partition(&partition.topic, partition.index)
    }

    /// A compacted partition that rolls after a minute and is cleaned at once, unless `configs` differ.
    pub fn compacted_partition(&self, configs: &[(&str, &str)]) -> Partition {
        let usual =
            [("cleanup.policy", "compact"), ("segment.ms", "60000"), ("min.cleanable.dirty.ratio", "0")];
        let usual = usual.into_iter().filter(|(name, _)| configs.iter().all(|(given, _)| given != name));
        self.new_partition(&usual.chain(configs.iter().copied()).collect::<Vec<_>>())
    }

    /// Waits until an [`EAGER`] node of one shard has had its chance to compact and expire every partition.
    /// A round may be under way already, so it takes two.
    pub fn wait_for_upkeep(&self) {
        for _ in 0..2 {
            let mut compacted = self.compacted_partition(&[]);
            compacted.put(HOUR_MS, "a=1 a=2");
            compacted.put(0, "b=1");
            let mut expired = self.new_partition(&[("retention.ms", "1")]);
            expired.put(HOUR_MS, "a=1");
            compacted.wait_for_offsets(&[1, 2]);
            expired.wait_for_start(1);
        }
    }
}

impl Partition {
    /// Appends a [`keyed_batch`] of this age.
    #[track_caller]
    pub fn put(&mut self, age_ms: i64, words: &str) -> i64 {
        self.append(&keyed_batch(Compression::None, now_ms() - age_ms, words))
    }

    #[track_caller]
    pub fn start_offset(&mut self) -> i64 {
        let listed = self.list(special_timestamp::EARLIEST);
        assert_eq!(listed.error_code, ErrorCode::NONE);
        listed.offset.0
    }

    /// The records that a consumer gets from the start to the end.
    #[track_caller]
    pub fn records(&mut self) -> Vec<Stored> {
        let mut all = Vec::new();
        let mut next = self.start_offset();
        let end = self.end_offset();
        while next < end {
            let bytes = match self.fetch(next) {
                Err(ErrorCode::OFFSET_OUT_OF_RANGE) if self.start_offset() > next => return self.records(),
                fetched => fetched.unwrap(),
            };
            all.extend(stored(&bytes).into_iter().filter(|record| record.offset >= next));
            let after = headers(&bytes).last().map_or(next, |header| header.next_offset().0);
            assert!(after > next, "a consumer is stuck at offset {next} of {end}");
            next = after;
        }
        all
    }

    #[track_caller]
    pub fn offsets(&mut self) -> Vec<i64> {
        self.records().iter().map(|record| record.offset).collect()
    }

    #[track_caller]
    pub fn wait_for_offsets(&mut self, expected: &[i64]) {
        let found = wait_for(&format!("only the offsets {expected:?} to remain"), || {
            Some(self.offsets()).filter(|found| found.iter().all(|offset| expected.contains(offset)))
        });
        assert_eq!(found, expected);
    }

    #[track_caller]
    pub fn wait_for_start(&mut self, expected: i64) {
        let what = format!("the log to start at {expected}");
        assert_eq!(
            wait_for(&what, || Some(self.start_offset()).filter(|&start| start >= expected)),
            expected
        );
    }

    /// The start after a DeleteRecords, or the error that refused it.
    #[track_caller]
    pub fn trim_in(&mut self, version: i16, offset: i64) -> Result<i64, ErrorCode> {
        let partitions = vec![PartitionToTrim { partition_index: self.index, offset: Offset(offset) }];
        let topics = vec![TopicToTrim { name: self.topic.name.clone(), partitions }];
        let request = DeleteRecordsRequest { topics, timeout_ms: 30_000 };
        let trimmed = self.connection.call_in(version, &request).topics[0].partitions.remove(0);
        assert_eq!(trimmed.partition_index, self.index);
        if trimmed.error_code.is_error() { Err(trimmed.error_code) } else { Ok(trimmed.low_watermark.0) }
    }

    #[track_caller]
    pub fn trim(&mut self, offset: i64) -> Result<i64, ErrorCode> {
        self.trim_in(newest::<DeleteRecordsRequest>(), offset)
    }
}
