//! `raudal produce`: sends each line of standard input as a record.

mod lines;
mod murmur2;
mod sender;

use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use clap::Args;

use self::lines::{Input, Lines};
use self::sender::{PendingRecord, Sender};
use super::flag_values::parse_separator;
use super::partitions::check_partition;
use super::retry::{RetryArgs, find_topic};
use super::stdout::print;
use super::{ClientArgs, CommandResult};
use crate::client::{self, Cluster, Topic, is_transient};
use crate::protocol::batch::Compression;
use crate::protocol::wire::{MetadataRequest, MetadataRequestTopic};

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

pub fn run(args: ProduceArgs) -> CommandResult {
    let mut cluster = args.retry.connect(&args.client)?;
    let topic = find_or_create(&mut cluster, &args.topic)?;
    args.partition
        .map(|partition| check_partition(&topic, partition))
        .transpose()?;
    let mut sender = Sender::new(cluster, topic, args.compression)?;
    let read = send_lines(&args, &mut sender);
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

/// Queues each line of standard input as a record, and flushes whenever the input pauses. With `--key-separator`, empty
/// lines are skipped.
fn send_lines(args: &ProduceArgs, sender: &mut Sender) -> Result<(), Box<dyn Error>> {
    let mut lines = Lines::new(io::stdin(), args.raw)?;
    loop {
        let (line, mut value) = match lines.next()? {
            Input::Line { number, bytes } => (number, bytes),
            Input::Pause => {
                sender.flush()?;
                continue;
            }
            Input::End => return Ok(()),
        };
        let key = match &args.key_separator {
            None => None,
            Some(_) if value.is_empty() => continue,
            Some(separator) => Some(
                split_key(&mut value, separator.as_bytes())
                    .ok_or_else(|| stopped_at(line, format!("it has no key separator {separator:?}")))?,
            ),
        };
        let by_key = || {
            key.as_ref()
                .map(|key| murmur2::partition(key, sender.partition_count()))
        };
        let partition = args.partition.or_else(by_key);
        sender.push(
            partition,
            PendingRecord {
                line,
                timestamp_ms: jiff::Timestamp::now().as_millisecond(),
                key,
                value,
            },
        )?;
    }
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

/// Removes the key and the separator from the front of `line`, and returns the key. Returns `None` if the
/// line has no separator.
fn split_key(line: &mut Vec<u8>, separator: &[u8]) -> Option<Vec<u8>> {
    let at = line
        .windows(separator.len())
        .position(|window| window == separator)?;
    Some(line.drain(..at + separator.len()).take(at).collect())
}
