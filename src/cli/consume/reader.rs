//! Tracks the position in each partition, and fetches from the partitions' leaders one after another.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::cli::CommandResult;
use crate::cli::partitions::check_partition;
use crate::cli::retry::{list_offset_with_retries, refresh_leaders, with_leader_retries, with_retries};
use crate::client::{self, Cluster, Fetched, Topic, check, usual_partitions};
use crate::protocol::ids::Offset;
use crate::protocol::wire::special_timestamp::{EARLIEST, LATEST};
use crate::protocol::wire::{FetchPartition, FetchRequest, FetchTopic, READ_COMMITTED};

/// The total time that a round of fetches waits when there are no new records. It is divided among the
/// leaders, so that a new record on one leader is not delayed long by the waits on the others.
const IDLE_ROUND_MS: i32 = 100;
const PARTITION_MAX_BYTES: i32 = 1 << 20;
const FETCH_MAX_BYTES: i32 = 8 << 20;
/// How often `--follow` looks for new partitions.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const NO_END: Offset = Offset(i64::MAX);

/// Where to start reading a partition.
#[derive(Clone, Copy)]
pub enum Start {
    Beginning,
    Offset(i64),
    /// A distance from the end of the log, which is zero or negative.
    FromEnd(i64),
    /// The first record at or after this time, in milliseconds since 1970.
    Time(i64),
    /// A negative distance from the first record at or after a time.
    FromTime {
        back: i64,
        time_ms: i64,
    },
    /// The group's committed offset.
    Committed(Offset),
}

/// Where to stop reading a partition.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// At the end that the log had when its reading began.
    OfLog,
    Never,
}

/// Which partitions to read.
pub enum Selection {
    All,
    Listed(Vec<usize>),
    /// Those to which the common clients send this key.
    OfKey(Bytes),
}

/// Fetches a range of offsets from each of some partitions of one topic.
pub struct Reader {
    cluster: Cluster,
    topic: Topic,
    selection: Selection,
    end: End,
    reads_committed: bool,
    /// The offsets that are still to be read, by partition.
    wanted: BTreeMap<i32, Range<Offset>>,
    /// When to look for new partitions next. It is `None` unless the topic is followed outside a group.
    next_refresh: Option<Instant>,
    /// The number of rounds of fetches so far.
    rounds: usize,
    /// Whether the last round returned no records. The next round's fetches then wait for some.
    idle: bool,
}

impl Reader {
    pub fn new(cluster: Cluster, topic: Topic, end: End, reads_committed: bool) -> Self {
        Self {
            cluster,
            topic,
            selection: Selection::Listed(Vec::new()),
            end,
            reads_committed,
            wanted: BTreeMap::new(),
            next_refresh: None,
            rounds: 0,
            idle: false,
        }
    }

    /// Positions the selected partitions at `start`. If the reading has no end, the selection follows the topic's growth.
    pub fn select(&mut self, selection: Selection, start: Start) -> CommandResult {
        self.selection = selection;
        self.seek_selected(start)
    }

    /// Positions those of the selected partitions that have no position yet.
    fn seek_selected(&mut self, start: Start) -> CommandResult {
        let partition_count = self.topic.leaders.len();
        let partitions = match &self.selection {
            Selection::All => (0..partition_count).collect(),
            Selection::Listed(partitions) => partitions.iter().copied().collect(),
            Selection::OfKey(key) => usual_partitions(key, partition_count),
        };
        for partition in partitions {
            let partition = check_partition(&self.topic, partition)? as i32;
            if !self.wanted.contains_key(&partition) {
                self.seek(partition, start)?;
            }
        }
        self.next_refresh = (self.end == End::Never).then(|| Instant::now() + REFRESH_INTERVAL);
        Ok(())
    }

    /// Positions one partition at `start`.
    pub fn seek(&mut self, partition: i32, start: Start) -> CommandResult {
        check_partition(&self.topic, partition as usize)?;
        let range = self.offsets_to_read(partition, start)?;
        self.wanted.insert(partition, range);
        Ok(())
    }

    /// Returns the offsets to read in a partition: from `start` to where the reading ends.
    fn offsets_to_read(&mut self, partition: i32, start: Start) -> Result<Range<Offset>, Box<dyn Error>> {
        let mut at =
            |timestamp| list_offset_with_retries(&mut self.cluster, &mut self.topic, partition, timestamp);
        let first = at(EARLIEST)?;
        let end = at(LATEST)?;
        let mut at_time = |time_ms| at(time_ms).map(|found| if found == Offset::NONE { end } else { found });
        let start = match start {
            Start::Beginning => first,
            Start::FromEnd(back) => first.max(end + back),
            Start::FromTime { back, time_ms } => first.max(at_time(time_ms)? + back),
            Start::Time(time_ms) => at_time(time_ms)?,
            Start::Committed(offset) if (first..=end).contains(&offset) => offset,
            Start::Committed(offset) => Err(format!(
                "the group's offset {offset} is outside {}-{partition}, which starts at {first} and ends at \
                 {end}; move it with `raudal group reset-offsets`",
                self.topic.name
            ))?,
            Start::Offset(offset) if (first.0..=end.0).contains(&offset) => Offset(offset),
            Start::Offset(offset) => {
                let name = &self.topic.name;
                Err(format!(
                    "offset {offset} is outside {name}-{partition}, which starts at {first} and ends at {end}"
                ))?
            }
        };
        Ok(start..if self.end == End::Never { NO_END } else { end })
    }

    /// Stops reading every partition that is not in `partitions`.
    pub fn retain(&mut self, partitions: &BTreeSet<i32>) {
        self.wanted.retain(|partition, _| partitions.contains(partition));
    }

