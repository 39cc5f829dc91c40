//! The JSON form of a record, for `consume`, `log dump` and the dashboard. It keeps binary keys and values intact.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;

use crate::protocol::batch::Record;
use crate::protocol::ids::Offset;

#[derive(Serialize)]
pub struct RecordJson<'a> {
    offset: i64,
    timestamp: i64,
    key: Option<JsonBytes<'a>>,
    value: Option<JsonBytes<'a>>,
    headers: Vec<JsonHeader<'a>>,
}

impl<'a> RecordJson<'a> {
    pub fn new(Offset(offset): Offset, record: &Record<'a>) -> Self {
        let header = |(key, value): (&'a [u8], Option<&'a [u8]>)| JsonHeader {
            key: key.into(),
            value: value.map(Into::into),
        };
        Self {
            offset,
            timestamp: record.timestamp_ms,
            key: record.key.map(Into::into),
            value: record.value.map(Into::into),
            headers: record.headers().map(header).collect(),
        }
    }
}

#[derive(Serialize)]
struct JsonHeader<'a> {
    key: JsonBytes<'a>,
    value: Option<JsonBytes<'a>>,
}

/// Bytes in JSON: a string if they are valid UTF-8, and otherwise an object that holds them in base64.
#[derive(Serialize)]
#[serde(untagged)]
pub enum JsonBytes<'a> {
    Text(&'a str),
    Binary { base64: String },
}

impl<'a> From<&'a [u8]> for JsonBytes<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes).map_or_else(
            |_| Self::Binary {
                base64: STANDARD.encode(bytes),
            },
            Self::Text,
        )
    }
}
