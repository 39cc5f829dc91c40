//! Builds a batch of dead letters, with Kafka's headers and, if the group asks for that, copies of the records.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use super::read::{BatchRead, read_batches};
use crate::config::TopicSettings;
use crate::coordinator::share::{DeadLetterCause, DeadLetters};
use crate::protocol::batch::{
    BatchBuilder, BatchError, Compression, Header, MAX_STORED_RECORDS_BYTES, Record, RecordIter,
};
use crate::protocol::ids::{Offset, PartitionIndex};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Env;
use crate::storage::log::{ListingOptions, Log};
use crate::storage::remote::RemoteReader;

/// The size at which a batch takes no more dead letters.
const FULL_BYTES: usize = 128 << 10;
/// More than a dead letter needs besides the record, the group id and the topic's name.
const OVERHEAD_BYTES: usize = 300;
/// A header takes 2 bytes in a record and 48 in a copy, so without this one record could take gigabytes.
const MAX_COPIED_HEADERS: usize = 10_000;

/// The share partition that dead letters come from.
pub(super) struct DeadLetterSource<'a> {
    pub topic: &'a str,
    pub index: PartitionIndex,
    pub group: &'a str,
}

/// The parts of a record that its dead letter copies. It has none if the log no longer has the record.
#[derive(Default)]
struct RecordCopy {
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

impl RecordCopy {
    fn of(record: &Record<'_>) -> Self {
        let headers = record
            .headers()
            .take(MAX_COPIED_HEADERS)
            .map(|(name, value)| (name.to_vec(), value.map(<[u8]>::to_vec)));
        Self {
            key: record.key.map(<[u8]>::to_vec),
            value: record.value.map(<[u8]>::to_vec),
            headers: headers.collect(),
        }
    }

    /// Returns an upper bound of the encoded size.
    fn size_bytes(&self) -> usize {
        let len = |bytes: &Option<Vec<u8>>| bytes.as_ref().map_or(0, Vec::len);
        let in_headers: usize = self
            .headers
            .iter()
            .map(|(name, value)| name.len() + len(value) + 10)
            .sum();
        len(&self.key) + len(&self.value) + in_headers
    }
}

/// The wanted records of one batch of the source, up to the offset `end`.
struct Copies {
    by_offset: BTreeMap<Offset, RecordCopy>,
    end: Offset,
}

pub(super) struct DeadLetterBatch<'a> {
    source: DeadLetterSource<'a>,
    /// The settings of the dead-letter topic.
    settings: TopicSettings,
    now_ms: i64,
    builder: BatchBuilder,
    /// The source offsets of the dead letters so far.
    offsets: Vec<Range<Offset>>,
    /// The codec of the source's batch that was read last.
    source_codec: Compression,
    lacks_key: bool,
}

impl<'a> DeadLetterBatch<'a> {
    pub fn new(source: DeadLetterSource<'a>, settings: TopicSettings, now_ms: i64) -> Self {
        Self {
            source,
            settings,
            now_ms,
            builder: BatchBuilder::default(),
            offsets: Vec::new(),
            source_codec: Compression::None,
            lacks_key: false,
        }
    }

    /// Adds as many of `letters` as fit, with only the headers that say where each record is.
    pub fn add_without_records(&mut self, letters: &[DeadLetters]) {
        for (offset, letters) in each_offset(letters) {
            if !self.try_add(offset, letters, RecordCopy::default()) {
                break;
            }
        }
    }

    /// Adds as many of `letters` as fit, each with a copy of its record.
    pub async fn add_copies<E: Env>(
        &mut self,
        log: &Rc<Log<E>>,
        remote_reader: Option<&Rc<RemoteReader<E>>>,
        letters: &[DeadLetters],
    ) -> Result<(), ErrorCode> {
        let mut copies: Option<Copies> = None;
        for (offset, own_letters) in each_offset(letters) {
            if copies.as_ref().is_none_or(|copies| copies.end <= offset) {
                copies = self.read_copies(log, remote_reader, offset, letters).await?;
            }
            let copy = copies
                .as_mut()
                .and_then(|copies| copies.by_offset.remove(&offset));
            if !self.try_add(offset, own_letters, copy.unwrap_or_default()) {
                break;
            }
            E::yield_if_needed().await;
        }
        Ok(())
    }