    /// Refreshes the topic's partitions and leaders. Fails if the topic has been deleted.
    pub fn refresh(&mut self) -> client::Result<()> {
        with_retries(&mut self.cluster, |cluster| {
            refresh_leaders(cluster, &mut self.topic)
        })
    }

    /// Returns the next offset to read in each partition.
    pub fn positions(&self) -> impl Iterator<Item = (i32, Offset)> {
        self.wanted
            .iter()
            .map(|(&partition, range)| (partition, range.start))
    }

    pub fn is_done(&self) -> bool {
        self.wanted.values().all(Range::is_empty)
    }

    /// Fetches once from each leader, and calls `consume` for each partition that returned batches. `consume` gets the
    /// partition, its wanted offsets and the fetched data, and returns the offset to fetch next.
    pub fn read(
        &mut self,
        mut consume: impl FnMut(i32, Range<Offset>, &Fetched) -> Result<Offset, Box<dyn Error>>,
    ) -> CommandResult {
        if self.next_refresh.is_some_and(|due| due <= Instant::now()) {
            // An error can be ignored here, because the fetch below meets the same problem and retries.
            let _ = refresh_leaders(&mut self.cluster, &mut self.topic);
            self.seek_selected(Start::Beginning)?;
        }
        self.rounds += 1;
        let mut found = BTreeMap::new();
        let round = FetchRound {
            wanted: &self.wanted,
            number: self.rounds,
            waits_for_records: self.idle,
            reads_committed: self.reads_committed,
        };
        // A fetch error is returned only at the end of this function, so that the batches that arrived before it are
        // still printed.
        let result = with_leader_retries(&mut self.cluster, &mut self.topic, |cluster, topic| {
            round.fetch(cluster, topic, &mut found)
        });
        self.idle = found.values().all(|fetched| fetched.batches.is_empty());
        for (&partition, range) in &mut self.wanted {
            let Some(fetched) = found.get(&partition) else {
                continue;
            };
            let is_at_open_transaction =
                self.reads_committed && (Offset(0)..=range.start).contains(&fetched.last_stable_offset);
            if !fetched.batches.is_empty() {
                range.start = consume(partition, range.clone(), fetched)?;
            } else if is_at_open_transaction && self.end != End::Never {
                let name = &self.topic.name;
                let offset = fetched.last_stable_offset;
                eprintln!(
                    "{name}-{partition} has an open transaction at offset {offset}; --uncommitted reads beyond it"
                );
                range.end = range.start;
            }
        }
        Ok(result?)
    }
}

/// One round of fetches, with one request to each leader.
struct FetchRound<'a> {
    wanted: &'a BTreeMap<i32, Range<Offset>>,
    number: usize,
    waits_for_records: bool,
    reads_committed: bool,
}

impl FetchRound<'_> {
    /// Sends the round's fetches, and adds each partition's data to `found`. The first error ends the round, so the
    /// remaining leaders are not asked.
    fn fetch(
        &self,
        cluster: &mut Cluster,
        topic: &Topic,
        found: &mut BTreeMap<i32, Fetched>,
    ) -> client::Result<()> {
        let leaders = topic.partitions_by_leader();
        let wait_per_leader_ms = (IDLE_ROUND_MS / leaders.len() as i32).max(1);
        let max_wait_ms = if self.waits_for_records {
            wait_per_leader_ms
        } else {
            0
        };
        for (leader, led) in leaders {
            let mut partitions: Vec<_> = led
                .iter()
                .filter_map(|&partition| self.fetch_partition(partition))
                .collect();
            if partitions.is_empty() {
                continue;
            }
            // The first partitions may fill the whole response. Rotating the order keeps them from starving
            // the others.
            let first = self.number % partitions.len();
            partitions.rotate_left(first);
            let topics = vec![FetchTopic {
                topic: topic.name.clone(),
                topic_id: topic.id,
                partitions,
            }];
            let request = FetchRequest {
                max_wait_ms,
                min_bytes: 1,
                max_bytes: FETCH_MAX_BYTES,
                isolation_level: if self.reads_committed { READ_COMMITTED } else { 0 },
                topics,
                ..Default::default()
            };
            let broker = cluster.broker(leader)?;
            // Wait only briefly for a throttled leader, and then skip it in this round. Sleeping through its
            // whole throttle time would delay the other leaders, a group's rebalance and Ctrl-C.
            std::thread::sleep(
                broker
                    .throttled_for()
                    .min(Duration::from_millis(wait_per_leader_ms as u64)),
            );
            if !broker.throttled_for().is_zero() {
                continue;
            }
            let response = broker.call(&request)?;
            broker.throttle(response.throttle_time_ms);
            check(response.error_code, None, || format!("read topic {}", topic.name))?;
            for fetched in response.responses.iter().flat_map(|topic| &topic.partitions) {
                let partition = fetched.partition_index;
                check(fetched.error_code, None, || {
                    format!("read {}-{partition}", topic.name)
                })?;
                let batches = fetched.records.in_frame(broker.frame()).to_vec();
                let aborted = fetched.aborted_transactions.clone().unwrap_or_default();
                found.insert(
                    partition,
                    Fetched {
                        batches,
                        aborted,
                        last_stable_offset: fetched.last_stable_offset,
                    },
                );
            }
        }
        Ok(())
    }

    /// Returns a partition's entry in the request, or `None` if nothing is left to read in it.
    fn fetch_partition(&self, partition: i32) -> Option<FetchPartition> {
        let fetch_offset = self
            .wanted
            .get(&partition)
            .filter(|range| !range.is_empty())?
            .start;
        Some(FetchPartition {
            partition,
            fetch_offset,
            partition_max_bytes: PARTITION_MAX_BYTES,
            ..Default::default()
        })
    }
}
