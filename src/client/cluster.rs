//! The client's view of a cluster: the brokers' addresses, the leaders of topics, and one connection to each
//! broker.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use super::{ClientError, Connection, Options, Result, check, is_transient};
use crate::protocol::ids::{BrokerId, Uuid};
use crate::protocol::wire::{
    DescribeQuorumRequest, ErrorCode, MetadataRequest, MetadataRequestTopic, MetadataResponse, MetadataTopic,
};
use crate::util::text::items;

/// The pause before the first retry. It doubles with each retry, up to [`MAX_BACKOFF`].
const INITIAL_BACKOFF: Duration = Duration::from_millis(2);
const MAX_BACKOFF: Duration = Duration::from_millis(100);
/// How long to wait for a change of metadata to reach every broker.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(2);

/// A topic in which every partition had a leader when it was looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub name: String,
    pub id: Uuid,
    /// The leader of each partition, indexed by partition.
    pub leaders: Vec<BrokerId>,
}

impl Topic {
    /// Returns the partitions that each broker leads.
    pub fn partitions_by_leader(&self) -> BTreeMap<BrokerId, Vec<i32>> {
        let mut led = BTreeMap::<_, Vec<_>>::new();
        for (partition, leader) in (0..).zip(&self.leaders) {
            led.entry(*leader).or_default().push(partition);
        }
        led
    }
}

/// A client of one cluster. It connects to each broker when it first needs to.
pub struct Cluster {
    options: Options,
    /// The bootstrap addresses, separated by commas.
    bootstrap: String,
    /// The connection for requests that any broker can answer, such as Metadata.
    metadata_connection: Connection,
    /// The controller that the latest Metadata response named.
    controller: BrokerId,
    /// The `HOST:PORT` of each known broker.
    addresses: BTreeMap<BrokerId, String>,
    connections: BTreeMap<BrokerId, Connection>,
    /// The cached coordinator of each group.
    pub(super) coordinators: BTreeMap<String, BrokerId>,
}

impl Cluster {
    /// Connects to the first address that answers in `bootstrap`, a comma-separated list of `HOST:PORT`.
    pub fn connect(bootstrap: &str, options: Options) -> Result<Self> {
        Ok(Self {
            metadata_connection: connect_to_first(items(bootstrap), &options)?,
            options,
            bootstrap: bootstrap.to_owned(),
            controller: BrokerId::NONE,
            addresses: BTreeMap::new(),
            connections: BTreeMap::new(),
            coordinators: BTreeMap::new(),
        })
    }

