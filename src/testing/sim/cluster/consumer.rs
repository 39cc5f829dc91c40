//! Consumers that read from leaders and followers, often rewind, and check every record against the history.

use std::rc::Rc;

use super::client::{Connection, back_off};
use super::{Cluster, Partition, draw, milestones, one_in, pick};
use crate::protocol::batch::batches;
use crate::protocol::ids::Offset;
use crate::protocol::wire::*;

/// The result of one fetch.
pub struct Fetched {
    pub records: Vec<u8>,
    /// The offset to fetch next.
    pub next: Offset,
}

impl Cluster {
    /// Fetches once from `offset`, and checks the batches against the history. If the log starts after `offset`, the
    /// result from a leader has no records and the log start offset as the next offset, and the result from a follower
    /// is `None`.
    pub(super) async fn read(
        &self,
        from: &mut Connection,
        partition: Partition,
        offset: Offset,
    ) -> Option<Fetched> {
        let wanted = FetchPartition {
            partition: partition.index,
            fetch_offset: offset,
            partition_max_bytes: pick(&[1000, 100_000, 100_000]),
            ..Default::default()
        };
        let topic = FetchTopic {
            topic: partition.topic.into(),
            partitions: vec![wanted],
            ..Default::default()
        };
        let request = FetchRequest {
            max_wait_ms: 1000,
            min_bytes: 1,
            topics: vec![topic],
            ..Default::default()
        };
        let reply = from.call(&request).await?.responses.pop()?.partitions.pop()?;
        let FetchedPartition {
            error_code,
            high_watermark,
            log_start_offset,
            ..
        } = reply;
        let mut read = Fetched {
            records: reply.records.in_frame(&from.frame).to_vec(),
            next: offset,
        };
        let broker = from.broker;
        tracing::debug!(
            "{partition:?} from {broker} at {offset}: {error_code} {log_start_offset}..{high_watermark}"
        );
        assert_ne!(
            error_code,
            ErrorCode::CORRUPT_MESSAGE,
            "{partition:?} on {broker} at {offset}"
        );
        if error_code == ErrorCode::OFFSET_OUT_OF_RANGE {
            let start = from
                .offset_at(partition, special_timestamp::EARLIEST)
                .await
                .filter(|&start| start > offset)?;
            let was_deleted = partition.is_trimmed() && start <= self.deletions.get().highest_requested;
            assert!(
                partition.expires() || was_deleted,
                "lost: {partition:?} on {broker} starts at {start}"
            );
            milestones::record("skip past retention", partition);
            return Some(Fetched { next: start, ..read });
        }
        if error_code.is_error() {
            return None;
        }
        // A fetch response may end with a partial batch, which is ignored.
        for (header, batch) in batches(&read.records).map_while(Result::ok) {
            assert!(
                header.next_offset() > read.next,
                "{partition:?} on {broker} goes back at {}",
                read.next
            );
            assert!(
                header.next_offset() <= high_watermark,
                "{broker} serves beyond its high watermark"
            );
            assert!(
                header.base_offset <= read.next || partition.is_compacted(),
                "lost: {partition:?} on {broker} skips from {} to {}",
                read.next,
                header.base_offset
            );
            self.history
                .borrow_mut()
                .record_fetched_batch(partition, header, batch);
            read.next = header.next_offset();
        }
        Some(read)
    }

    /// Runs a consumer of `partition` until the faults have ended.
    pub(super) async fn run_consumer(self: Rc<Self>, partition: Partition) {
        let mut offset = Offset(0);
        while !self.is_healed.get() {
            self.consume_from_one_replica(partition, &mut offset).await;
            back_off().await;
        }
    }

    /// Picks a replica, sometimes rewinds `offset`, and fetches from that replica a few times.
    async fn consume_from_one_replica(&self, partition: Partition, offset: &mut Offset) -> Option<()> {
        let found = self.partition_metadata(partition).await?;
        let broker = if one_in(2) {
            found.leader_id
        } else {
            pick(&found.replica_nodes)
        };
        let mut connection = Connection::open(broker).await?;
        if one_in(4) {
            *offset = Offset(draw(0..offset.0 as usize + 1) as i64);
        }
        for _ in 0..draw(1..20) {
            let read = self.read(&mut connection, partition, *offset).await?;
            if broker != found.leader_id && !read.records.is_empty() {
                milestones::record("read from a follower", broker);
            }
            *offset = read.next;
        }
        Some(())
    }
}
