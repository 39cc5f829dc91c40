//! Sends DeleteRecords requests, and waits for retention and compaction to work on a partition.

use raudal::protocol::batch::Compression;
use raudal::protocol::ids::Offset;
use raudal::protocol::wire::*;

use super::{Node, Partition, Stop, StoredRecord, headers, keyed_batch, newest, now_ms, stored, wait_for};

pub const MINUTE_MS: i64 = 60_000;
pub const HOUR_MS: i64 = 60 * MINUTE_MS;
/// The flags that make retention and compaction look for work every 50 ms.
pub const FREQUENT_CLEANUP: &[&str] = &[
    "--set",
    "log.retention.check.interval.ms=50",
    "--set",
    "log.cleaner.backoff.ms=50",
];

impl Node {
    /// Restarts a node of one shard with [`FREQUENT_CLEANUP`], and reconnects to `partition`.
    pub fn restart_with_frequent_cleanup(&mut self, how: Stop, partition: &Partition) -> Partition {
        self.stop(how);
        self.start_again(1, FREQUENT_CLEANUP);
        self.partition(&partition.topic, partition.index)
    }

    /// Creates a compacted partition that rolls a segment after a minute and is compacted at once. `configs` override
    /// that.
    pub fn compacted_partition(&self, configs: &[(&str, &str)]) -> Partition {
        let usual = [
            ("cleanup.policy", "compact"),
            ("segment.ms", "60000"),
            ("min.cleanable.dirty.ratio", "0"),
        ];
        let usual = usual
            .into_iter()
            .filter(|(name, _)| configs.iter().all(|(given, _)| given != name));
        self.new_partition(&usual.chain(configs.iter().copied()).collect::<Vec<_>>())
    }

    /// Waits until a node of one shard with [`FREQUENT_CLEANUP`] has run retention and compaction on every partition.
    ///
    /// It creates partitions that need cleaning, and waits for them to be cleaned. It does that twice, because the
    /// first pass may have begun before this call.
    pub fn wait_for_cleanup(&self) {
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
    /// Appends a [`keyed_batch`] whose timestamps are `age_ms` in the past, and returns its offset.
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

    /// Returns the records that a consumer gets from the start of the log to its end.
    #[track_caller]
    pub fn records(&mut self) -> Vec<StoredRecord> {
        let mut all = Vec::new();
        let mut next = self.start_offset();
        let end = self.end_offset();
        while next < end {
            let bytes = match self.fetch(next) {
                Err(ErrorCode::OFFSET_OUT_OF_RANGE) if self.start_offset() > next => return self.records(),
                fetched => fetched.unwrap(),
            };
            all.extend(stored(&bytes).into_iter().filter(|record| record.offset >= next));
            let after = headers(&bytes)
                .last()
                .map_or(next, |header| header.next_offset().0);
            assert!(after > next, "a consumer is stuck at offset {next} of {end}");
            next = after;
        }
        all
    }

    #[track_caller]
    pub fn offsets(&mut self) -> Vec<i64> {
        self.records().iter().map(|record| record.offset).collect()
    }

    /// Waits until only records at the `expected` offsets remain, and checks that all of those do.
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
            wait_for(&what, || Some(self.start_offset())
                .filter(|&start| start >= expected)),
            expected
        );
    }

    /// Deletes the records before `offset`. Returns the new log start offset, or the error code.
    #[track_caller]
    pub fn trim_in(&mut self, version: i16, offset: i64) -> Result<i64, ErrorCode> {
        let partitions = vec![PartitionToTrim {
            partition_index: self.index,
            offset: Offset(offset),
        }];
        let topics = vec![TopicToTrim {
            name: self.topic.name.clone(),
            partitions,
        }];
        let request = DeleteRecordsRequest {
            topics,
            timeout_ms: 30_000,
        };
        let trimmed = self.connection.call_in(version, &request).topics[0]
            .partitions
            .remove(0);
        assert_eq!(trimmed.partition_index, self.index);
        if trimmed.error_code.is_error() {
            Err(trimmed.error_code)
        } else {
            Ok(trimmed.low_watermark.0)
        }
    }

    #[track_caller]
    pub fn trim(&mut self, offset: i64) -> Result<i64, ErrorCode> {
        self.trim_in(newest::<DeleteRecordsRequest>(), offset)
    }
}
