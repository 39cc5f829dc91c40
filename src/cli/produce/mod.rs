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
use self::sender::{Pending, Sender};
use super::records::{check_partition, parse_separator, print};
use super::retry::{PatienceArgs, find_topic};
use super::{ClientArgs, Outcome};
use crate::client::{self, Cluster, Topic, is_transient};
use crate::protocol::batch::Compression;
use crate::protocol::wire::{MetadataRequest, MetadataRequestTopic};

/// Kafka says that a topic is unknown both while it creates it and when it never will.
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
    patience: PatienceArgs,
    #[command(flatten)]
    client: ClientArgs,
}

pub fn run(args: ProduceArgs) -> Outcome {
    let mut cluster = args.patience.connect(&args.client)?;
    let topic = find_or_create(&mut cluster, &args.topic)?;
    args.partition.map(|partition| check_partition(&topic, partition)).transpose()?;
    let mut sender = Sender::new(cluster, topic, args.compression, args.patience.limit())?;
    let read = send_lines(&args, &mut sender);
    // The lines before a faulty one are still sent.
    sender.flush()?;
    read?;
    if args.client.json {
        let summary = serde_json::json!({ "topic": args.topic, "records": sender.stored_records() });
        print(|out| Ok(writeln!(out, "{summary}")?))?;
    }
    Ok(())
}

fn find_or_create(cluster: &mut Cluster, name: &str) -> client::Result<Topic> {
    let topics = Some(vec![MetadataRequestTopic { name: Some(name.to_owned()), ..Default::default() }]);
    cluster.any()?.call(&MetadataRequest {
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
            outcome => return outcome,
        }
    }
}

fn send_lines(args: &ProduceArgs, sender: &mut Sender) -> Result<(), Box<dyn Error>> {
    let mut lines = Lines::new(io::stdin(), args.raw)?;
    loop {
        let (line, mut value) = match lines.next()? {
            Input::Line(number, bytes) => (number, bytes),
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
        let by_key = || key.as_ref().map(|key| murmur2::partition(key, sender.partition_count()));
        let partition = args.partition.or_else(by_key);
        sender.push(
            partition,
            Pending { line, timestamp_ms: jiff::Timestamp::now().as_millisecond(), key, value },
        )?;
    }
}

fn stopped_at(line: u64, cause: impl Display) -> String {
    let stored = if line > 1 { "; the lines before it are stored" } else { "" };
    format!("line {line}: {cause}{stored}")
}

/// Takes the key and the separator off the front of `line`.
fn split_key(line: &mut Vec<u8>, separator: &[u8]) -> Option<Vec<u8>> {
    let at = line.windows(separator.len()).position(|window| window == separator)?;
    Some(line.drain(..at + separator.len()).take(at).collect())
}
