//! `raudal consume`: prints a topic's records.

mod format;
mod group_consumer;
mod member;
mod printer;
mod reader;
mod share_consumer;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use clap::{Args, ValueEnum};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::format::{Format, Template};
use self::group_consumer::GroupConsumer;
use self::member::Member;
use self::printer::{Filter, Printer};
use self::reader::{End, Reader, Selection, Start};
use self::share_consumer::QueueConsumer;
use super::flag_values::{parse_group, parse_separator};
use super::retry::{RetryArgs, find_topic};
use super::stdout::print;
use super::text::joined;
use super::{ClientArgs, CommandResult};
use crate::client::share::Acknowledgement;
use crate::client::usual_partitions;
use crate::config::time::Time;

#[derive(Args)]
pub struct ConsumeArgs {
    topic: String,
    /// Where to start in each partition: beginning, end, an offset, or -N for the last N
    #[arg(
        long,
        value_name = "WHERE",
        default_value = "beginning",
        allow_negative_numbers = true
    )]
    from: Start,
    /// Start at a time, such as 1h (ago), '2026-01-31 09:00' or 2026-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", conflicts_with = "from")]
    since: Option<Time>,
    /// Print only the records from before this time, wherever they are in their partitions
    #[arg(long, value_name = "TIME", conflicts_with = "follow")]
    until: Option<Time>,
    /// Print only the records with this key, from the partitions where the common clients put it
    #[arg(long, group = "keys", conflicts_with = "group")]
    key: Option<OsString>,
    /// Like --key, for a key in base64, as --json prints one that is not text
    #[arg(long, value_name = "BASE64", value_parser = parse_base64, group = "keys", conflicts_with = "group")]
    key_base64: Option<Bytes>,
    /// Look for the key in every partition
    #[arg(long, requires = "keys", conflicts_with = "partition")]
    all_partitions: bool,
    /// Read only these partitions, separated by commas
    #[arg(long, short, value_name = "N", value_delimiter = ',')]
    partition: Vec<usize>,
    /// Share the partitions with this group, go on from its offsets, and commit what is printed
    #[arg(long, short, value_parser = parse_group, conflicts_with = "partition")]
    group: Option<String>,
    /// Use the topic as a queue: --group is a share group, and each record goes to one of its members
    #[arg(long, requires = "group", conflicts_with_all = ["from", "since", "until", "isolation_level", "uncommitted"])]
    share: bool,
    /// With --share, how to acknowledge each record once it is printed
    #[arg(long, value_name = "HOW", default_value = "accept", requires = "share")]
    ack: Acknowledgement,
    /// Wait for new records instead of stopping at the end
    #[arg(long, short)]
    follow: bool,
    /// Whether to print the records of aborted and open transactions
    #[arg(
        long,
        value_name = "LEVEL",
        default_value = "read_committed",
        ignore_case = true
    )]
    isolation_level: IsolationLevel,
    /// Short for --isolation-level read_uncommitted
    #[arg(long, conflicts_with = "isolation_level")]
    uncommitted: bool,
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
    /// Print each key and SEP before the value; \t is a tab
    #[arg(long, short, value_name = "SEP", value_parser = parse_separator, allow_hyphen_values = true)]
    key_separator: Option<String>,
    /// Print this for each record, with {topic}, {partition}, {offset}, {time}, {timestamp}, {key}, {value},
    /// {headers} and {delivery} filled in; \t is a tab
    #[arg(long, value_name = "TEMPLATE", conflicts_with_all = ["key_separator", "json"])]
    format: Option<Template>,
    #[command(flatten)]
    retry: RetryArgs,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum IsolationLevel {
    #[value(alias = "read-committed")]
    ReadCommitted,
    #[value(alias = "read-uncommitted")]
    ReadUncommitted,
}

fn parse_base64(text: &str) -> Result<Bytes, base64::DecodeError> {
    STANDARD.decode(text).map(Bytes::from)
}

impl FromStr for Start {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.parse()) {
            ("beginning", _) => Ok(Self::Beginning),
            ("end", _) => Ok(Self::FromEnd(0)),
            (_, Ok(back @ ..0)) => Ok(Self::FromEnd(back)),
            (_, Ok(offset)) => Ok(Self::Offset(offset)),
            _ => Err("expected beginning, end, an offset or -N; a time goes to --since"),
        }
    }
}

