//! `raudal consume`: prints a topic's records.

mod fetched;
mod group_consumer;
mod member;
mod printer;
mod reader;

use std::io::{self, Write};
use std::str::FromStr;

use clap::Args;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::group_consumer::GroupConsumer;
use self::member::Member;
use self::printer::{Format, Printer};
use self::reader::{Reader, Start};
use super::flag_values::{parse_group, parse_separator, parse_time};
use super::retry::{RetryArgs, find_topic};
use super::stdout::print;
use super::{ClientArgs, CommandResult};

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
    /// Start at a time, such as 2026-01-31T09:00:00Z, or in milliseconds since 1970
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with = "from")]
    since: Option<i64>,
    /// Read only these partitions, separated by commas
    #[arg(long, short, value_name = "N", value_delimiter = ',')]
    partition: Vec<usize>,
    /// Share the partitions with this group, go on from its offsets, and commit what is printed
    #[arg(long, short, value_parser = parse_group, conflicts_with = "partition")]
    group: Option<String>,
    /// Wait for new records instead of stopping at the end
    #[arg(long, short)]
    follow: bool,
    /// Also print the records of aborted and open transactions
    #[arg(long)]
    uncommitted: bool,
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
    /// Print each key and SEP before the value; \t is a tab
    #[arg(long, short, value_name = "SEP", value_parser = parse_separator, allow_hyphen_values = true)]
    key_separator: Option<String>,
    #[command(flatten)]
    retry: RetryArgs,
    #[command(flatten)]
    client: ClientArgs,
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
    let mut cluster = args.retry.connect(&args.client)?;
    let topic = find_topic(&mut cluster, &args.topic)?;
    let start = args.since.map_or(args.from, Start::Time);
    let mut reader = Reader::new(cluster, topic.clone(), args.follow, !args.uncommitted);
    let format = if args.client.json {
        Format::Json
    } else {
        Format::Text {
            key_separator: args.key_separator,
        }
    };
    let mut printer = Printer::new(args.topic, format, args.count.unwrap_or(u64::MAX));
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
    reader.seek(&args.partition, start)?;
    print(|out| {
        while !reader.is_done() && !printer.is_done() && !stdout_is_closed() {
            reader.read(|partition, range, batches| printer.print(partition, range, batches, out))?;
            out.flush()?;
        }
        Ok(())
    })
}

/// Returns whether the process that reads standard output has closed it. With `--follow` on an idle topic
/// nothing is written, so no failed write would reveal that.
fn stdout_is_closed() -> bool {
    poll(
        &mut [PollFd::new(&io::stdout(), PollFlags::empty())],
        Some(&Timespec::default()),
    ) == Ok(1)
}
