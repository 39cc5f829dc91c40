//! Gathers the dashboard's tables of the whole cluster: nodes, topics, partitions, groups and queues.

mod groups;
mod queues;
mod survey;
mod topics;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

pub use groups::GroupTable;
use queues::QueueTable;
pub use survey::{PartitionState, Survey};
use topics::TopicTable;

use super::collector::MetricsCollector;
use super::rate_limited_cache::RateLimitedCache;
use crate::broker::replicas::Lease;

/// Gathers each table in whole. Requests that wait together share that work, whatever they search for or sort by.
pub struct Tables {
    collector: Rc<MetricsCollector>,
    lease: Arc<Lease>,
    survey: RateLimitedCache<Rc<Survey>>,
    topics: RateLimitedCache<Rc<TopicTable>>,
    groups: RateLimitedCache<Rc<GroupTable>>,
    queues: RateLimitedCache<Rc<QueueTable>>,
    latest_groups: RefCell<Rc<GroupTable>>,
}

impl Tables {
    pub fn new(collector: Rc<MetricsCollector>, lease: Arc<Lease>) -> Rc<Self> {
        Rc::new(Self {
            collector,
            lease,
            survey: RateLimitedCache::default(),
            topics: RateLimitedCache::default(),
            groups: RateLimitedCache::default(),
            queues: RateLimitedCache::default(),
            latest_groups: RefCell::default(),
        })
    }

    pub async fn survey(&self) -> Rc<Survey> {
        let take = async || {
            let image = self.collector.image().await;
            Rc::new(Survey::take(&self.collector, &self.lease, image).await)
        };
        self.survey.get(take).await
    }

    pub async fn topics(&self) -> Rc<TopicTable> {
        let gather = async || Rc::new(TopicTable::gather(&self.collector, &self.lease).await);
        self.topics.get(gather).await
    }

    pub async fn queues(&self) -> Rc<QueueTable> {
        let gather = async || Rc::new(QueueTable::gather(&self.collector, &self.lease).await);
        self.queues.get(gather).await
    }

    pub async fn groups(&self) -> Rc<GroupTable> {
        let gather = async || {
            let table = Rc::new(GroupTable::gather(&self.collector, &self.lease).await);
            self.latest_groups.replace(table.clone());
            table
        };
        self.groups.get(gather).await
    }

    /// Returns what [`Self::groups`] last returned, without asking any broker.
    pub fn latest_groups(&self) -> Rc<GroupTable> {
        self.latest_groups.borrow().clone()
    }
}