    /// Copies the records of `letters` from the batch that holds `first`, starting there. Returns `None` if that offset
    /// has been deleted.
    async fn read_copies<E: Env>(
        &mut self,
        log: &Rc<Log<E>>,
        remote_reader: Option<&Rc<RemoteReader<E>>>,
        first: Offset,
        letters: &[DeadLetters],
    ) -> Result<Option<Copies>, ErrorCode> {
        let one_batch = ListingOptions {
            max_bytes: 0,
            at_least_one: true,
            lists_aborted: false,
        };
        let listed = loop {
            if first < log.start_offset() {
                return Ok(None);
            } else if first >= log.high_watermark() {
                return Err(ErrorCode::OFFSET_NOT_AVAILABLE);
            }
            match read_batches(log, remote_reader, first..first + 1, one_batch).await? {
                BatchRead::Found(listed) => break listed,
                BatchRead::Missing(miss) if miss.wait().await.is_ok() => E::yield_now().await,
                _ => return Err(ErrorCode::KAFKA_STORAGE_ERROR),
            }
        };
        let header = listed.headers[0];
        let mut batch = Vec::new();
        listed
            .slice
            .copy_to(&mut batch)
            .await
            .map_err(|error| error.code())?;
        self.source_codec = header.compression().unwrap_or(Compression::None);
        let from_first = &letters[letters.partition_point(|letters| letters.offsets.end <= first)..];
        let wanted: Vec<_> = (from_first.iter())
            .map(|letters| letters.offsets.start.max(first)..letters.offsets.end)
            .take_while(|offsets| offsets.start < header.next_offset())
            .collect();
        let decoder = log.storage().buffers.decoder(MAX_STORED_RECORDS_BYTES);
        let copies = decoder.with_records(header, &batch, move |header, _, records| {
            copy_records(&header, records, &wanted)
        });
        copies.await.map(Some).map_err(|_| ErrorCode::CORRUPT_MESSAGE)
    }

    /// Adds one dead letter, unless the batch is full. The first always fits, even if it is over the topic's
    /// `max.message.bytes`: the headers could otherwise make a record too large that its own topic has taken.
    fn try_add(&mut self, offset: Offset, letters: &DeadLetters, mut copy: RecordCopy) -> bool {
        let DeadLetterSource { topic, index, group } = self.source;
        let size_bytes = copy.size_bytes() + topic.len() + group.len() + OVERHEAD_BYTES;
        let max_bytes = FULL_BYTES.min(self.settings.max_message_bytes);
        if !self.offsets.is_empty() && self.builder.size_bytes() + size_bytes > max_bytes {
            return false;
        }
        let message = match letters.cause {
            DeadLetterCause::Rejected => "Offset rejected by client.",
            DeadLetterCause::Exhausted => "Offset delivery count exceeded the threshold.",
        };
        let context = [
            ("__dlq.errors.topic", topic.to_owned()),
            ("__dlq.errors.partition", index.to_string()),
            ("__dlq.errors.offset", offset.to_string()),
            ("__dlq.errors.group", group.to_owned()),
            ("__dlq.errors.delivery.count", letters.delivery_count.to_string()),
            ("__dlq.errors.message", message.to_owned()),
        ];
        // These come after the record's own headers, because clients look up the last header of a name.
        (copy.headers).extend(context.map(|(name, value)| (name.into(), Some(value.into()))));
        let (key, value) = (copy.key.as_deref(), copy.value.as_deref());
        self.builder
            .push_with_byte_headers(self.now_ms, key, value, &copy.headers);
        self.lacks_key |= key.is_none();
        self.offsets.push(offset..offset + 1);
        true
    }

    /// Returns the batch, and the source offsets that it covers. The error says what is wrong with the topic.
    pub async fn finish<E: Env>(self) -> Result<(Vec<u8>, Vec<Range<Offset>>), String> {
        let Self {
            mut builder,
            settings,
            now_ms,
            ..
        } = self;
        if settings.compacts && self.lacks_key {
            return Err("is compacted, and a dead letter has no key".to_owned());
        }
        // A large record may have fitted into its own topic only because it was compressed.
        let is_oversized = builder.size_bytes() > settings.max_message_bytes;
        let codec = match is_oversized && self.source_codec != Compression::None {
            true => self.source_codec,
            false => settings.compression.unwrap_or(Compression::None),
        };
        let build = E::offload(move || {
            let mut bytes = Vec::new();
            let header = builder.finish(codec, None, &mut bytes)?;
            if settings.stamps_append_time {
                let stamped = header.with_append_time(now_ms).checksummed(&bytes[Header::LEN..]);
                bytes[..Header::LEN].copy_from_slice(&stamped.encode());
            }
            std::io::Result::Ok(bytes)
        });
        let bytes = build
            .await
            .map_err(|error| format!("needs {codec}, which has failed: {error}"))?;
        Ok((bytes, self.offsets))
    }
}

fn each_offset(letters: &[DeadLetters]) -> impl Iterator<Item = (Offset, &DeadLetters)> {
    (letters.iter()).flat_map(|letters| {
        (letters.offsets.start.0..letters.offsets.end.0).map(move |at| (Offset(at), letters))
    })
}

/// Copies the records in the rising ranges `wanted`, until they would fill a batch of dead letters.
fn copy_records(header: &Header, records: &[u8], wanted: &[Range<Offset>]) -> Result<Copies, BatchError> {
    let mut by_offset = BTreeMap::new();
    let mut size_bytes = 0;
    for record in RecordIter::new(header, records) {
        let record = record?;
        let offset = header.base_offset + i64::from(record.offset_delta);
        if size_bytes > FULL_BYTES {
            return Ok(Copies {
                by_offset,
                end: offset,
            });
        }
        let range = wanted.get(wanted.partition_point(|range| range.end <= offset));
        if range.is_some_and(|range| range.contains(&offset)) {
            let copy = RecordCopy::of(&record);
            size_bytes += copy.size_bytes() + OVERHEAD_BYTES;
            by_offset.insert(offset, copy);
        }
    }
    Ok(Copies {
        by_offset,
        end: header.next_offset(),
    })
}
