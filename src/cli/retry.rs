//! Retries a command's requests, so that the command survives a broker's restart or a change of leader. The time limit
//! is `--timeout`, or the client's default in a command without that flag.

use std::time::{Duration, Instant};

use clap::Args;

use super::partitions::list_offset;
use super::{ClientArgs, Target};
pub use crate::client::is_retriable;
use crate::client::{self, ClientError, Cluster, Options, Topic};
use crate::config::units;
use crate::protocol::ids::Offset;
use crate::protocol::wire::ErrorCode;

const RETRY_BACKOFF: Duration = Duration::from_millis(50);
const MIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(6);
/// How long attempts may keep failing before the client gets its metadata from another broker.
const SWITCH_BROKER_AFTER: Duration = Duration::from_secs(1);

#[derive(Args, Clone, Copy, Debug)]
pub struct RetryArgs {
    /// How long to retry while a broker is away or a partition has no leader, in seconds or such as 2m
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = parse_timeout)]
    timeout: Duration,
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    Some(units::duration(text)?)
        .filter(|&timeout| timeout >= Duration::from_secs(1))
        .ok_or("expected at least 1s")
}

impl RetryArgs {
    /// Returns `--timeout`.
    pub fn timeout(self) -> Duration {
        self.timeout
    }

    /// Connects to the cluster, with `--timeout` as its retry timeout. The connection itself is not retried,
    /// so that a mistyped address fails at once.
    pub fn connect(self, client: &ClientArgs) -> client::Result<Cluster> {
        // One request gets a quarter of `--timeout`, so that there is time left to try another broker if one hangs.
        // With a short `--timeout` it gets more: `MIN_REQUEST_TIMEOUT`, or all of `--timeout` if that is less.
        let request_timeout = (self.timeout() / 4).max(MIN_REQUEST_TIMEOUT).min(self.timeout());
        let Target { bootstrap, options } = client.target()?;
        let options = Options {
            request_timeout,
            retry_timeout: self.timeout(),
            ..options
        };
        let mut cluster = Cluster::connect(&bootstrap, options)?;
        // Learn the other brokers' addresses now, so that the command can continue if the bootstrap broker
        // stops.
        cluster.metadata(Some(&[]))?;
        Ok(cluster)
    }
}

/// Runs `attempt`, and repeats it while its error is retriable and `limit` has not passed. An attempt in progress is
/// not cut short.
pub fn retry_for<T>(limit: Duration, mut attempt: impl FnMut() -> client::Result<T>) -> client::Result<T> {
    let deadline = Instant::now() + limit;
    loop {
        match attempt() {
            Err(error) if is_retriable(&error) && Instant::now() < deadline => {
                std::thread::sleep(RETRY_BACKOFF)
            }
            result => return result,
        }
    }
}

/// Repeats `attempt` while its error is retriable, for at most the cluster's retry timeout.
///
/// While the failures last, it regularly switches to another broker for metadata. The current one may be cut
/// off from the cluster, and would then keep naming leaders that have been replaced.
pub fn with_retries<T>(
    cluster: &mut Cluster,
    mut attempt: impl FnMut(&mut Cluster) -> client::Result<T>,
) -> client::Result<T> {
    let mut switch_at = Instant::now() + SWITCH_BROKER_AFTER;
    retry_for(cluster.options().retry_timeout, || {
        if Instant::now() >= switch_at {
            cluster.switch_metadata_broker()?;
            switch_at = Instant::now() + SWITCH_BROKER_AFTER;
        }
        attempt(cluster)
    })
}

/// Repeats `read`, with its retries, until `is_done` accepts the result or the cluster's retry timeout has passed.
/// Returns the last result either way.
pub fn poll_until<T>(
    cluster: &mut Cluster,
    mut read: impl FnMut(&mut Cluster) -> client::Result<T>,
    is_done: impl Fn(&T) -> bool,
) -> client::Result<T> {
    let deadline = Instant::now() + cluster.options().retry_timeout;
    loop {
        let found = with_retries(cluster, &mut read)?;
        if is_done(&found) || Instant::now() >= deadline {
            return Ok(found);
        }
        std::thread::sleep(RETRY_BACKOFF);
    }
}

/// Looks a topic up, and retries while a partition has no leader. A topic that does not exist is an error at
/// once.
pub fn find_topic(cluster: &mut Cluster, name: &str) -> client::Result<Topic> {
    with_retries(cluster, |cluster| match cluster.topic(name) {
        // Wrapping the error in `Ok` ends the retries.
        Err(error) if error.code() == Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => Ok(Err(error)),
        found => found.map(Ok),
    })?
}

/// Works like [`with_retries`] for a request to a topic's leaders, which it looks up again before each retry.
pub fn with_leader_retries<T>(
    cluster: &mut Cluster,
    topic: &mut Topic,
    mut attempt: impl FnMut(&mut Cluster, &Topic) -> client::Result<T>,
) -> client::Result<T> {
    let mut is_retry = false;
    with_retries(cluster, |cluster| {
        if std::mem::replace(&mut is_retry, true) {
            refresh_leaders(cluster, topic)?;
        }
        attempt(cluster, topic)
    })
}

/// Returns a partition's offset at `timestamp`. It retries, and follows the partition to a new leader.
pub fn list_offset_with_retries(
    cluster: &mut Cluster,
    topic: &mut Topic,
    partition: i32,
    timestamp: i64,
) -> client::Result<Offset> {
    with_leader_retries(cluster, topic, |cluster, topic| {
        list_offset(
            cluster,
            &topic.name,
            partition,
            topic.leaders[partition as usize],
            timestamp,
        )
    })
}

/// Updates the topic's leaders. Fails if the topic was deleted and created again, because the caller's
/// offsets and sequence numbers mean nothing in the new topic.
pub fn refresh_leaders(cluster: &mut Cluster, topic: &mut Topic) -> client::Result<()> {
    let found = cluster.topic(&topic.name)?;
    if found.id != topic.id || found.leaders.len() < topic.leaders.len() {
        let problem = format!("reports that topic {} was deleted and created again", topic.name);
        return Err(ClientError::Protocol {
            address: cluster.any_broker()?.address().to_owned(),
            problem,
        });
    }
    *topic = found;
    Ok(())
}
