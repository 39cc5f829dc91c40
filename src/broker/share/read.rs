//! Finds the batches that hold some offsets, on the disk or in the object store, and tells which of them to deliver.

use std::ops::Range;
use std::rc::Rc;

use crate::coordinator::share::LogBatch;
use crate::protocol::batch::Header;
use crate::protocol::ids::Offset;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Env;
use crate::storage::log::{ListedBatches, ListingOptions, Log, Slice};
use crate::storage::remote::{Miss, RemoteRead, RemoteReader};

pub enum BatchRead<E: Env> {
    Found(ListedBatches<E>),
    /// The first batch is over the size limit.
    TooLarge,
    /// The batches are being downloaded, or that has failed.
    Missing(Rc<Miss>),
}

/// Finds the batch that holds the first of `offsets`, and usually the others too. `offsets` must not be empty, and must
/// lie between the log start offset and the high watermark.
pub async fn read_batches<E: Env>(
    log: &Rc<Log<E>>,
    remote_reader: Option<&Rc<RemoteReader<E>>>,
    offsets: Range<Offset>,
    options: ListingOptions,
) -> Result<BatchRead<E>, ErrorCode> {
    if log.is_remote(offsets.start) {
        let reader = remote_reader.ok_or(ErrorCode::KAFKA_STORAGE_ERROR)?;
        return Box::pin(read_remote(log, reader, offsets, options)).await;
    }
    let listed = log
        .list_batches(offsets, options)
        .await
        .map_err(|error| error.code())?;
    Ok(listed.map_or(BatchRead::TooLarge, BatchRead::Found))
}

async fn read_remote<E: Env>(
    log: &Rc<Log<E>>,
    reader: &Rc<RemoteReader<E>>,
    offsets: Range<Offset>,
    options: ListingOptions,
) -> Result<BatchRead<E>, ErrorCode> {
    let first = offsets.start;
    let mut read = reader
        .read(log, offsets, options.max_bytes, options.at_least_one)
        .await;
    if options.at_least_one && matches!(read, RemoteRead::Found { slice: None, .. }) {
        // The reader leaves out a batch that ends after the range, so this asks for just one batch without an end.
        read = reader.read(log, first..Offset(i64::MAX), 0, true).await;
    }
    match read {
        RemoteRead::Missing(miss) => Ok(BatchRead::Missing(miss)),
        RemoteRead::Found { slice: None, .. } => Ok(BatchRead::TooLarge),
        RemoteRead::Found {
            slice: Some(slice),
            aborted,
        } => Ok(BatchRead::Found(ListedBatches {
            headers: headers_of(&slice).await.ok_or(ErrorCode::KAFKA_STORAGE_ERROR)?,
            slice,
            aborted: if options.lists_aborted {
                aborted
            } else {
                Vec::new()
            },
        })),
    }
}

/// Returns `None` if the cache's file has failed. The next read then downloads the batches again.
async fn headers_of<E: Env>(slice: &Slice<E>) -> Option<Vec<Header>> {
    let mut headers = Vec::new();
    let mut bytes = Vec::new();
    let mut done_bytes = 0;
    while done_bytes < slice.len {
        bytes.clear();
        let position = slice.start + done_bytes as u64;
        slice.copy_part_to(position, Header::LEN, &mut bytes).await.ok()?;
        let header = Header::parse(&bytes).ok()??;
        done_bytes += header.size_bytes;
        headers.push(header);
        E::yield_if_needed().await;
    }
    (done_bytes == slice.len).then_some(headers)
}

/// Describes the batches for the state machine. Those of the listed aborted transactions are not deliverable, since a
/// share consumer, unlike other consumers, is not told which ones to skip.
pub fn log_batches<E: Env>(listed: &mut ListedBatches<E>) -> Vec<LogBatch> {
    listed
        .aborted
        .sort_by_key(|txn| (txn.producer_id, txn.first_offset));
    let is_aborted = |header: &Header| {
        let begun = (listed.aborted).partition_point(|txn| {
            (txn.producer_id, txn.first_offset) <= (header.producer_id, header.base_offset)
        });
        header.is_transactional()
            && (listed.aborted[..begun].last()).is_some_and(|txn| {
                txn.producer_id == header.producer_id && header.base_offset < txn.marker_offset
            })
    };
    let describe = |header: &Header| LogBatch {
        offsets: header.base_offset..header.next_offset(),
        is_deliverable: header.record_count > 0 && !header.is_control() && !is_aborted(header),
    };
    listed.headers.iter().map(describe).collect()
}
