//! Sends one partition's batches from a backup to the leader of its restored topic, from wherever that log ends.

use bytes::Bytes;
use indicatif::ProgressBar;

use super::manifest::{BackedUpPartition, ListedSegment, partition_dir};
use super::requests::{Retries, call, find_leader};
use super::restore::RestoredTopic;
use super::{BackupError, Repository, Result};
use crate::broker::api::backup::RestoreBatchesRequest;
use crate::client::{Cluster, check};
use crate::protocol::batch::batches;
use crate::protocol::ids::{BrokerId, LeaderEpoch, Offset, TopicIdPartition};
use crate::protocol::wire::ErrorCode;
use crate::storage::log::fillers;

/// A request ends with the batch that takes it to this size.
const REQUEST_BYTES: usize = 2 << 20;

/// A partition of a backup, and the topic to fill with it.
pub(super) struct PartitionFill<'a> {
    pub topic: &'a RestoredTopic<'a>,
    pub source_key: TopicIdPartition,
    /// The leader to try first, which spares a lookup of the whole topic for each partition.
    pub first_leader: BrokerId,
    pub partition: &'a BackedUpPartition,
}

impl PartitionFill<'_> {
    pub fn run(&self, cluster: &mut Cluster, repository: &Repository, progress: &ProgressBar) -> Result<()> {
        if self.partition.end == Offset(0) {
            return Ok(());
        }
        let dir = partition_dir(self.source_key);
        let list = (self.partition.list.map(|id| repository.list(&dir, id))).transpose()?;
        let segments = list.unwrap_or_default().segments;
        let first_offset = segments
            .first()
            .map_or(self.partition.end, |first| first.segment.extent.base);
        let mut counted_segments = 0;
        let mut first_leader = Some(self.first_leader);
        Retries::run(cluster, |cluster, retries| {
            let leader = match first_leader.take() {
                Some(leader) => leader,
                None => find_leader(cluster, self.topic.name, self.key())?,
            };
            let mut send = |batches, final_start| self.send(cluster, leader, batches, final_start);
            let mut end = send(Bytes::new(), None)?;
            // A log begins at offset 0 and has no gap, so empty batches stand in for the offsets before the start.
            for filler in fillers(end, first_offset, LeaderEpoch::NONE) {
                end = send(filler.encode().to_vec().into(), None)?;
            }
            for (position, ListedSegment { segment, .. }) in segments.iter().enumerate() {
                if segment.extent.end > end {
                    for piece in split_into_requests(repository.batches(&dir, segment)?) {
                        end = send(piece, None)?;
                    }
                }
                if position == counted_segments {
                    counted_segments += 1;
                    progress.inc(segment.extent.size_bytes);
                    retries.note_progress();
                }
            }
            if end < self.partition.end {
                let reason = format!(
                    "the backup's segments of {} end too early, at offset {end}",
                    self.name()
                );
                return Err(BackupError::Refused(reason));
            }
            send(Bytes::new(), Some(self.partition.start)).map(drop)
        })
    }

    fn key(&self) -> TopicIdPartition {
        TopicIdPartition {
            topic_id: self.topic.id,
            ..self.source_key
        }
    }

    fn name(&self) -> String {
        format!("{}-{}", self.topic.name, self.source_key.index)
    }

    /// Sends one request, and returns the log's committed end.
    fn send(
        &self,
        cluster: &mut Cluster,
        leader: BrokerId,
        batches: Bytes,
        final_start: Option<Offset>,
    ) -> Result<Offset> {
        let request = RestoreBatchesRequest {
            partition: self.key(),
            batches,
            final_start,
        };
        let response = call(cluster.broker(leader)?, &request)?;
        let code = match response.error_code {
            // The log ends elsewhere than it did. The next attempt starts from there.
            ErrorCode::OFFSET_OUT_OF_RANGE => ErrorCode::OFFSET_NOT_AVAILABLE,
            code => code,
        };
        check(code, response.error_message.as_deref(), || {
            format!("restore {}", self.name())
        })?;
        Ok(response.end)
    }
}

/// Cuts a segment between its batches. Anything that is not a batch goes into the last piece, which the node refuses.
fn split_into_requests(mut rest: Bytes) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || {
        let sizes = batches(&rest).map_while(|batch| Some(batch.ok()?.0.size_bytes));
        let mut ends = sizes.scan(0, |end, size| {
            *end += size;
            Some(*end)
        });
        let piece_bytes = ends.find(|&end| end >= REQUEST_BYTES).unwrap_or(rest.len());
        drop(ends);
        (piece_bytes > 0).then(|| rest.split_to(piece_bytes))
    })
}
