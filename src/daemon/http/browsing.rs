//! Answers the dashboard's requests about one topic or group, each of which needs a right of the viewer's own.

use std::time::Duration;

use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::access::HttpError;
use super::collector::MetricsCollector;
use super::group::{self, OpenedGroup};
use super::query::Query;
use super::records::RecordPages;
use super::rights::{DenialLog, Rights};
use crate::metadata::{Image, ProtocolVersion, Topic};
use crate::protocol::wire::config_source;
use crate::security::acl::{Operation, ResourceType};

const RECORD_PAGES_AT_ONCE: usize = 2;
const GROUPS_AT_ONCE: usize = 4;
/// The most requests of one kind that wait for their turn. More would take the connections of the page's other cards.
const MAX_WAITING: usize = 6;
const MAX_WAIT: Duration = Duration::from_secs(6);

/// Limits how many requests of one kind are served at once, and how many wait.
struct Turns {
    admitted: Semaphore,
    running: Semaphore,
}

impl Turns {
    fn new(at_once: usize) -> Self {
        Self {
            admitted: Semaphore::new(at_once + MAX_WAITING),
            running: Semaphore::new(at_once),
        }
    }

    async fn take(&self) -> Result<[SemaphorePermit<'_>; 2], HttpError> {
        let busy = || {
            HttpError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the node is busy with other viewers; try again",
            )
        };
        let admitted = self.admitted.try_acquire().map_err(|_| busy())?;
        let running = timeout(MAX_WAIT, self.running.acquire()).await;
        Ok([admitted, running.ok().and_then(Result::ok).ok_or_else(busy)?])
    }
}

/// The state that the views of topics and groups share.
pub struct Browsing {
    denials: DenialLog,
    record_pages: RecordPages,
    record_turns: Turns,
    group_turns: Turns,
}

impl Default for Browsing {
    fn default() -> Self {
        Self {
            denials: DenialLog::default(),
            record_pages: RecordPages::default(),
            record_turns: Turns::new(RECORD_PAGES_AT_ONCE),
            group_turns: Turns::new(GROUPS_AT_ONCE),
        }
    }
}

impl Browsing {
    /// Returns the body of `/dashboard/records`.
    pub async fn records(
        &self,
        collector: &MetricsCollector,
        rights: &Rights,
        query: &Query,
    ) -> Result<Value, HttpError> {
        rights.check_site()?;
        rights.check_records_are_shown(&collector.config)?;
        let image = collector.image().await;
        let topic = self.find_topic(&image, rights, Operation::Read, query)?;
        check_protocol_version(&image)?;
        let _turn = self.record_turns.take().await?;
        self.record_pages.read(collector, topic, query).await
    }

    /// Returns the body of `/dashboard/settings`, which has what DescribeConfigs on this node would return.
    pub async fn settings(
        &self,
        collector: &MetricsCollector,
        rights: &Rights,
        query: &Query,
    ) -> Result<Value, HttpError> {
        rights.check_site()?;
        let image = collector.image().await;
        let topic = self.find_topic(&image, rights, Operation::DescribeConfigs, query)?;
        let layers = image.layers(collector.config.node_id, &collector.config.settings);
        let mut settings = layers.describe_topic(&topic.overrides);
        settings.sort_by_key(|setting| setting.name);
        let rows = settings.iter().map(|setting| {
            let in_force = &setting.sources[0];
            let source = config_source::name(in_force.source as i8);
            json!({ "name": setting.name, "value": in_force.value, "source": source, "help": setting.help })
        });
        Ok(rows.collect())
    }

    /// Returns the body of `/dashboard/group-members`.
    pub async fn group_members(
        &self,
        collector: &MetricsCollector,
        rights: &Rights,
        query: &Query,
    ) -> Result<Value, HttpError> {
        let _turn = self.group_turns.take().await?;
        let image = collector.image().await;
        self.open_group(collector, &image, rights, query)
            .await?
            .members(query)
    }

    /// Returns the body of `/dashboard/group-offsets`.
    pub async fn group_offsets(
        &self,
        collector: &MetricsCollector,
        rights: &Rights,
        query: &Query,
    ) -> Result<Value, HttpError> {
        let _turn = self.group_turns.take().await?;
        let image = collector.image().await;
        let group = self.open_group(collector, &image, rights, query).await?;
        group.offsets(collector, &image, query).await
    }

    fn find_topic<'a>(
        &self,
        image: &'a Image,
        rights: &Rights,
        operation: Operation,
        query: &Query,
    ) -> Result<&'a Topic, HttpError> {
        let name = query.required("topic")?;
        rights.require(image, (operation, ResourceType::Topic, name), &self.denials)?;
        let topic = image.topics.get(name).map(|topic| &**topic);
        topic.ok_or(HttpError::new(StatusCode::NOT_FOUND, "there is no such topic"))
    }

    /// The ACLs are checked after the lookup, because the name in the query may be a shortened one. That reveals
    /// nothing, since every viewer sees which groups exist.
    async fn open_group(
        &self,
        collector: &MetricsCollector,
        image: &Image,
        rights: &Rights,
        query: &Query,
    ) -> Result<OpenedGroup, HttpError> {
        rights.check_site()?;
        check_protocol_version(image)?;
        let (coordinator, details) = group::find(collector, image, query.required("group")?).await?;
        rights.require(
            image,
            (Operation::Describe, ResourceType::Group, &details.id),
            &self.denials,
        )?;
        let may_describe =
            |topic: &str| rights.allows(image, Operation::Describe, ResourceType::Topic, topic);
        Ok(OpenedGroup::new(coordinator, details, may_describe))
    }
}

/// Fails while some node of the cluster may not know the shard requests that these views send.
fn check_protocol_version(image: &Image) -> Result<(), HttpError> {
    if image.protocol_version < ProtocolVersion::BROWSING {
        let reason = "this needs every node of the cluster to have run this release";
        return Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, reason));
    }
    Ok(())
}
