//! The log of one coordinator: a partition of an internal topic that the shard leads.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use crate::broker::replicas::{OnlineReplica, Replica, RequiredOffset, Role};
use crate::coordinator::state_machine::LogEntry;
use crate::protocol::batch::{
    BatchBuilder, BatchError, Compression, Header, MAX_STORED_RECORDS_BYTES, Marker, ProducerSequence,
    RecordIter, batches,
};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerIdAndEpoch};
use crate::protocol::wire::{DecodeError, ErrorCode};
use crate::runtime::env::{Disk, race};
use crate::storage::log::{Log, LogError};

/// The records of one operation go into a single batch, so that either all or none are stored. Only if the batch
/// reaches this size do the remaining records start another.
const MAX_BATCH_BYTES: usize = 8 << 20;
const READ_BYTES: usize = 128 << 10;
/// Scratch buffers that have grown past this size are freed after use.
const MAX_KEPT_BUFFER_BYTES: usize = 16 << 10;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Log(#[from] LogError),
    #[error("the batch at offset {0} is damaged: {1}")]
    Batch(Offset, BatchError),
    #[error("the record at offset {0} cannot be read: {1}")]
    Record(Offset, DecodeError),
}

/// Decodes a key and a value into a record, or into `None` for a kind of record that should be skipped.
type Decode<R> = fn(&[u8], Option<&[u8]>) -> Result<Option<R>, DecodeError>;

/// The buffers for encoding a batch, which are reused so that an append does not allocate.
#[derive(Default)]
struct Scratch {
    builder: BatchBuilder,
    key: Vec<u8>,
    value: Vec<u8>,
    batch: Vec<u8>,
}

pub struct CoordinatorLog<D: Disk> {
    leader: OnlineReplica<D>,
    /// The leader epoch in which the coordinator started. It may append only in this epoch.
    pub epoch: LeaderEpoch,
    scratch: RefCell<Scratch>,
}

impl<D: Disk> CoordinatorLog<D> {
    /// Returns the log of `replica` in its current leader epoch, or `None` unless it leads with an open log.
    pub(super) fn of(replica: &Rc<Replica<D>>) -> Option<Self> {
        let leader = replica.online().filter(|_| replica.leads())?;
        Some(Self {
            leader,
            epoch: replica.state().leader_epoch,
            scratch: RefCell::default(),
        })
    }

    /// Returns the replica's present log, which may have been reopened, if it takes records in this leader epoch.
    pub(super) fn current_if_usable(&self) -> Option<Self> {
        Self::of(&self.leader.replica)
            .filter(|current| current.epoch == self.epoch && current.leads_in_its_epoch())
    }

    fn leads_in_its_epoch(&self) -> bool {
        self.leader.role() != Role::Follower && self.leader.log.epochs().latest() == self.epoch
    }

    pub fn partition_log(&self) -> &Log<D> {
        &self.leader.log
    }

    /// Appends `records`, in the transaction of `producer` if there is one. `encode` writes a record's key and value,
    /// and returns whether it has a value.
    pub fn append<R>(
        &self,
        records: &[R],
        producer: Option<ProducerIdAndEpoch>,
        encode: impl Fn(&R, &mut Vec<u8>, &mut Vec<u8>) -> bool,
    ) -> Result<(), LogError> {
        // The replica may have become a follower before its coordinator has been told to resign.
        if !self.leads_in_its_epoch() {
            return Err(LogError::Offline);
        }
        let mut scratch = self.scratch.take();
        let Scratch {
            builder,
            key,
            value,
            batch,
        } = &mut scratch;
        for (index, record) in records.iter().enumerate() {
            let has_value = encode(record, key, value);
            builder.push(D::wall_ms(), Some(key), has_value.then_some(value), &[]);
            key.clear();
            value.clear();
            if index + 1 == records.len() || builder.size_bytes() >= MAX_BATCH_BYTES {
                let header = builder.finish(
                    Compression::None,
                    producer.map(|producer| ProducerSequence::new(producer.id, producer.epoch, 0)),
                    batch,
                );
                let header = header.expect("copying cannot fail");
                let body = &batch[Header::LEN..];
                self.leader.log.append_internal(
                    producer.map_or(header, |_| header.with_transactional().checksummed(body)),
                    body,
                )?;
                batch.clear();
            }
        }
        if batch.capacity() <= MAX_KEPT_BUFFER_BYTES {
            self.scratch.replace(scratch);
        }
        Ok(())
    }

    /// Returns the offset that a reply must wait for if it reflects everything that has been appended so far.
    pub fn required_offset(&self) -> RequiredOffset {
        self.leader.required_offset(self.leader.log.end_offset(), true)
    }

