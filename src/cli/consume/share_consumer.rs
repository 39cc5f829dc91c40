//! Consumes as a member of a share group. A record is acknowledged once it has been printed and flushed.

use std::error::Error;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::printer::Printer;
use super::stdout_is_closed;
use crate::cli::retry::{is_retriable, retry_for, with_leader_retries, with_retries};
use crate::cli::stdout::print;
use crate::cli::{CommandResult, interrupt};
use crate::client::share::{Acknowledgement, ShareConsumer};
use crate::client::{self, ClientError, Cluster, PartitionName, SettingsOwner, Topic};
use crate::protocol::ids::Offset;
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::special_timestamp::{EARLIEST, LATEST};
use crate::util::text::printable;
use crate::util::words::shell_operand;

/// The most records that are acquired at once. It is small so that a slow reader of the output gets through them
/// before their locks expire.
const MAX_RECORDS: u64 = 100;
/// How often a consumer that keeps getting records checks whether it has reached its end.
const END_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The state of `raudal consume --share`.
pub struct QueueConsumer {
    pub cluster: Cluster,
    pub group: String,
    pub topic: Topic,
    pub printer: Printer,
    pub acknowledgement: Acknowledgement,
    pub follow: bool,
}

impl QueueConsumer {
    /// Joins the group, prints records until done or interrupted, and leaves.
    pub fn run(mut self) -> CommandResult {
        let stop = interrupt::watch()?;
        let ends = self.list_offsets(LATEST)?;
        // The note is only advice, so a user who may not read the group's settings does without it.
        if self.will_skip_records(&ends).unwrap_or(false) {
            eprintln!(
                "Share group {} is new to this topic, and starts at its end. To get the older records too, run \
                 `raudal group reset-offsets --topic={} --to earliest {}`.",
                printable(&self.group),
                self.topic.name,
                shell_operand(&self.group)
            );
        }
        let mut consumer = ShareConsumer::new(&self.group, self.topic.clone());
        let result = print(|out| self.print_until_done(&mut consumer, &ends, &stop, out));
        // After an error, the retry timeout has usually been used up once already.
        let leave_timeout = match result {
            Ok(()) => self.cluster.options().retry_timeout,
            Err(_) => Duration::ZERO,
        };
        let left = retry_for(leave_timeout, || consumer.leave(&mut self.cluster));
        result.and(left.map_err(Into::into))
    }

    fn list_offsets(&mut self, timestamp: i64) -> client::Result<Vec<Offset>> {
        with_leader_retries(&mut self.cluster, &mut self.topic, |cluster, topic| {
            cluster.list_offsets(topic, timestamp)
        })
    }

    /// Returns whether the group is about to start at the end of a topic that has records.
    fn will_skip_records(&mut self, ends: &[Offset]) -> client::Result<bool> {
        let known =
            with_retries(&mut self.cluster, |cluster| {
                match cluster.describe_group(&self.group)? {
                    Some(found) if !found.is_share_group() => Ok(true),
                    Some(_) => Ok((cluster.share_partitions(&self.group)?.keys())
                        .any(|name| name.topic == self.topic.name)),
                    None => Ok(false),
                }
            })?;
        if known || self.list_offsets(EARLIEST)? == ends {
            return Ok(false);
        }
        let settings = self.cluster.settings(&SettingsOwner::Group(self.group.clone()))?;
        Ok(settings.iter().any(|setting| {
            setting.name == "share.auto.offset.reset" && setting.value.as_deref() == Some("latest")
        }))
    }

    fn print_until_done(
        &mut self,
        consumer: &mut ShareConsumer,
        ends: &[Offset],
        stop: &AtomicBool,
        out: &mut impl Write,
    ) -> CommandResult {
        let mut next_end_check = Instant::now() + END_CHECK_INTERVAL;
        while !stop.load(Ordering::Relaxed) && !self.printer.is_done() && !stdout_is_closed() {
            self.print_one_fetch(consumer, out)?;
            if !self.follow && (consumer.is_idle() || Instant::now() >= next_end_check) {
                if self.has_finished(ends, consumer.is_idle())? {
                    break;
                }
                next_end_check = Instant::now() + END_CHECK_INTERVAL;
            }
        }
        Ok(())
    }

    fn print_one_fetch(&mut self, consumer: &mut ShareConsumer, out: &mut impl Write) -> CommandResult {
        let max_records = self.printer.records_left().min(MAX_RECORDS) as i32;
        let acquired = with_retries(&mut self.cluster, |cluster| consumer.poll(cluster, max_records))?;
        if acquired.is_empty() {
            return Ok(());
        }
        let acknowledgements = acquired
            .iter()
            .map(|acquired| self.printer.print_acquired(acquired, self.acknowledgement, out))
            .collect::<Result<_, Box<dyn Error>>>()?;
        out.flush()?;
        match consumer.acknowledge(&mut self.cluster, acknowledgements) {
            Err(error) if means_redelivery(&error) => {
                eprintln!("warning: {}; they may be delivered again", printable(error));
                Ok(())
            }
            result => Ok(result?),
        }
    }

    /// Returns whether the group, through any of its members, has finished with every record before `ends`.
    fn has_finished(&mut self, ends: &[Offset], is_idle: bool) -> client::Result<bool> {
        let (group, topic) = (&self.group, &self.topic.name);
        with_retries(&mut self.cluster, |cluster| {
            let states = cluster.share_partitions(group)?;
            let mut unset = Vec::new();
            for (partition, &end) in (0..).zip(ends) {
                let name = PartitionName::new(topic, partition);
                let Some(state) = states.get(&name) else {
                    return Ok(false);
                };
                client::check(state.error_code, state.error_message.as_deref(), || {
                    format!("read the backlog of {name}")
                })?;
                if state.start_offset == Offset::NONE {
                    unset.push(partition);
                } else if state.lag != 0 && state.start_offset < end {
                    return Ok(false);
                }
            }
            if unset.is_empty() || !is_idle {
                return Ok(unset.is_empty());
            }
            // Kafka shows no start offset before the first acknowledgement. Such a partition counts as finished once it
            // has a member that would have taken its records.
            let members = cluster.describe_group(group)?.map(|found| found.members);
            let assigned = members.iter().flatten().filter_map(|it| it.assignment.get(topic));
            assigned.for_each(|partitions| unset.retain(|partition| !partitions.contains(partition)));
            Ok(unset.is_empty())
        })
    }
}

/// Returns whether an acknowledgement failed only because the locks have expired, or the leader has changed or gone.
fn means_redelivery(error: &ClientError) -> bool {
    is_retriable(error) || error.code() == Some(ErrorCode::INVALID_RECORD_STATE)
}
