//! The kinds of quota, and the values that one entity has for them.

use crate::protocol::wire::structs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QuotaKind {
    /// Bytes of Produce requests per second.
    Produce,
    /// Bytes of fetched records per second.
    Fetch,
    /// The percentage of a shard's time that is spent on requests.
    RequestTime,
    /// Partitions created or deleted per second.
    Mutation,
    /// New connections per second. This is the only kind for IP addresses, and is for nothing else.
    Connection,
}

impl QuotaKind {
    pub const ALL: [Self; 5] = [
        Self::Produce,
        Self::Fetch,
        Self::RequestTime,
        Self::Mutation,
        Self::Connection,
    ];

    /// Returns the quota's name in Kafka's admin APIs.
    pub fn key(self) -> &'static str {
        match self {
            Self::Produce => "producer_byte_rate",
            Self::Fetch => "consumer_byte_rate",
            Self::RequestTime => "request_percentage",
            Self::Mutation => "controller_mutation_rate",
            Self::Connection => "connection_creation_rate",
        }
    }

    pub fn from_key(key: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.key() == key)
    }

    pub fn is_byte_rate(self) -> bool {
        matches!(self, Self::Produce | Self::Fetch)
    }

    /// Returns whether the quota's value may have a fraction.
    pub fn allows_fraction(self) -> bool {
        matches!(self, Self::RequestTime | Self::Mutation)
    }
}

structs! {
    /// An entity's quotas, each in the unit of its [`QuotaKind`]. The tagged fields need protocol version 2.
    #[derive(Copy)]
    Rates { produce: Option<u64>, fetch: Option<u64> } + {
        0 => request_time: Option<f64> [0..],
        1 => mutation: Option<f64> [0..],
        2 => connection: Option<u64> [0..],
    }
}

impl Rates {
    pub fn get(&self, kind: QuotaKind) -> Option<f64> {
        match kind {
            QuotaKind::Produce => self.produce.map(|rate| rate as f64),
            QuotaKind::Fetch => self.fetch.map(|rate| rate as f64),
            QuotaKind::RequestTime => self.request_time,
            QuotaKind::Mutation => self.mutation,
            QuotaKind::Connection => self.connection.map(|rate| rate as f64),
        }
    }

    /// Sets or removes one quota. A fraction is dropped unless the kind allows it.
    pub fn set(&mut self, kind: QuotaKind, rate: Option<f64>) {
        let whole_rate = rate.map(|rate| rate as u64);
        match kind {
            QuotaKind::Produce => self.produce = whole_rate,
            QuotaKind::Fetch => self.fetch = whole_rate,
            QuotaKind::RequestTime => self.request_time = rate,
            QuotaKind::Mutation => self.mutation = rate,
            QuotaKind::Connection => self.connection = whole_rate,
        }
    }

    /// Returns the kinds that are set.
    pub fn kinds(&self) -> impl Iterator<Item = QuotaKind> {
        QuotaKind::ALL
            .into_iter()
            .filter(|&kind| self.get(kind).is_some())
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
