//! Validates a produced batch against its topic's settings, and recompresses it if the topic demands another codec.
//! This is the job of Kafka's `LogValidator`.

use super::FIRST_WITH_ZSTD;
use crate::broker::session::{ClientSession, DecompressionBudget};
use crate::broker::state::Shard;
use crate::config::{TopicSettings, USUAL_DECOMPRESSED_BATCH_BYTES};
use crate::metadata::ProtocolVersion;
use crate::protocol::batch::{
    BatchError, Compression, Header, RecordRules, RewrittenBatch, check_header_and_checksum,
    check_record_sizes, check_records, faulty_records, recompress,
};
use crate::protocol::wire::{ApiError, ErrorCode, RecordError};
use crate::runtime::env::Env;
use crate::storage::log::Log;

/// A batch that is ready to be appended.
pub(super) struct ValidatedBatch {
    pub header: Header,
    /// The records in the topic's codec, or `None` if they are stored as the producer sent them.
    pub recompressed_body: Option<Vec<u8>>,
}

/// The result of validating records that could be decompressed.
struct Inspection {
    decompressed_bytes: usize,
    result: Result<ValidatedBatch, BatchError>,
}

/// Checks every record of a batch whose `header` has passed [`check_header_and_checksum`]. An uncompressed batch that stays so is
/// checked in place. Any other counts against the request's `decompression` budget, and may move to a helper thread.
#[inline]
pub(super) async fn validate_records<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    version: i16,
    decompression: &mut DecompressionBudget,
    settings: &TopicSettings,
    header: Header,
    batch: &[u8],
) -> Result<ValidatedBatch, ApiError> {
    let codec = header.compression()?;
    if codec == Compression::Zstd && version < FIRST_WITH_ZSTD {
        return Err(ErrorCode::UNSUPPORTED_COMPRESSION_TYPE.because("zstd needs Produce version 7 or later"));
    }
    let rules = record_rules(settings, E::wall_ms());
    let new_codec = settings.compression.filter(|&topic_codec| topic_codec != codec);
    if codec == Compression::None && new_codec.is_none() {
        let header = check_records(header, batch, &batch[Header::LEN..], &rules)?;
        return Ok(ValidatedBatch {
            header,
            recompressed_body: None,
        });
    }

    let max_batch_bytes = max_decompressed_batch_bytes(shard, settings);
    decompression.check(client, max_batch_bytes).await?;
    // As in Kafka, a record that was sent uncompressed is limited only by `max.message.bytes`.
    let max_record_bytes = match codec {
        Compression::None => usize::MAX,
        _ => settings.max_decompressed_record_bytes,
    };
    let inspect = move |header, batch: &[u8], records: &[u8]| {
        let result = check_record_sizes(records, max_record_bytes)
            .and_then(|()| check_and_recompress(header, batch, records, &rules, new_codec));
        Ok(Inspection {
            decompressed_bytes: records.len(),
            result,
        })
    };
    let decoder = shard.storage.buffers.decoder(max_batch_bytes);
    let inspection = match new_codec {
        Some(_) => Box::pin(decoder.with_records_heavy(header, batch, inspect)).await,
        None => decoder.with_records(header, batch, inspect).await,
    };
    client.request_time.add(decoder.helper_time());
    decompression.spend(match &inspection {
        Ok(inspection) => inspection.decompressed_bytes,
        // A codec that fails does not say how much it had decompressed, so the maximum is assumed.
        Err(_) => max_batch_bytes,
    });
    let validated = inspection?.result?;
    // Recompression may have made the batch larger.
    check_size(validated.header.size_bytes, settings)?;
    Ok(validated)
}

/// Returns the most that a batch for a topic may decompress to. During a rolling upgrade a topic's settings do not raise
/// that limit yet, because a follower of the previous release would take a larger batch for damage when it compacts.
#[inline]
fn max_decompressed_batch_bytes<E: Env>(shard: &Shard<E>, settings: &TopicSettings) -> usize {
    let limit = settings.max_decompressed_batch_bytes;
    let must_wait_for_upgrade = limit > USUAL_DECOMPRESSED_BATCH_BYTES
        && shard.metadata.borrow_published_image().protocol_version == ProtocolVersion::FIRST
        && !shard.config.settings.is_given("raudal.max.decompressed.bytes");
    if must_wait_for_upgrade {
        USUAL_DECOMPRESSED_BATCH_BYTES
    } else {
        limit
    }
}

/// Checks a batch's decompressed `records`, and compresses them with `new_codec` if there is one.
fn check_and_recompress(
    header: Header,
    batch: &[u8],
    records: &[u8],
    rules: &RecordRules,
    new_codec: Option<Compression>,
) -> Result<ValidatedBatch, BatchError> {
    let header = check_records(header, batch, records, rules)?;
    let Some(codec) = new_codec else {
        return Ok(ValidatedBatch {
            header,
            recompressed_body: None,
        });
    };
    let RewrittenBatch { header, body } = recompress(header, records, codec)?;
    Ok(ValidatedBatch {
        header,
        recompressed_body: Some(body),
    })
}

/// Returns up to `limit` invalid records of a rejected batch, each with its reason (KIP-467). The producer uses the
/// list to tell the invalid records from those that merely shared their batch.
pub(super) async fn record_errors<E: Env>(
    shard: &Shard<E>,
    log: &Log<E>,
    batch: &[u8],
    limit: usize,
) -> Vec<RecordError> {
    let rules = record_rules(&log.settings(), E::wall_ms());
    let Ok(header) = check_header_and_checksum(batch) else {
        return Vec::new();
    };
    let find_faults =
        move |header, _: &[u8], records: &[u8]| Ok(faulty_records(&header, records, &rules, limit));
    let decoder = shard
        .storage
        .buffers
        .decoder(log.settings().max_decompressed_batch_bytes);
    let faults = decoder
        .with_records(header, batch, find_faults)
        .await
        .unwrap_or_default();
    let to_record_error = |(batch_index, fault): (i32, BatchError)| RecordError {
        batch_index,
        batch_index_error_message: Some(fault.to_string()),
    };
    faults.into_iter().map(to_record_error).collect()
}

/// Fails if a batch is larger than the topic's `max.message.bytes`.
pub(super) fn check_size(batch_bytes: usize, settings: &TopicSettings) -> Result<(), ApiError> {
    let limit = settings.max_message_bytes;
    if batch_bytes > limit {
        let reason =
            format!("the batch has {batch_bytes} bytes, and the topic's max.message.bytes is {limit}");
        return Err(ErrorCode::MESSAGE_TOO_LARGE.because(reason));
    }
    Ok(())
}

/// Returns the rules for a topic's keys and timestamps. Under `LogAppendTime` the producer's timestamps are replaced,
/// so they need not be in any range.
fn record_rules(settings: &TopicSettings, now_ms: i64) -> RecordRules {
    if settings.stamps_append_time {
        return RecordRules {
            needs_keys: settings.compacts,
            append_time_ms: Some(now_ms),
            ..RecordRules::default()
        };
    }
    RecordRules {
        needs_keys: settings.compacts,
        earliest_ms: now_ms.saturating_sub(settings.max_timestamp_lag_ms),
        latest_ms: now_ms.saturating_add(settings.max_timestamp_lead_ms),
        append_time_ms: None,
    }
}
