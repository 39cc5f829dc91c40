//! `raudal produce`: sends each line of standard input as a record.

mod lines;
mod record;
mod sender;

use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};

use self::lines::{Input, Lines};
use self::record::NewRecord;
use self::sender::{PendingRecord, Sender};
use super::flag_values::parse_separator;
use super::partitions::check_partition;
use super::retry::{RetryArgs, find_topic};
use super::stdout::print;
use super::{ClientArgs, CommandResult};
use crate::client::{self, Cluster, Partitioner, Topic, is_transient};
use crate::protocol::batch::Compression;
use crate::protocol::wire::{MetadataRequest, MetadataRequestTopic};
use crate::util::text::parse_key_value;

/// How long to wait for a topic to be created automatically. Kafka reports a topic as unknown both while it
/// is creating it and when it never will, so only time tells the two apart.
const CREATION_WAIT: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct ProduceArgs {
    /// The topic, which is created if the broker allows that
    topic: String,
    /// Take what comes before the first SEP of each line as its key; \t is a tab
    #[arg(long, short, value_name = "SEP", value_parser = parse_separator, allow_hyphen_values = true)]
    key_separator: Option<String>,
    /// Send an empty value as null, which deletes its key from a compacted topic
    #[arg(long, requires = "key_separator")]
    tombstones: bool,
    /// Add this header to every record; may be repeated
    #[arg(long, short = 'H', value_name = "NAME=VALUE", value_parser = parse_key_value)]
    header: Vec<(String, String)>,
    /// What each line is
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    input: InputFormat,
    /// How a key's partition is chosen
    #[arg(
        long,
        value_name = "HASH",
        default_value = "murmur2",
        conflicts_with = "partition"
    )]
    partitioner: Partitioner,
    /// With --input json, send each record to the partition that its line names
    #[arg(long, conflicts_with_all = ["partition", "partitioner"])]
    keep_partitions: bool,
    /// Send everything to this partition, whatever the keys
    #[arg(long, short, value_name = "N")]
    partition: Option<usize>,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(long, short = 'z', value_name = "CODEC", default_value = "none")]
    compression: Compression,
    /// Keep a leading byte order mark and the CR of each CRLF
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    retry: RetryArgs,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum InputFormat {
    /// A value, or with --key-separator a key and a value
    Text,
    /// A whole record, as `consume --json` prints it
    Json,
}

pub fn run(args: ProduceArgs) -> CommandResult {
    match args.input {
        InputFormat::Text if args.keep_partitions => Err("--keep-partitions needs --input json")?,
        InputFormat::Json if args.key_separator.is_some() => Err("--key-separator is not for --input json")?,
        _ => {}
    }
    let mut cluster = args.retry.connect(&args.client)?;
    let topic = find_or_create(&mut cluster, &args.topic)?;
    args.partition
        .map(|partition| check_partition(&topic, partition))
        .transpose()?;
    let mut sender = Sender::new(cluster, topic.clone(), args.compression)?;
    let read = send_lines(&args, &topic, &mut sender);
    // Flush before reporting a bad line, so that the lines before it are still stored.
    sender.flush()?;
    read?;
    if args.client.json {
        let summary = serde_json::json!({ "topic": args.topic, "records": sender.stored_records() });
        print(|out| Ok(writeln!(out, "{summary}")?))?;
    }
    Ok(())
}

/// Looks the topic up, after asking the broker to create it if it is missing.
fn find_or_create(cluster: &mut Cluster, name: &str) -> client::Result<Topic> {
    let topics = Some(vec![MetadataRequestTopic {
        name: Some(name.to_owned()),
        ..Default::default()
    }]);
    cluster.any_broker()?.call(&MetadataRequest {
        topics,
        allow_auto_topic_creation: true,
        ..Default::default()
    })?;
    let deadline = Instant::now() + CREATION_WAIT;
    loop {
        match find_topic(cluster, name) {
            Err(error) if error.code().is_some_and(is_transient) && Instant::now() < deadline => {
                std::thread::sleep(CREATION_WAIT / 50);
            }
            result => return result,
        }
    }
}

/// Queues each line of standard input as a record, and flushes whenever the input pauses.
fn send_lines(args: &ProduceArgs, topic: &Topic, sender: &mut Sender) -> Result<(), Box<dyn Error>> {
    let mut lines = Lines::new(io::stdin(), args.raw)?;
    loop {
        let (line, bytes) = match lines.next()? {
            Input::Line { number, bytes } => (number, bytes),
            Input::Pause => {
                sender.flush()?;
                continue;
            }
            Input::End => return Ok(()),
        };
        let Some(record) = parse_line(args, bytes).map_err(|cause| stopped_at(line, cause))? else {
            continue;
        };
        let partition = choose_partition(args, topic, &record).map_err(|cause| stopped_at(line, cause))?;
        sender.push(partition, PendingRecord { line, record })?;
    }
}

/// Returns the line's record, or `None` for an empty line that cannot be one.
fn parse_line(args: &ProduceArgs, line: Vec<u8>) -> Result<Option<NewRecord>, String> {
    let separator = args.key_separator.as_deref();
    let mut record = match args.input {
        InputFormat::Text if separator.is_some() && line.is_empty() => return Ok(None),
        InputFormat::Text => NewRecord::from_text(line, separator, args.tombstones)?,
        InputFormat::Json if line.trim_ascii().is_empty() => return Ok(None),
        InputFormat::Json => NewRecord::from_json(&line)?,
    };
    let header =
        |(name, value): &(String, String)| (name.clone().into_bytes(), Some(value.clone().into_bytes()));
    record.headers.extend(args.header.iter().map(header));
    Ok(Some(record))
}

/// Returns the record's partition, or `None` if any will do. `topic` is as it was at the start. Partitions added later are
/// not used, so that a key keeps its partition throughout a run.
fn choose_partition(args: &ProduceArgs, topic: &Topic, record: &NewRecord) -> Result<Option<usize>, String> {
    if args.keep_partitions {
        let partition = record.source_partition.ok_or("it names no partition to keep")?;
        return check_partition(topic, partition).map(Some);
    }
    let of_key = |key: &Vec<u8>| args.partitioner.partition(key, topic.leaders.len());
    Ok(args.partition.or_else(|| record.key.as_ref().map(of_key)))
}

/// Returns the error message for a run that stopped at `line`.
fn stopped_at(line: u64, cause: impl Display) -> String {
    let stored = if line > 1 {
        "; the lines before it are stored"
    } else {
        ""
    };
    format!("line {line}: {cause}{stored}")
}
