//! Turns a line of input into a record: from text, or from the JSON that `consume` prints.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The approximate size of a record in a batch, apart from its key, value and headers.
const RECORD_OVERHEAD_BYTES: usize = 12;
const HEADER_OVERHEAD_BYTES: usize = 2;

/// A header's name and value.
pub type Header = (Vec<u8>, Option<Vec<u8>>);

/// A record to send.
pub struct NewRecord {
    pub timestamp_ms: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<Header>,
    /// The partition that the input names, which is the one that the record was read from.
    pub source_partition: Option<usize>,
}

impl NewRecord {
    /// Takes the line as the value or, with a separator, as the key and the value. If `empty_is_null` is set, an empty
    /// value makes a tombstone.
    pub fn from_text(
        mut line: Vec<u8>,
        separator: Option<&str>,
        empty_is_null: bool,
    ) -> Result<Self, String> {
        let key = separator.map(|separator| {
            split_key(&mut line, separator.as_bytes())
                .ok_or_else(|| format!("it has no key separator {separator:?}"))
        });
        Ok(Self {
            timestamp_ms: now_ms(),
            key: key.transpose()?,
            value: Some(line).filter(|value| !(empty_is_null && value.is_empty())),
            headers: Vec::new(),
            source_partition: None,
        })
    }

    pub fn from_json(line: &[u8]) -> Result<Self, String> {
        // Without this check, serde would also take an array of the fields.
        if !line.trim_ascii_start().starts_with(b"{") {
            return Err("expected one JSON object on each line".to_owned());
        }
        let json: JsonRecord = serde_json::from_slice(line).map_err(|error| {
            // The parser sees one line at a time, so its own line number is always 1.
            let cause = error.to_string().replace(" at line 1 column", " at column");
            format!("it is not a record as `consume --json` prints it: {cause}")
        })?;
        let header = |header: JsonHeader| (header.key.0, header.value.map(|value| value.0));
        Ok(Self {
            timestamp_ms: json.timestamp.unwrap_or_else(now_ms),
            key: json.key.map(|key| key.0),
            value: json.value.map(|value| value.0),
            headers: json.headers.into_iter().flatten().map(header).collect(),
            source_partition: json.partition,
        })
    }

    pub fn size_bytes(&self) -> usize {
        let len = |bytes: &Option<Vec<u8>>| bytes.as_ref().map_or(0, Vec::len);
        let headers = self
            .headers
            .iter()
            .map(|(name, value)| HEADER_OVERHEAD_BYTES + name.len() + len(value));
        RECORD_OVERHEAD_BYTES + len(&self.key) + len(&self.value) + headers.sum::<usize>()
    }
}

fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// Removes the key and the separator from the front of `line`, and returns the key. Returns `None` if the
/// line has no separator.
fn split_key(line: &mut Vec<u8>, separator: &[u8]) -> Option<Vec<u8>> {
    let at = line
        .windows(separator.len())
        .position(|window| window == separator)?;
    Some(line.drain(..at + separator.len()).take(at).collect())
}

/// A line of `consume --json`. An unknown field is an error, so that a misspelt one is not silently lost.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonRecord {
    #[serde(rename = "topic")]
    _topic: Option<IgnoredAny>,
    #[serde(rename = "offset")]
    _offset: Option<IgnoredAny>,
    #[serde(rename = "delivery_count")]
    _delivery_count: Option<IgnoredAny>,
    partition: Option<usize>,
    timestamp: Option<i64>,
    key: Option<JsonBytes>,
    /// Naming the deserializer makes the field required. A forgotten value would otherwise delete the key.
    #[serde(deserialize_with = "Option::deserialize")]
    value: Option<JsonBytes>,
    headers: Option<Vec<JsonHeader>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonHeader {
    key: JsonBytes,
    value: Option<JsonBytes>,
}

/// Bytes that were given as a string, or as an object that holds their base64.
struct JsonBytes(Vec<u8>);

impl<'de> Deserialize<'de> for JsonBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        if let Value::String(text) = json {
            return Ok(Self(text.into_bytes()));
        }
        let only_field = json.as_object().filter(|fields| fields.len() == 1);
        let encoded = only_field
            .and_then(|fields| fields.get("base64")?.as_str())
            .ok_or_else(|| D::Error::custom(r#"expected a string or {"base64": "..."}"#))?;
        STANDARD
            .decode(encoded)
            .map(Self)
            .map_err(|cause| D::Error::custom(format!("invalid base64 ({cause})")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_a_share_consumer_printed_can_be_sent_again() {
        let line = br#"{"topic":"t","partition":1,"offset":7,"timestamp":5,"key":null,"value":"v","headers":[],"delivery_count":2}"#;
        assert_eq!(NewRecord::from_json(line).unwrap().value.unwrap(), b"v");
    }
}