    /// Fails if another broker may have become the leader, in which case this coordinator could be missing records.
    pub fn check_lease(&self) -> Result<(), ErrorCode> {
        match self.leader.role() {
            Role::SoleReplica => Ok(()),
            Role::Follower => Err(ErrorCode::NOT_COORDINATOR),
            // When a leader reports that its log has failed, the controller elects another at once, even if the lease
            // still lasts.
            _ if !self.leader.log.is_online() => Err(ErrorCode::NOT_COORDINATOR),
            _ if self.leader.replica.has_lease() => Ok(()),
            _ => Err(ErrorCode::COORDINATOR_NOT_AVAILABLE),
        }
    }

    /// Returns whether the log's disk has only its reserve of free space left.
    pub fn is_disk_full(&self) -> bool {
        self.leader.log.storage().disk_budget.is_used_up()
    }

    /// Returns whether the ISR is large enough for an append to be committed.
    pub fn can_commit(&self) -> bool {
        self.leader.role() != Role::LeaderUnderMinIsr
    }

    /// Waits until the log is committed up to `required_offset`. `timeout` starts only once the local write has
    /// finished. A failure is returned as a coordinator error code.
    pub async fn committed(
        &self,
        required_offset: RequiredOffset,
        timeout: Duration,
    ) -> Result<(), ErrorCode> {
        let is_decided = || self.leader.ack_status(required_offset).is_some();
        // The local write is often all that a commit needs, so wait for it first and save setting a timer.
        self.leader
            .log
            .changed()
            .until(|| is_decided() || !self.leader.log.is_writing_below(required_offset.end))
            .await;
        if !is_decided() {
            Box::pin(race(
                self.leader.log.changed().until(is_decided),
                D::sleep(timeout),
            ))
            .await;
        }
        match self.leader.ack_status(required_offset) {
            Some(ErrorCode::NONE) => Ok(()),
            None | Some(ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND) => {
                Err(ErrorCode::COORDINATOR_NOT_AVAILABLE)
            }
            Some(_) => Err(ErrorCode::NOT_COORDINATOR),
        }
    }

    /// Waits until the whole log is committed, and then passes each entry to `replay`, together with the producer in
    /// whose transaction it was written.
    pub async fn load<R: Send + 'static>(
        &self,
        decode: Decode<R>,
        mut replay: impl FnMut(LogEntry<R>, Option<ProducerIdAndEpoch>),
    ) -> Result<(), LoadError> {
        let log = &self.leader.log;
        let end = log.end_offset();
        let mut bytes = Vec::new();
        log.changed()
            .until(|| log.high_watermark() >= end || !log.is_online())
            .await;
        let mut offset = log.start_offset();
        while offset < end {
            bytes.clear();
            log.read(offset, READ_BYTES, true)
                .await?
                .slice
                .ok_or(LogError::Offline)?
                .copy_to(&mut bytes)
                .await?;
            for batch in batches(&bytes) {
                let (header, batch) = batch.map_err(|error| LoadError::Batch(offset, error))?;
                self.replay_batch(offset, header, batch, decode, &mut replay)
                    .await?;
                offset = header.next_offset().max(offset + 1);
            }
        }
        Ok(())
    }

    /// Checks and decodes the batch that was read at `offset`, and passes its entries to `replay`.
    async fn replay_batch<R: Send + 'static>(
        &self,
        offset: Offset,
        header: Header,
        batch: &[u8],
        decode: Decode<R>,
        replay: &mut impl FnMut(LogEntry<R>, Option<ProducerIdAndEpoch>),
    ) -> Result<(), LoadError> {
        if !header.checksum_matches(batch) {
            return Err(LoadError::Batch(offset, BatchError::Checksum));
        }
        if let Some(marker) = Marker::parse(&header, &batch[Header::LEN..]) {
            replay(
                LogEntry::Marker {
                    producer_id: header.producer_id,
                    marker,
                },
                None,
            );
        }
        let producer = header.is_transactional().then(|| header.producer());
        let decoder = self
            .leader
            .log
            .storage()
            .buffers
            .decoder(MAX_STORED_RECORDS_BYTES);
        let decoding = decoder.with_records(header, batch, move |header, _, records| {
            let records = RecordIter::new(&header, records).filter(|_| !header.is_control());
            let decoded = records.map(|record| {
                let record = record?;
                Ok(DecodedRecord {
                    offset: header.base_offset + record.offset_delta.into(),
                    timestamp_ms: record.timestamp_ms,
                    result: decode(record.key.unwrap_or_default(), record.value),
                })
            });
            decoded.collect::<Result<Vec<_>, _>>()
        });
        let records = decoding.await.map_err(|error| LoadError::Batch(offset, error))?;
        for DecodedRecord {
            offset,
            timestamp_ms,
            result,
        } in records
        {
            if let Some(record) = result.map_err(|error| LoadError::Record(offset, error))? {
                replay(LogEntry::Record { record, timestamp_ms }, producer);
            }
            D::yield_if_needed().await;
        }
        Ok(())
    }
}

struct DecodedRecord<R> {
    offset: Offset,
    timestamp_ms: i64,
    result: Result<Option<R>, DecodeError>,
}
