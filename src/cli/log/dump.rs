//! Prints segments, batches and records for `raudal log dump`.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::json;

use crate::cli::text::write_json;
use crate::client::RecordJson;
use crate::protocol::batch::{Compression, Header, Record, RecordIter};
use crate::protocol::ids::Offset;
use crate::tools::inspect::SegmentFile;

/// The output options of `log dump`.
#[derive(Clone, Copy)]
pub struct Format {
    pub json: bool,
    /// Whether each batch's records are printed after its header.
    pub records: bool,
}

/// One line of the JSON output.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Line<'a> {
    Batch {
        byte: u64,
        bytes: usize,
        base_offset: i64,
        last_offset: i64,
        records: i32,
        compression: &'static str,
        timestamp_type: &'static str,
        max_timestamp: i64,
        leader_epoch: i32,
        producer_id: i64,
        producer_epoch: i16,
        base_sequence: i32,
        transactional: bool,
        control: bool,
        crc: u32,
    },
    Record(RecordJson<'a>),
}

impl Line<'_> {
    fn batch(byte: u64, header: &Header) -> Self {
        Self::Batch {
            byte,
            bytes: header.size_bytes,
            base_offset: header.base_offset.0,
            last_offset: header.last_offset().0,
            records: header.record_count,
            compression: codec(header),
            timestamp_type: timestamp_type(header),
            max_timestamp: header.max_timestamp_ms,
            leader_epoch: header.leader_epoch.0,
            producer_id: header.producer_id.0,
            producer_epoch: header.producer_epoch,
            base_sequence: header.base_sequence,
            transactional: header.is_transactional(),
            control: header.is_control(),
            crc: header.crc,
        }
    }
}

impl Format {
    /// Prints the line that opens a segment.
    pub fn write_segment(self, segment: &SegmentFile, out: &mut impl Write) -> io::Result<()> {
        let SegmentFile {
            path,
            base,
            size_bytes,
            ..
        } = segment;
        let journaled_bytes = segment.journaled_bytes();
        if self.json {
            let mut fields =
                json!({ "file": path.to_string_lossy(), "base_offset": base.0, "bytes": size_bytes });
            if journaled_bytes > 0 {
                fields["journal_bytes"] = journaled_bytes.into();
            }
            writeln!(out, "{}", json!({ "segment": fields }))
        } else {
            let source = if journaled_bytes > 0 {
                format!(", {journaled_bytes} of them read from the journal")
            } else {
                String::new()
            };
            writeln!(
                out,
                "{}: {size_bytes} bytes from offset {base}{source}",
                path.display()
            )
        }
    }

    /// Prints the header of the batch at position `byte` of its segment, and its records if they are wanted.
    pub fn write_batch(
        self,
        byte: u64,
        header: &Header,
        records: &[u8],
        out: &mut impl Write,
    ) -> io::Result<()> {
        if self.json {
            write_json(&Line::batch(byte, header), out)?;
        } else {
            write_header(byte, header, out)?;
        }
        for record in RecordIter::new(header, if self.records { records } else { &[] }).flatten() {
            let offset = header.base_offset + record.offset_delta.into();
            if self.json {
                write_json(&Line::Record(RecordJson::new(offset, &record)), out)?;
            } else {
                write_record(offset, &record, out)?;
            }
        }
        Ok(())
    }
}

fn codec(header: &Header) -> &'static str {
    header.compression().map_or("unknown", Compression::name)
}

fn timestamp_type(header: &Header) -> &'static str {
    if header.has_log_append_time() {
        "LogAppendTime"
    } else {
        "CreateTime"
    }
}

fn write_header(byte: u64, header: &Header, out: &mut impl Write) -> io::Result<()> {
    let Header {
        base_offset,
        record_count,
        size_bytes,
        leader_epoch,
        max_timestamp_ms,
        ..
    } = header;
    let last_offset = header.last_offset();
    let codec = codec(header);
    let timestamp_type = timestamp_type(header);
    write!(
        out,
        "  offsets={base_offset}-{last_offset} records={record_count} byte={byte} bytes={size_bytes}"
    )?;
    write!(
        out,
        " compression={codec} {timestamp_type}={max_timestamp_ms} epoch={leader_epoch}"
    )?;
    if header.has_producer() {
        let Header {
            producer_id,
            producer_epoch,
            base_sequence,
            ..
        } = header;
        write!(
            out,
            " producer={producer_id}/{producer_epoch} sequence={base_sequence}"
        )?;
    }
    for (is_set, flag) in [
        (header.is_transactional(), "transactional"),
        (header.is_control(), "control"),
    ] {
        if is_set {
            write!(out, " {flag}")?;
        }
    }
    writeln!(out)
}

fn write_record(offset: Offset, record: &Record<'_>, out: &mut impl Write) -> io::Result<()> {
    let key = quoted(record.key);
    let value = quoted(record.value);
    write!(
        out,
        "    offset={offset} timestamp={} key={key} value={value}",
        record.timestamp_ms
    )?;
    for (name, value) in record.headers() {
        write!(out, " header={}:{}", quoted(Some(name)), quoted(value))?;
    }
    writeln!(out)
}

/// Returns the bytes quoted and escaped, so that a record stays on its line and cannot send commands to the
/// terminal.
fn quoted(bytes: Option<&[u8]>) -> String {
    match bytes.map(|bytes| (bytes, str::from_utf8(bytes))) {
        None => "null".to_owned(),
        Some((_, Ok(text))) => format!("{text:?}"),
        Some((bytes, Err(_))) => format!("\"{}\"", bytes.escape_ascii()),
    }
}