pub fn run(args: ConsumeArgs) -> CommandResult {
    explain_times(args.since.as_ref(), args.until.as_ref())?;
    let mut cluster = args.retry.connect(&args.client)?;
    let topic = find_topic(&mut cluster, &args.topic)?;
    let [since_ms, until_ms] = [args.since, args.until].map(|time| time.map(|time| time.as_ms()));
    let start = match (since_ms, args.from, until_ms) {
        (Some(time_ms), ..) => Start::Time(time_ms),
        (None, Start::FromEnd(back @ ..0), Some(time_ms)) => Start::FromTime { back, time_ms },
        (None, from, _) => from,
    };
    let end = if args.follow { End::Never } else { End::OfLog };
    let reads_committed = args.isolation_level == IsolationLevel::ReadCommitted && !args.uncommitted;
    let format = if args.client.json {
        Format::Json
    } else {
        Format::text(
            args.format
                .unwrap_or_else(|| Template::key_and_value(args.key_separator)),
        )
    };
    let key = args
        .key
        .map(|key| Bytes::from(key.into_vec()))
        .or(args.key_base64);
    // In a group, `--since` only places the partitions that have no committed offset.
    let earliest_ms = since_ms.filter(|_| args.group.is_none()).unwrap_or(i64::MIN);
    let filter = Filter {
        key: key.clone(),
        times_ms: until_ms.map(|until_ms| earliest_ms..until_ms),
    };
    let mut printer = Printer::new(args.topic, format, filter, args.count.unwrap_or(u64::MAX));
    if let Some(group) = args.group.clone().filter(|_| args.share) {
        let consumer = QueueConsumer {
            cluster,
            group,
            topic,
            printer,
            acknowledgement: args.ack,
            follow: args.follow,
        };
        return consumer.run();
    }
    let mut reader = Reader::new(cluster, topic.clone(), end, reads_committed);
    if let Some(group) = args.group {
        let consumer = GroupConsumer {
            reader,
            printer,
            start,
            initial_partition_count: topic.leaders.len() as i32,
            follow: args.follow,
            retry_timeout: args.retry.timeout(),
        };
        return consumer.run(|| Member::join(args.retry.connect(&args.client)?, group, topic));
    }
    let selection = match key {
        _ if !args.partition.is_empty() => Selection::Listed(args.partition),
        Some(key) if !args.all_partitions => {
            explain_partitions_of(&key, topic.leaders.len());
            Selection::OfKey(key)
        }
        _ => Selection::All,
    };
    reader.select(selection, start)?;
    print(|out| {
        while !reader.is_done() && !printer.is_done() && !stdout_is_closed() {
            reader.read(|partition, range, batches| printer.print(partition, range, batches, out))?;
            out.flush()?;
        }
        Ok(())
    })
}

/// Prints how each time was understood, unless its text left no doubt. Fails if the two are in the wrong order.
fn explain_times(since: Option<&Time>, until: Option<&Time>) -> CommandResult {
    if let Some((since, until)) = since.zip(until)
        && since.as_ms() > until.as_ms()
    {
        return Err(format!("--since {since} is after --until {until}").into());
    }
    for (flag, time) in [("--since", since), ("--until", until)] {
        if let Some(time) = time.filter(|time| time.depends_on_host) {
            eprintln!("{flag} is {time}.");
        }
    }
    Ok(())
}

/// Says which partitions are read for `key`, since nothing in a topic shows whether its other partitions have the key.
fn explain_partitions_of(key: &[u8], partition_count: usize) {
    let partitions = usual_partitions(key, partition_count);
    if partitions.len() < partition_count {
        eprintln!(
            "Reading only where Java, librdkafka and Sarama put this key: partition {} of {partition_count}. If \
             partitions were added, or a producer chooses its own, pass --all-partitions.",
            joined(partitions, ", ")
        );
    }
}

/// Returns whether the process that reads standard output has closed it. With `--follow` on an idle topic
/// nothing is written, so no failed write would reveal that.
fn stdout_is_closed() -> bool {
    poll(
        &mut [PollFd::new(&io::stdout(), PollFlags::empty())],
        Some(&Timespec::default()),
    ) == Ok(1)
}
