//! The table from topics to the logs on this shard, and how it follows the metadata.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use rustc_hash::FxHashMap;

use super::Shard;
use crate::config::TopicSettings;
use crate::env::Env;
use crate::ids::{BrokerId, LeaderEpoch, Uuid};
use crate::log::{Log, partition_dir, remove_partition_dirs};
use crate::metadata::{Image, OFFSETS_TOPIC, Topic};
use crate::wire::{CurrentLeader, ErrorCode};

/// How many logs are opened, synced or closed at once.
pub(super) const LOGS_AT_ONCE: usize = 8;

/// A topic as one shard sees it.
pub struct Hosted<E: Env> {
    pub topic: Arc<Topic>,
    broker_id: BrokerId,
    /// By partition. `None` for another shard's, and for one that failed to open.
    logs: Vec<Option<Rc<Log<E>>>>,
}

/// Why a shard does not serve a partition, and who does if that is the reason.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: ErrorCode,
    pub leader: CurrentLeader,
}

impl From<ErrorCode> for Refusal {
    fn from(code: ErrorCode) -> Self {
        Self { code, leader: CurrentLeader::default() }
    }
}

impl<E: Env> Hosted<E> {
    /// The log of a partition that this shard leads, for a client that believes in `epoch`.
    #[inline]
    pub fn log(&self, index: i32, epoch: LeaderEpoch) -> Result<&Rc<Log<E>>, Refusal> {
        let log = self.logs.get(index as usize).ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
        let partition = &self.topic.partitions[index as usize];
        let hinted = |code| {
            let leader =
                CurrentLeader { leader_id: partition.leader_broker(), leader_epoch: partition.leader_epoch };
            Err(Refusal { code, leader })
        };
        match log {
            None if partition.leader_broker() != self.broker_id => hinted(ErrorCode::NOT_LEADER_OR_FOLLOWER),
            Some(log) if log.is_online() => match epoch {
                LeaderEpoch::NONE => Ok(log),
                _ if epoch < partition.leader_epoch => hinted(ErrorCode::FENCED_LEADER_EPOCH),
                _ if epoch > partition.leader_epoch => Err(ErrorCode::UNKNOWN_LEADER_EPOCH.into()),
                _ => Ok(log),
            },
            _ => Err(ErrorCode::KAFKA_STORAGE_ERROR.into()),
        }
    }

    fn leads(&self, index: usize) -> bool {
        self.topic.partitions.get(index).is_some_and(|partition| partition.leader_broker() == self.broker_id)
    }
}

/// Has an entry for every topic of the cluster.
pub struct Topics<E: Env> {
    by_name: FxHashMap<Arc<str>, Rc<Hosted<E>>>,
    by_id: FxHashMap<Uuid, Rc<Hosted<E>>>,
}

impl<E: Env> Default for Topics<E> {
    fn default() -> Self {
        Self { by_name: FxHashMap::default(), by_id: FxHashMap::default() }
    }
}

impl<E: Env> Topics<E> {
    #[inline]
    pub fn named(&self, name: &str) -> Result<Rc<Hosted<E>>, ErrorCode> {
        self.by_name.get(name).cloned().ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    }

    #[inline]
    pub fn with_id(&self, id: Uuid) -> Result<Rc<Hosted<E>>, ErrorCode> {
        self.by_id.get(&id).cloned().ok_or(ErrorCode::UNKNOWN_TOPIC_ID)
    }

    /// Looks up one partition by its topic's name.
    pub fn log(&self, name: &str, index: i32, epoch: LeaderEpoch) -> Result<Rc<Log<E>>, ErrorCode> {
        self.named(name)?.log(index, epoch).cloned().map_err(|refusal| refusal.code)
    }

    pub fn logs(&self) -> impl Iterator<Item = &Rc<Log<E>>> {
        self.by_id.values().flat_map(|hosted| hosted.logs.iter().flatten())
    }
}

