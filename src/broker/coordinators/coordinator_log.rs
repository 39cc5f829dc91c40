//! A partition of an internal topic, as the log of a coordinator that leads it.

use std::cell::RefCell;
use std::time::Duration;

use crate::broker::replicas::{Claim, OnlineReplica, Role};
use crate::coordinator::transaction::Producer;
use crate::protocol::batch::{BatchBuilder, BatchError, Compression, Header, Marker, RecordIter, batches};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId};
use crate::protocol::wire::{DecodeError, ErrorCode};
use crate::runtime::env::{Disk, race};
use crate::storage::log::{Log, LogError};

/// The records of one operation go into one batch, so that all or none are stored, up to this size.
const BATCH_BYTES: usize = 8 << 20;
const READ_BYTES: usize = 128 << 10;
/// Buffers that have grown past this are not kept.
const KEPT_BYTES: usize = 16 << 10;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Log(#[from] LogError),
    #[error("the batch at offset {0} is damaged: {1}")]
    Batch(Offset, BatchError),
    #[error("the record at offset {0} cannot be read: {1}")]
    Record(Offset, DecodeError),
}

/// Turns a key and a value into a record, or into `None` if it is of a kind to skip.
type Decode<R> = fn(&[u8], Option<&[u8]>) -> Result<Option<R>, DecodeError>;

pub enum Stored<R> {
    /// With its timestamp.
    Record(R, i64),
    Marker(ProducerId, Marker),
}

#[derive(Default)]
struct Scratch {
    builder: BatchBuilder,
    key: Vec<u8>,
    value: Vec<u8>,
    batch: Vec<u8>,
}

pub struct CoordinatorLog<D: Disk> {
    leader: OnlineReplica<D>,
    pub epoch: LeaderEpoch,
    scratch: RefCell<Scratch>,
}

impl<D: Disk> CoordinatorLog<D> {
    pub fn new(leader: OnlineReplica<D>, epoch: LeaderEpoch) -> Self {
        Self { leader, epoch, scratch: RefCell::default() }
    }

    pub fn partition_log(&self) -> &Log<D> {
        &self.leader.log
    }

    /// `encode` appends a record's key and value, and says whether it has a value.
    pub fn append<R>(
        &self,
        records: &[R],
        producer: Option<Producer>,
        encode: impl Fn(&R, &mut Vec<u8>, &mut Vec<u8>) -> bool,
    ) -> Result<(), LogError> {
        // The log may have begun to follow before its coordinator has heard of that.
        if self.leader.role() == Role::Follower || self.leader.log.epochs().latest() != self.epoch {
            return Err(LogError::Offline);
        }
        let mut scratch = self.scratch.take();
        let Scratch { builder, key, value, batch } = &mut scratch;
        for (place, record) in records.iter().enumerate() {
            let has_value = encode(record, key, value);
            builder.push(D::wall_ms(), Some(key), has_value.then_some(value), &[]);
            key.clear();
            value.clear();
            if place + 1 == records.len() || builder.size_bytes() >= BATCH_BYTES {
                let header =
                    builder.finish(Compression::None, producer.map(|(id, epoch)| (id, epoch, 0)), batch);
                let header = header.expect("copying cannot fail");
                let body = &batch[Header::LEN..];
                self.leader
                    .log
                    .append_own(producer.map_or(header, |_| header.in_transaction().sealed(body)), body)?;
                batch.clear();
            }
        }
        if batch.capacity() <= KEPT_BYTES {
            self.scratch.replace(scratch);
        }
        Ok(())
    }

    /// What a reply that has seen everything appended so far must wait for.
    pub fn claim(&self) -> Claim {
        self.leader.claim(self.leader.log.end_offset(), true)
    }

    /// Fails unless the coordinator is sure to know of everything that its partition has committed.
    pub fn check_lease(&self) -> Result<(), ErrorCode> {
        match self.leader.role() {
            Role::Alone => Ok(()),
            Role::Follower => Err(ErrorCode::NOT_COORDINATOR),
            // The controller replaces a leader whose log has failed without waiting for its lease.
            _ if !self.leader.log.is_online() => Err(ErrorCode::NOT_COORDINATOR),
            _ if self.leader.replica.has_lease() => Ok(()),
            _ => Err(ErrorCode::COORDINATOR_NOT_AVAILABLE),
        }
    }

    /// Whether enough replicas are in sync for an append to be committed.
    pub fn can_commit(&self) -> bool {
        self.leader.role() != Role::ShortLeader
    }

    pub async fn committed(&self, claim: Claim, timeout: Duration) -> Result<(), ErrorCode> {
        let is_decided = || self.leader.outcome(claim).is_some();
        // Mostly the write is all that it takes, and that needs no timer.
        self.leader
            .log
            .progress()
            .until(|| is_decided() || !self.leader.log.is_writing_below(claim.end))
            .await;
        if !is_decided() {
            Box::pin(race(self.leader.log.progress().until(is_decided), D::sleep(timeout))).await;
        }
        match self.leader.outcome(claim) {
            Some(ErrorCode::NONE) => Ok(()),
            None | Some(ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND) => {
                Err(ErrorCode::COORDINATOR_NOT_AVAILABLE)
            }
            Some(_) => Err(ErrorCode::NOT_COORDINATOR),
        }
    }

    /// Gives `replay` everything, with the producer in whose transaction it is, once all of the log is committed.
    pub async fn load<R: Send + 'static>(
        &self,
        decode: Decode<R>,
        mut replay: impl FnMut(Stored<R>, Option<Producer>),
    ) -> Result<(), LoadError> {
        let log = &self.leader.log;
        let end = self.leader.log.end_offset();
        let mut bytes = Vec::new();
        log.progress().until(|| log.high_watermark() >= end || !log.is_online()).await;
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
                let damaged = |error| LoadError::Batch(offset, error);
                let (header, batch) = batch.map_err(damaged)?;
                header.matches(batch).then_some(()).ok_or(BatchError::Checksum).map_err(damaged)?;
                if let Some(marker) = Marker::parse(&header, &batch[Header::LEN..]) {
                    replay(Stored::Marker(header.producer_id, marker), None);
                }
                let producer =
                    header.is_transactional().then_some((header.producer_id, header.producer_epoch));
                let records = log.storage().with_records(header, batch, move |header, _, records| {
                    let records = RecordIter::new(&header, records).filter(|_| !header.is_control());
                    let decoded = records.map(|record| {
                        let record = record?;
                        let offset = header.base_offset + record.offset_delta.into();
                        Ok((
                            offset,
                            record.timestamp_ms,
                            decode(record.key.unwrap_or_default(), record.value),
                        ))
                    });
                    decoded.collect::<Result<Vec<_>, _>>()
                });
                for (offset, timestamp_ms, decoded) in records.await.map_err(damaged)? {
                    if let Some(record) = decoded.map_err(|error| LoadError::Record(offset, error))? {
                        replay(Stored::Record(record, timestamp_ms), producer);
                    }
                    D::yield_if_needed().await;
                }
                offset = header.next_offset().max(offset + 1);
            }
        }
        Ok(())
    }
}
