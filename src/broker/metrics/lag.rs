//! The errands that only look: at a coordinator's groups, and at a leader's logs.

use std::time::Duration;

use crate::broker::rpc::messages::{GroupSurvey, LogReading, LogSurvey, Outcome, Probe};
use crate::broker::state::Shard;
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::{Env, race};

/// The ages that the disk has not given by then stay unknown.
const TIME_FOR_AGES: Duration = Duration::from_secs(1);

/// It does not wait for commits, so it also answers while replicas are missing.
pub(in crate::broker) async fn of_groups<E: Env>(shard: &Shard<E>, survey: GroupSurvey) -> Outcome {
    let image = shard.metadata.published_image();
    let mut allowance = survey.allowance;
    let mut outcome = Outcome::default();
    for host in shard.coordinators.groups.runtimes() {
        outcome.group_count += host.peek(|groups| groups.group_count() as u64).unwrap_or(0);
        let mut last = None;
        while allowance.rows > 0
            && let Some(Some((id, standing))) =
                host.peek(|groups| groups.standing_after(last.as_deref(), &image, &mut allowance))
        {
            outcome.groups.extend(standing);
            last = Some(id);
            E::yield_if_needed().await;
        }
    }
    outcome
}

pub(in crate::broker) async fn of_logs<E: Env>(shard: &Shard<E>, survey: LogSurvey) -> Outcome {
    let mut readings = Vec::new();
    let mut behind = Vec::new();
    for &Probe { topic_id, index, offset } in &survey.probes {
        let hosted = shard.replicas.topics().with_id(topic_id).ok();
        let log = hosted.and_then(|hosted| hosted.log(index, LeaderEpoch::NONE).ok());
        readings.push(log.map_or_else(LogReading::default, |log| {
            let start = log.start_offset();
            let end = log.high_watermark();
            let size_bytes = log.size_bytes();
            let is_behind = (Offset(0)..end).contains(&offset);
            behind.extend(is_behind.then_some((readings.len(), log, offset)));
            LogReading { start, end, size_bytes, age_ms: if is_behind { -1 } else { 0 } }
        }));
        E::yield_if_needed().await;
    }
    let ageing = async {
        for (place, log, offset) in behind {
            readings[place].age_ms = match log.first_timestamp_from(offset).await {
                Ok(Some(timestamp_ms @ 0..)) => (E::wall_ms() - timestamp_ms).max(0),
                Ok(None) => 0,
                Ok(Some(_)) | Err(_) => -1,
            };
            E::yield_if_needed().await;
        }
    };
    race(ageing, E::sleep(TIME_FOR_AGES)).await;
    Outcome { readings, ..Outcome::default() }
}