impl<E: Env> Shard<E> {
    /// Deletes and opens logs to match `image`. Partitions change shards only while the node is down.
    pub(super) async fn host(&self, image: &Image) {
        self.remove_deleted(image).await;
        let (published, node) = (self.image(), self.config.node_id);
        let have_defaults_changed =
            [None, Some(node)].iter().any(|&of| image.broker_overrides(of) != published.broker_overrides(of));
        let defaults = image.layers(node, &self.config.settings).settings();
        let mut changed = Vec::new();
        for topic in image.topics.values() {
            let before = self.topics().with_id(topic.id).ok();
            if have_defaults_changed
                || before.as_ref().is_none_or(|before| !Arc::ptr_eq(&before.topic, topic))
            {
                changed.push((topic, before));
            }
        }
        let partitions = changed.iter().flat_map(|(topic, before)| {
            let settings = TopicSettings::new(&defaults, &topic.overrides);
            (0..topic.partitions.len())
                .map(move |index| self.log_for(topic, index, settings, before.as_deref()))
        });
        let mut logs = stream::iter(partitions).buffered(LOGS_AT_ONCE).collect::<Vec<_>>().await.into_iter();
        let mut topics = self.topics.borrow_mut();
        for &(topic, _) in &changed {
            let logs = logs.by_ref().take(topic.partitions.len()).collect();
            let hosted = Rc::new(Hosted { topic: topic.clone(), broker_id: self.broker_id, logs });
            topics.by_name.insert(topic.name.clone(), hosted.clone());
            topics.by_id.insert(topic.id, hosted);
        }
    }

    async fn log_for(
        &self,
        topic: &Topic,
        index: usize,
        settings: TopicSettings,
        before: Option<&Hosted<E>>,
    ) -> Option<Rc<Log<E>>> {
        let partition = Some(&topic.partitions[index]).filter(|it| it.leader_broker() == self.broker_id)?;
        let log = match before.filter(|before| before.leads(index)) {
            Some(before) => before.logs[index].clone()?,
            None => {
                let dir = partition_dir(&self.config.data_dir, &topic.name, index);
                let opened = Box::pin(Log::open(&self.storage, dir, topic.id, settings)).await;
                let report = |error: &_| {
                    tracing::error!(
                        "{error}; partition {}-{index} is offline, and its segments are left as they are",
                        topic.name
                    );
                };
                let log = opened.inspect_err(report).ok()?;
                if log.is_new && partition.leader_epoch > LeaderEpoch(0) {
                    tracing::error!(
                        "the directory of partition {}-{index} is missing, so it starts empty; unless a power cut \
                         came before its first sync, records are lost",
                        topic.name
                    );
                }
                log
            }
        };
        log.reconfigure(settings);
        log.lead(partition.leader_epoch);
        Some(log)
    }

    /// Runs a coordinator for each partition of the offsets topic that the shard leads.
    pub(super) fn coordinate(&self, image: &Arc<Image>) {
        let hosted = self.topics().named(OFFSETS_TOPIC).ok().filter(|_| !self.is_stopping());
        let led = hosted.iter().flat_map(|hosted| {
            let partitions = hosted.logs.iter().zip(&hosted.topic.partitions).enumerate();
            partitions
                .filter_map(|(index, (log, partition))| Some((index, (log.clone()?, partition.leader_epoch))))
        });
        self.groups.follow(image, led.collect());
    }

    async fn remove_deleted(&self, image: &Image) {
        let deleted: Vec<_> = {
            let Topics { by_name, by_id } = &mut *self.topics.borrow_mut();
            by_name.retain(|_, hosted| image.topic_by_id(hosted.topic.id).is_some());
            by_id.extract_if(|&id, _| image.topic_by_id(id).is_none()).map(|(_, hosted)| hosted).collect()
        };
        let mut dirs = Vec::new();
        for hosted in deleted {
            for log in hosted.logs.iter().flatten() {
                log.abandon().await;
            }
            let led = (0..hosted.logs.len()).filter(|&index| hosted.leads(index));
            dirs.extend(led.map(|index| partition_dir(&self.config.data_dir, &hosted.topic.name, index)));
        }
        if !dirs.is_empty() {
            remove_partition_dirs::<E>(&self.config.data_dir, dirs).await;
        }
    }

    /// The logs as they are now, for a loop that awaits while the table may change.
    pub(super) fn logs(&self) -> Vec<Rc<Log<E>>> {
        self.topics().logs().cloned().collect()
    }

    /// Syncs and closes every log, and says how many failed to.
    pub async fn close_logs(&self) -> usize {
        let logs = self.logs();
        let closing = stream::iter(logs.iter().map(|log| log.close())).buffer_unordered(LOGS_AT_ONCE);
        let failures =
            closing.filter_map(async |closed| closed.inspect_err(|error| tracing::error!("{error}")).err());
        failures.count().await
    }
}
