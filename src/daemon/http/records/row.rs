//! One entry of a page of records: a record that is cut to its share of the page, or a batch that cannot be shown.

use serde::Serialize;
use serde_json::{Value, json};

use crate::client::JsonBytes;
use crate::config::time::RecordTime;
use crate::protocol::batch::{Header, Record};
use crate::protocol::ids::{Offset, PartitionIndex};

/// The most bytes of values on a page, which its records share equally. Keys and headers each get a quarter as much.
const MAX_PAGE_VALUE_BYTES: usize = 2 << 20;
/// What a header counts for besides its name and value, so that empty ones are limited too.
const HEADER_OVERHEAD_BYTES: usize = 128;

pub struct Row {
    pub offset: Offset,
    pub timestamp_ms: i64,
    /// Many rows wait for their turn and never get on the page. As text they take far less memory than as a `Value`.
    json: String,
}

/// The start of a key, a value or a part of a header.
#[derive(Serialize)]
struct Excerpt<'a> {
    bytes: JsonBytes<'a>,
    size: usize,
    is_cut: bool,
}

impl<'a> Excerpt<'a> {
    /// Takes as much of `whole` as `room_bytes` allows, and deducts that. Text is cut between characters.
    fn take(whole: &'a [u8], room_bytes: &mut usize) -> Self {
        let len = match str::from_utf8(whole) {
            Ok(text) => text.floor_char_boundary(*room_bytes),
            Err(_) => whole.len().min(*room_bytes),
        };
        *room_bytes -= len;
        Self {
            bytes: whole[..len].into(),
            size: whole.len(),
            is_cut: len < whole.len(),
        }
    }
}

impl Row {
    /// Makes the row of a record, for a page of `limit` rows.
    pub fn of_record(partition: PartitionIndex, offset: Offset, record: &Record<'_>, limit: usize) -> Self {
        let mut value_room = MAX_PAGE_VALUE_BYTES / limit;
        let mut key_room = value_room / 4;
        let mut header_room = value_room / 4;
        let headers = record.headers().map_while(|(name, value)| {
            header_room = header_room.checked_sub(HEADER_OVERHEAD_BYTES)?;
            let name = Excerpt::take(name, &mut header_room);
            Some(json!({ "name": name, "value": value.map(|value| Excerpt::take(value, &mut header_room)) }))
        });
        let fields = json!({
            "headers": headers.collect::<Vec<_>>(),
            "header_count": record.headers().count(),
            "key": record.key.map(|key| Excerpt::take(key, &mut key_room)),
            "value": record.value.map(|value| Excerpt::take(value, &mut value_room)),
        });
        Self::new(partition, offset, record.timestamp_ms, fields)
    }

    /// Makes the row that stands for a batch whose records cannot be shown.
    pub fn of_unreadable_batch(partition: PartitionIndex, header: &Header, reason: &str) -> Self {
        let fields = json!({ "last_offset": header.last_offset().0, "unreadable": reason });
        Self::new(partition, header.base_offset, header.max_timestamp_ms, fields)
    }

    fn new(partition: PartitionIndex, offset: Offset, timestamp_ms: i64, mut fields: Value) -> Self {
        fields["partition"] = partition.0.into();
        fields["offset"] = offset.0.into();
        fields["time"] = RecordTime(timestamp_ms).to_string().into();
        Self {
            offset,
            timestamp_ms,
            json: fields.to_string(),
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.json.len()
    }

    pub fn to_json(&self) -> Value {
        self.json.parse().expect("the row was written as JSON")
    }
}
