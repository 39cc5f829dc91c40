//! The queue workload: the members of a share group acquire and accept each record of a topic once.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::connection::NonblockingConnection;
use super::fetch_connection::FetchConnection;
use super::run::{Run, workers};
use super::share_consumer::{ShareConsumer, Undelivered};
use super::share_group::ShareGroup;
use super::template::Batch;
use super::window::MeasurementWindow;
use super::worker::Fetcher;
use super::{CommonSettings, Queue, Report, Result, system};
use crate::client::share::{FetchLimits, ShareMember, ShareSession};
use crate::protocol::batch::Compression;
use crate::protocol::ids::Offset;
use crate::protocol::wire::ShareFetchRequest;

/// How long a fetch may wait for records. It is short, because the last fetch of each consumer finds none, and the run
/// ends only when that fetch is answered.
const FETCH_WAIT: Duration = Duration::from_millis(20);

/// Returns the settings with which to fill the topic. Unless the broker is to split batches, it hands out whole ones, so
/// none may hold more records than a fetch asks for.
pub fn fill_settings(settings: &Queue) -> Result<CommonSettings> {
    let mut common = settings.common.clone();
    if !settings.record_limit {
        let uncompressed = CommonSettings {
            compression: Compression::None,
            ..common.clone()
        };
        common.batch_size = Batch::with_at_most(settings.fetch_records, &uncompressed)?
            .header
            .size_bytes;
    }
    Ok(common)
}

impl Run<'_> {
    /// Runs the queue workload. A group gets each record only once, so the warm-up has a group of its own.
    pub(super) fn queue(&mut self, settings: &Queue) -> Result<Report> {
        let common = &settings.common;
        if !common.warmup.is_zero() {
            self.work_off(settings, common.warmup)?;
        }
        self.work_off(settings, common.duration)
    }

    /// Lets a new group accept records until none is left, or for `duration`.
    fn work_off(&mut self, settings: &Queue, duration: Duration) -> Result<Report> {
        let conditions = self.conditions()?;
        let ranges = self.stored_offsets()?;
        let starts: Vec<_> = ranges.iter().map(|range| range.start).collect();
        let cluster = self.cluster.connect_again()?;
        let mut group =
            ShareGroup::create(cluster, self.topic, &starts, settings.consumers, self.interrupted)?;
        let consumers = self.share_consumers(settings, &group.members, ranges)?;
        let common = CommonSettings {
            warmup: Duration::ZERO,
            duration,
            ..settings.common.clone()
        };
        group.keep_alive_during(|| {
            let window = MeasurementWindow {
                acknowledges: true,
                ..self.window(&common, system::now_ns(), 1)
            };
            self.measure(&window, conditions, &mut workers(&window, 0, consumers))
        })
    }

    /// Opens a connection from each member to each leader of its partitions.
    fn share_consumers(
        &mut self,
        settings: &Queue,
        members: &[ShareMember],
        ranges: Vec<Range<Offset>>,
    ) -> Result<Vec<Box<dyn Fetcher>>> {
        let undelivered: Arc<[_]> = ranges.into_iter().map(Undelivered::new).map(Mutex::new).collect();
        let limits = FetchLimits {
            max_wait: FETCH_WAIT,
            max_records: settings.fetch_records,
            max_bytes: settings.fetch_size,
            splits_batches: settings.record_limit,
        };
        let mut consumers = Vec::<Box<dyn Fetcher>>::new();
        for member in members {
            let assigned = member.partitions(self.topic);
            for (leader, mut partitions) in self.topic.partitions_by_leader() {
                partitions.retain(|partition| assigned.contains(partition));
                if !partitions.is_empty() {
                    consumers.push(Box::new(ShareConsumer::new(
                        FetchConnection::new(
                            NonblockingConnection::new::<ShareFetchRequest>(self.cluster.open(leader)?)?,
                            self.cluster.options().client_id.clone(),
                        ),
                        ShareSession::new(member, self.topic.id, partitions),
                        limits,
                        Arc::clone(&undelivered),
                    )));
                }
            }
        }
        Ok(consumers)
    }
}
