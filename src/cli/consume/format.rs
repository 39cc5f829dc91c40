//! Writes one record, as JSON or as the text of a template.

use std::io::{self, IsTerminal, Write};
use std::str::FromStr;

use serde::Serialize;

use crate::cli::text::{joined, printable, write_json};
use crate::client::RecordJson;
use crate::config::time::RecordTime;
use crate::protocol::batch::Record;
use crate::protocol::ids::Offset;

/// How a record is printed.
pub enum Format {
    Text {
        template: Template,
        /// Whether a record's control characters are escaped. A producer could otherwise send commands to the terminal.
        is_for_terminal: bool,
    },
    Json,
}

/// The parts of a record's line, without the line feed.
#[derive(Clone)]
pub struct Template(Vec<Part>);

#[derive(Clone)]
enum Part {
    Literal(String),
    Topic,
    Partition,
    Offset,
    Time,
    Timestamp,
    Key,
    Value,
    Headers,
    DeliveryCount,
}

const FIELDS: [(&str, Part); 9] = [
    ("{topic}", Part::Topic),
    ("{partition}", Part::Partition),
    ("{offset}", Part::Offset),
    ("{time}", Part::Time),
    ("{timestamp}", Part::Timestamp),
    ("{key}", Part::Key),
    ("{value}", Part::Value),
    ("{headers}", Part::Headers),
    ("{delivery}", Part::DeliveryCount),
];
const ESCAPES: [(&str, &str); 5] = [
    ("\\t", "\t"),
    ("\\n", "\n"),
    ("\\\\", "\\"),
    ("{{", "{"),
    ("}}", "}"),
];

impl Template {
    /// Returns the template for the value alone or, with a separator, for the key, the separator and the value.
    pub fn key_and_value(separator: Option<String>) -> Self {
        Self(match separator {
            Some(separator) => vec![Part::Key, Part::Literal(separator), Part::Value],
            None => vec![Part::Value],
        })
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(mut rest: &str) -> Result<Self, String> {
        let fields = joined(FIELDS.map(|(name, _)| name), ", ");
        let mut parts = Vec::new();
        while let Some(letter) = rest.chars().next() {
            let escapes = ESCAPES.map(|(escape, text)| (escape, Part::Literal(text.to_owned())));
            let special = FIELDS
                .into_iter()
                .chain(escapes)
                .find(|(text, _)| rest.starts_with(text));
            let (len, part) = match special {
                Some((text, part)) => (text.len(), part),
                None if letter == '{' => {
                    return Err(format!("a {{ must be doubled, or begin one of {fields}"));
                }
                None => (letter.len_utf8(), Part::Literal(letter.into())),
            };
            parts.push(part);
            rest = &rest[len..];
        }
        if parts.iter().all(|part| matches!(part, Part::Literal(_))) {
            return Err(format!(
                "expected at least one of {fields}; for JSON, pass --json"
            ));
        }
        Ok(Self(parts))
    }
}

#[derive(Serialize)]
struct JsonRecord<'a> {
    topic: &'a str,
    partition: i32,
    #[serde(flatten)]
    record: RecordJson<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delivery_count: Option<i16>,
}

impl Format {
    /// Returns the format for text on standard output.
    pub fn text(template: Template) -> Self {
        Self::Text {
            template,
            is_for_terminal: io::stdout().is_terminal(),
        }
    }

    /// Writes a record. Only a share group counts deliveries.
    pub fn write(
        &self,
        topic: &str,
        partition: i32,
        offset: Offset,
        record: &Record<'_>,
        delivery_count: Option<i16>,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let Self::Text {
            template,
            is_for_terminal,
        } = self
        else {
            let json = JsonRecord {
                topic,
                partition,
                record: RecordJson::new(offset, record),
                delivery_count,
            };
            return write_json(&json, out);
        };
        let write_bytes: WriteBytes = if *is_for_terminal {
            write_escaped
        } else {
            |bytes, out| out.write_all(bytes)
        };
        for part in &template.0 {
            match part {
                Part::Literal(text) => out.write_all(text.as_bytes()),
                Part::Topic => out.write_all(topic.as_bytes()),
                Part::Partition => write!(out, "{partition}"),
                Part::Offset => write!(out, "{offset}"),
                Part::Time => write!(out, "{}", RecordTime(record.timestamp_ms)),
                Part::Timestamp => write!(out, "{}", record.timestamp_ms),
                Part::Key => write_bytes(record.key.unwrap_or_default(), out),
                Part::Value => write_bytes(record.value.unwrap_or_default(), out),
                Part::Headers => write_headers(record, write_bytes, out),
                Part::DeliveryCount => delivery_count.map_or(Ok(()), |count| write!(out, "{count}")),
            }?;
        }
        out.write_all(b"\n")
    }
}

type WriteBytes = fn(&[u8], &mut dyn Write) -> io::Result<()>;

/// Writes bytes as text, with escapes for control characters other than tabs and line feeds, and for what is not UTF-8.
fn write_escaped(bytes: &[u8], out: &mut dyn Write) -> io::Result<()> {
    const KEPT: [char; 2] = ['\t', '\n'];
    for chunk in bytes.utf8_chunks() {
        for piece in chunk.valid().split_inclusive(KEPT) {
            let (text, kept) = piece.split_at(piece.trim_end_matches(KEPT).len());
            write!(out, "{}{kept}", printable(text))?;
        }
        write!(out, "{}", chunk.invalid().escape_ascii())?;
    }
    Ok(())
}

/// Writes `NAME=VALUE,...`. A header whose value is null has no equals sign.
fn write_headers(record: &Record<'_>, write_bytes: WriteBytes, out: &mut impl Write) -> io::Result<()> {
    for (index, (name, value)) in record.headers().enumerate() {
        if index > 0 {
            out.write_all(b",")?;
        }
        write_bytes(name, out)?;
        if let Some(value) = value {
            out.write_all(b"=")?;
            write_bytes(value, out)?;
        }
    }
    Ok(())
}