    /// Returns another client of the same cluster, for another thread.
    pub fn connect_again(&self) -> Result<Self> {
        let addresses = self.addresses.values().map(String::as_str);
        let current = [self.metadata_connection.address()];
        let all = Vec::from_iter(current.into_iter().chain(items(&self.bootstrap)).chain(addresses));
        Self::connect(&all.join(","), self.options.clone())
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Returns the connection for requests that any broker can answer. A broken connection is replaced first.
    pub fn any_broker(&mut self) -> Result<&mut Connection> {
        if self.metadata_connection.is_broken() {
            self.switch_metadata_broker()?;
        }
        Ok(&mut self.metadata_connection)
    }

    /// Connects to a random other broker for metadata, because the current one may be down, or cut off from
    /// the cluster and out of date. The current broker is tried last.
    pub fn switch_metadata_broker(&mut self) -> Result<()> {
        let known = self.addresses.values().map(String::as_str);
        let mut addresses = Vec::from_iter(BTreeSet::from_iter(items(&self.bootstrap).chain(known)));
        fastrand::shuffle(&mut addresses);
        addresses.sort_by_key(|&address| address == self.metadata_connection.address());
        self.metadata_connection = connect_to_first(addresses.into_iter(), &self.options)?;
        Ok(())
    }

    /// Returns the shared connection to a broker, and opens it if it is missing or broken.
    pub fn broker(&mut self, id: BrokerId) -> Result<&mut Connection> {
        let connection = match self.connections.remove(&id) {
            Some(connection) if !connection.is_broken() => connection,
            _ => self.open(id)?,
        };
        Ok(self.connections.entry(id).or_insert(connection))
    }

    /// Returns the connection for requests that change metadata.
    ///
    /// A broker that supports DescribeQuorum is Raudal or runs KRaft. It forwards such requests to the controller, so
    /// any broker will do. With an older broker, the client connects to the controller that Metadata names, if there is
    /// one.
    pub fn controller(&mut self) -> Result<&mut Connection> {
        if self.any_broker()?.version::<DescribeQuorumRequest>().is_ok() {
            return self.any_broker();
        }
        self.metadata(Some(&[]))?;
        if self.addresses.contains_key(&self.controller) {
            self.broker(self.controller)
        } else {
            self.any_broker()
        }
    }

    /// Opens a new connection to a broker, which belongs to the caller and is not shared.
    pub fn open(&mut self, id: BrokerId) -> Result<Connection> {
        if !self.addresses.contains_key(&id) {
            self.metadata(Some(&[]))?;
        }
        let address = self.addresses.get(&id).ok_or_else(|| ClientError::Refused {
            action: if id == BrokerId::NONE {
                "find a leader".to_owned()
            } else {
                format!("find broker {id}")
            },
            code: ErrorCode::LEADER_NOT_AVAILABLE,
            reason: None,
        })?;
        Connection::open(address, &self.options)
    }

    /// Fetches the metadata of `topics`, or of all topics for `None`, without creating any. It also refreshes
    /// the brokers' addresses, which is all that an empty list does.
    pub fn metadata(&mut self, topics: Option<&[&str]>) -> Result<MetadataResponse> {
        let response = self.any_broker()?.call(&metadata_request(topics))?;
        check(response.error_code, None, || {
            "read the cluster's metadata".to_owned()
        })?;
        self.controller = response.controller_id;
        self.addresses.clear();
        for broker in &response.brokers {
            self.set_address(broker.node_id, &broker.host, broker.port);
        }
        Ok(response)
    }

    pub(super) fn set_address(&mut self, id: BrokerId, host: &str, port: i32) {
        self.addresses.insert(id, address_of(host, port));
    }

    /// Looks a topic up, without retrying. Fails with `LEADER_NOT_AVAILABLE` if any partition has no leader.
    pub fn topic(&mut self, name: &str) -> Result<Topic> {
        let action = || format!("find topic {name}");
        let topic = self.metadata(Some(&[name]))?.topics.pop();
        let mut topic = topic.ok_or_else(|| {
            self.metadata_connection
                .protocol_error(format!("left topic {name} out of its answer"))
        })?;
        check(topic.error_code, None, action)?;
        topic
            .partitions
            .sort_by_key(|partition| partition.partition_index);
        let is_complete = (0..)
            .zip(&topic.partitions)
            .all(|(index, partition)| partition.partition_index == index);
        if !is_complete {
            return Err(self
                .metadata_connection
                .protocol_error(format!("left a partition of {name} out of its answer")));
        }
        let leaders: Vec<_> = topic
            .partitions
            .iter()
            .map(|partition| partition.leader_id)
            .collect();
        if leaders.is_empty() || !leaders.iter().all(|leader| self.addresses.contains_key(leader)) {
            check(ErrorCode::LEADER_NOT_AVAILABLE, None, action)?;
        }
        Ok(Topic {
            name: name.to_owned(),
            id: topic.topic_id,
            leaders,
        })
    }

    /// Waits until the topic exists and each partition has a leader. Call it after creating a topic.
    pub fn wait_for_leaders(&mut self, name: &str) -> Result<Topic> {
        let topic = self.retry(|cluster| cluster.topic(name))?;
        self.wait_for_propagation(name, |found| {
            !found.error_code.is_error() && found.topic_id == topic.id
        });
        Ok(topic)
    }

    /// Waits briefly until `has_propagated` holds for the topic on every broker, so that the next command sees a
    /// change whichever broker it bootstraps from. The change is already committed, so a broker that is down
    /// or behind is not an error.
    pub(super) fn wait_for_propagation(&self, name: &str, has_propagated: impl Fn(&MetadataTopic) -> bool) {
        let deadline = Instant::now() + PROPAGATION_TIMEOUT;
        let request = metadata_request(Some(&[name]));
        let options = Options {
            connect_timeout: PROPAGATION_TIMEOUT,
            request_timeout: PROPAGATION_TIMEOUT,
            ..self.options.clone()
        };
        for address in self.addresses.values().take_while(|_| Instant::now() < deadline) {
            let Ok(mut broker) = Connection::open(address, &options) else {
                continue;
            };
            while broker
                .call(&request)
                .is_ok_and(|found| !found.topics.iter().all(&has_propagated))
                && Instant::now() < deadline
            {
                thread::sleep(INITIAL_BACKOFF);
            }
        }
    }

    /// Repeats `attempt` with backoff while its error code [`is_transient`], for at most the retry timeout.
    pub fn retry<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        let deadline = Instant::now() + self.options.retry_timeout;
        let mut pause = INITIAL_BACKOFF;
        loop {
            match attempt(self) {
                Err(error) if error.code().is_some_and(is_transient) && Instant::now() < deadline => {
                    thread::sleep(pause);
                    pause = MAX_BACKOFF.min(pause * 2);
                }
                result => return result,
            }
        }
    }
}

/// Formats `HOST:PORT`, with an IPv6 address in brackets.
pub fn address_of(host: &str, port: i32) -> String {
    if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

fn metadata_request(topics: Option<&[&str]>) -> MetadataRequest {
    let named = |name: &&str| MetadataRequestTopic {
        topic_id: Uuid::NONE,
        name: Some((*name).to_owned()),
    };
    MetadataRequest {
        topics: topics.map(|names| names.iter().map(named).collect()),
        allow_auto_topic_creation: false,
        ..Default::default()
    }
}

/// Returns a connection to the first of `addresses` that accepts one.
fn connect_to_first<'a>(addresses: impl Iterator<Item = &'a str>, options: &Options) -> Result<Connection> {
    let mut failure = ClientError::NoBootstrap;
    for address in addresses {
        match Connection::open(address, options) {
            Ok(connection) => return Ok(connection),
            // Keep an earlier TLS or login error, which helps the user more than hearing that another broker
            // is down.
            Err(_) if matches!(failure, ClientError::Security { .. }) => {}
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
