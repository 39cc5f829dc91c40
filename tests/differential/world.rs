//! The state of one episode on one broker: its random choices, the ids that the broker gave out, and its requests and
//! responses.

use std::collections::BTreeMap;
use std::fmt::Debug;

use raudal::client::{Connection, Options};
use raudal::protocol::ids::Uuid;
use raudal::protocol::wire::*;
use serde_json::Value;

use crate::groups::Member;
use crate::logs::Producer;
use crate::reply::{self, Context};
use crate::share_fetch::Queue;
use crate::support::{OK, change_request, wait_for};
use crate::zeros::zeroed;

/// An API's name, and a function that makes a request of it.
pub type Step = (&'static str, fn(&mut World));

pub trait Compared: Request<Response: Debug> + Debug + Clone + 'static {}

impl<R: Request<Response: Debug> + Debug + Clone + 'static> Compared for R {}

pub struct Exchange {
    pub api: &'static str,
    pub version: i16,
    pub request: String,
    pub reply: Value,
}

impl Exchange {
    pub fn only_reads(&self) -> bool {
        let readers = [
            "Describe",
            "List",
            "Fetch",
            "Metadata",
            "OffsetForLeaderEpoch",
            "Find",
            "ApiVersions",
            "Sasl",
        ];
        self.api != "ShareFetch" && readers.iter().any(|word| self.api.contains(word))
    }
}

pub struct World {
    pub seed: u64,
    pub random: fastrand::Rng,
    pub context: Context,
    pub topic_ids: BTreeMap<String, Uuid>,
    pub member: Member,
    /// The epoch of the share group's member, or 0 if it has not joined.
    pub share_epoch: i32,
    pub queue: Queue,
    pub producer: Producer,
    pub transcript: Vec<Exchange>,
    /// Whether a step has left the two brokers in states that are known to differ, which ends the episode.
    pub is_over: bool,
    /// Whether each API first gets a request of only zeros, and half of the later requests have zeros in place of
    /// defaults.
    pub sends_zeros: bool,
    address: String,
    connection: Connection,
    /// Whether the current request already has a fault. It gets at most one, because two brokers need not report the
    /// same one of two.
    has_fault: bool,
    barriers: u32,
}

impl World {
    /// Starts an episode with topic `a` of two partitions and the compacted topic `b` of one. Topic `c` does not exist
    /// yet.
    pub fn new(address: &str, seed: u64, start_ms: i64) -> Self {
        let mut world = Self {
            seed,
            random: fastrand::Rng::with_seed(seed),
            context: Context {
                prefix: format!("s{seed}-"),
                start_ms,
                aliases: BTreeMap::new(),
            },
            topic_ids: BTreeMap::new(),
            member: Member::default(),
            share_epoch: 0,
            queue: Queue::default(),
            producer: Producer::default(),
            transcript: Vec::new(),
            is_over: false,
            sends_zeros: false,
            address: address.into(),
            connection: Connection::open(address, &Options::default()).unwrap(),
            has_fault: false,
            barriers: 0,
        };
        let topic = |name: String, partitions, policy: &str| {
            let configs = [("cleanup.policy", policy), ("max.message.bytes", "2000")];
            raudal::client::new_topic(
                &name,
                partitions,
                1,
                &configs.map(|(name, value)| (name.into(), value.into())),
            )
        };
        let a = topic(world.name("a"), 2, "delete");
        let b = topic(world.name("b"), 1, "compact");
        let topics = vec![a, b, topic(world.barrier_topic(), 1, "delete")];
        let created = world.quietly(&CreateTopicsRequest {
            topics,
            ..Default::default()
        });
        assert!(
            created.topics.iter().all(|topic| topic.error_code == OK),
            "{created:?}"
        );
        world.settle();
        world
    }

    pub fn step(&mut self, steps: &[Step]) {
        let (api, generate) = self.pick(steps);
        self.has_fault = false;
        generate(self);
        assert_eq!(self.transcript.last().map(|last| last.api), Some(api));
    }

    pub fn name(&self, short: &str) -> String {
        format!("{}{short}", self.context.prefix)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    /// Decides at random whether to put a fault in this part of the request.
    pub fn errs(&mut self) -> bool {
        let errs = self.random.u8(..10) == 0 && !self.has_fault;
        self.has_fault |= errs;
        errs
    }

    /// Prevents random faults in the current request, for a step that adds its own.
    pub fn forbid_faults(&mut self) {
        self.has_fault = true;
    }

    pub fn mostly<T: Clone>(&mut self, valid: T, faulty: &[T]) -> T {
        if self.errs() { self.pick(faulty) } else { valid }
    }

    /// Returns a topic's name and id, and the index of one of its first partitions.
    pub fn partition(&mut self) -> (String, Uuid, i32) {
        let (short, index) = self.pick(&[("a", 0), ("a", 0), ("a", 1), ("b", 0)]);
        let name = self.mostly(self.name(short), &[self.name("missing"), self.name("not valid")]);
        let id = self.topic_ids.get(&name).copied().unwrap_or(Uuid([7; 16]));
        (name, id, self.mostly(index, &[-1, 99]))
    }

    pub fn version<R: Request>(&mut self) -> i16 {
        self.random.i16(R::VERSIONS)
    }

    /// Sends a request in a random version, and records the exchange for comparison. Returns `None` if the broker
    /// closed the connection.
    pub fn call<R: Compared>(&mut self, request: &R) -> Option<R::Response> {
        let version = self.version::<R>();
        self.call_in(version, request, &[])
    }

    pub fn call_in<R: Compared>(
        &mut self,
        version: i16,
        request: &R,
        records: &[&[u8]],
    ) -> Option<R::Response> {
        if !self.sends_zeros {
            return self.exchange(version, request, records);
        }
        // A produce of zeros has `acks=0` and so gets no response. An empty filter would list the quotas of other
        // episodes.
        let is_comparable = !["Produce", "DescribeClientQuotas"].contains(&R::NAME);
        if is_comparable && self.transcript.iter().all(|earlier| earlier.api != R::NAME) {
            self.exchange(version, &zeroed(R::default()), &[]);
        }
        if !self.has_fault && self.random.bool() {
            self.exchange(version, &zeroed(request.clone()), records)
        } else {
            self.exchange(version, request, records)
        }
    }

    fn exchange<R: Compared>(&mut self, version: i16, request: &R, records: &[&[u8]]) -> Option<R::Response> {
        let (response, reply) = wait_for("a transaction to end", || {
            let response = self.connection.call_at(request, version, records).ok();
            let reply = response.as_ref().map_or("closed".into(), |response| {
                reply::comparable(
                    &format!("{response:?}"),
                    self.connection.frame(),
                    &mut self.context,
                )
            });
            (!reply.to_string().contains("CONCURRENT_TRANSACTIONS")).then_some((response, reply))
        });
        if response.is_none() {
            self.connection = Connection::open(&self.address, &Options::default()).unwrap();
        }
        let batches = records
            .iter()
            .map(|batch| format!(" {:?}", raudal::protocol::batch::Header::parse(batch)));
        let request = format!("{request:?}{}", String::from_iter(batches));
        self.transcript.push(Exchange {
            api: R::NAME,
            version,
            request,
            reply,
        });
        response
    }

    /// Sends a request whose response is not compared.
    pub fn quietly<R: Request>(&mut self, request: &R) -> R::Response {
        self.connection.call(request).unwrap()
    }

    /// Sends a request that changes metadata, like [`Self::call`].
    pub fn change<R: Compared>(&mut self, request: &R) {
        self.call(request);
        if self
            .transcript
            .last()
            .is_some_and(|last| last.reply.to_string().contains("NONE"))
        {
            self.settle();
        }
    }

    fn barrier_topic(&self) -> String {
        format!("barrier-{}", self.context.prefix)
    }

    /// Waits until the broker has applied all metadata changes so far.
    ///
    /// Kafka answers a change before its broker knows of it, and the broker shows a change before it acts on it. So
    /// this makes two more changes. Once the second of them shows, the broker has acted on the earlier ones.
    pub fn settle(&mut self) {
        let topic = self.barrier_topic();
        let key = "retention.bytes";
        for _ in 0..2 {
            self.barriers += 1;
            let value = self.barriers.to_string();
            let change = change_request(
                (resource_type::TOPIC, &topic),
                &[(config_operation::SET, key, &value)],
            );
            let resource_name = topic.clone();
            let configuration_keys = Some(vec![key.into()]);
            let resources = vec![ConfigResource {
                resource_type: resource_type::TOPIC,
                resource_name,
                configuration_keys,
            }];
            let describe = DescribeConfigsRequest {
                resources,
                ..Default::default()
            };
            wait_for("the change", || {
                (self.quietly(&change).responses[0].error_code == OK).then_some(())
            });
            wait_for("the change to show", || {
                self.quietly(&describe).results[0]
                    .configs
                    .pop()
                    .filter(|found| found.value.as_ref() == Some(&value))
            });
        }
        let named = |short| MetadataRequestTopic {
            name: Some(self.name(short)),
            ..Default::default()
        };
        let request = MetadataRequest {
            topics: Some(["a", "b", "c"].map(named).into()),
            ..Default::default()
        };
        for topic in self
            .quietly(&request)
            .topics
            .into_iter()
            .filter(|topic| topic.error_code == OK)
        {
            let name = topic.name.unwrap();
            self.context
                .aliases
                .insert(topic.topic_id.to_string(), format!("the id of {name}"));
            self.topic_ids.insert(name, topic.topic_id);
        }
    }
}
