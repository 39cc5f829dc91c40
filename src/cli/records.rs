//! What the commands share: partitions, the values of flags, and printing.

use std::io::{self, BufWriter, ErrorKind, StdoutLock, Write};

use super::Outcome;
use crate::client::{self, Cluster, Topic, check};
use crate::config::units;
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::{ErrorCode, ListOffsetsPartition, ListOffsetsRequest, ListOffsetsTopic};

pub type Stdout = BufWriter<StdoutLock<'static>>;

/// Runs `print` on buffered standard output, and flushes it. A closed pipe, as after `| head`, is not an
/// error. Any other `io::Error` from `print` is reported as a failure to write.
pub fn print(print: impl FnOnce(&mut Stdout) -> Outcome) -> Outcome {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let printed = print(&mut out);
    let flushed = out.flush();
    let Err(error) = printed.and(flushed.map_err(Into::into)) else { return Ok(()) };
    match error.downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        Some(cause) => Err(format!("cannot write to standard output: {cause}").into()),
        None => Err(error),
    }
}

/// Parses `--key-separator`. A tab is hard to type, so `\t` stands for one.
pub fn parse_separator(text: &str) -> Result<String, &'static str> {
    match text {
        "" => Err("the separator must not be empty"),
        "\\t" => Ok("\t".to_owned()),
        _ => Ok(text.to_owned()),
    }
}

/// Parses a date and time, or a number of milliseconds, into milliseconds since 1970.
pub fn parse_time(text: &str) -> Result<i64, &'static str> {
    let time_ms = text.parse().or_else(|_| text.parse().map(jiff::Timestamp::as_millisecond));
    // A time before 1970 becomes 0, because ListOffsets gives negative timestamps special meanings.
    time_ms.map(|time_ms: i64| time_ms.max(0)).map_err(|_| {
        "expected a date and time with its zone, such as 2026-01-31T09:00:00Z, or milliseconds since 1970"
    })
}

/// Parses a rate such as `20MiB` or `20MiB/s` into bytes per second.
pub fn parse_rate(text: &str) -> Result<usize, &'static str> {
    let rate = units::size(text.strip_suffix("/s").unwrap_or(text))?;
    if rate == 0 { Err("the rate must be above 0") } else { Ok(rate) }
}

/// Parses a group id, whose length must fit the 16-bit length of a string in the protocol.
pub fn parse_group(text: &str) -> Result<String, &'static str> {
    let fits = (1..=i16::MAX as usize).contains(&text.len());
    fits.then(|| text.to_owned()).ok_or("a group's name must have from 1 to 32,767 bytes")
}

/// Returns `partition` if the topic has it, and otherwise an error that names the topic's last partition.
pub fn check_partition(topic: &Topic, partition: usize) -> Result<usize, String> {
    let last = topic.leaders.len() - 1;
    if partition > last {
        return Err(format!("topic {} has no partition {partition}: its last is {last}", topic.name));
    }
    Ok(partition)
}

/// Asks `leader` once for one partition's offset at `timestamp`. Each partition gets a request of its own, so
/// that an offline partition does not fail the others.
pub fn offset_at(
    cluster: &mut Cluster,
    (topic, partition_index): (&str, i32),
    leader: BrokerId,
    timestamp: i64,
) -> client::Result<Offset> {
    let partitions = vec![ListOffsetsPartition { partition_index, timestamp, ..Default::default() }];
    let topics = vec![ListOffsetsTopic { name: topic.to_owned(), partitions }];
    let request = ListOffsetsRequest { replica_id: BrokerId::NONE, topics, ..Default::default() };
    let listed =
        cluster.broker(leader)?.call(&request)?.topics.pop().and_then(|mut found| found.partitions.pop());
    let (code, offset) = listed
        .map_or((ErrorCode::UNKNOWN_SERVER_ERROR, Offset::NONE), |found| (found.error_code, found.offset));
    check(code, None, || format!("list the offsets of {topic}-{partition_index}"))?;
    Ok(offset)
}
