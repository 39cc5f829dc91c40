//! Generates random messages and lists their fields by name, for tests and fuzzing. `structs!` implements both for each
//! message.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{ErrorCode, OverwritableErrorCode, Records, Secret};
use crate::protocol::ids::{BrokerId, LeaderEpoch, Offset, ProducerId, Uuid};

/// Calls `$check!(Request, Response)` for every API. `Response` is the name that the `kafka-protocol` crate has for the
/// response, which may differ from ours.
macro_rules! for_each_api {
    ($check:ident) => {
        $check!(ApiVersionsRequest, ApiVersionsResponse);
        $check!(MetadataRequest, MetadataResponse);
        $check!(DescribeClusterRequest, DescribeClusterResponse);
        $check!(FindCoordinatorRequest, FindCoordinatorResponse);
        $check!(DescribeConfigsRequest, DescribeConfigsResponse);
        $check!(AlterConfigsRequest, AlterConfigsResponse);
        $check!(
            IncrementalAlterConfigsRequest,
            IncrementalAlterConfigsResponse
        );
        $check!(DeleteRecordsRequest, DeleteRecordsResponse);
        $check!(AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse);
        $check!(DescribeLogDirsRequest, DescribeLogDirsResponse);
        $check!(FetchRequest, FetchResponse);
        $check!(ListOffsetsRequest, ListOffsetsResponse);
        $check!(OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse);
        $check!(ProduceRequest, ProduceResponse);
        $check!(InitProducerIdRequest, InitProducerIdResponse);
        $check!(OffsetCommitRequest, OffsetCommitResponse);
        $check!(OffsetFetchRequest, OffsetFetchResponse);
        $check!(OffsetDeleteRequest, OffsetDeleteResponse);
        $check!(JoinGroupRequest, JoinGroupResponse);
        $check!(SyncGroupRequest, SyncGroupResponse);
        $check!(HeartbeatRequest, HeartbeatResponse);
        $check!(LeaveGroupRequest, LeaveGroupResponse);
        $check!(
            ConsumerGroupHeartbeatRequest,
            ConsumerGroupHeartbeatResponse
        );
        $check!(ListGroupsRequest, ListGroupsResponse);
        $check!(DescribeGroupsRequest, DescribeGroupsResponse);
        $check!(ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse);
        $check!(DeleteGroupsRequest, DeleteGroupsResponse);
        $check!(ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse);
        $check!(ShareGroupDescribeRequest, ShareGroupDescribeResponse);
        $check!(ShareFetchRequest, ShareFetchResponse);
        $check!(ShareAcknowledgeRequest, ShareAcknowledgeResponse);
        $check!(
            DescribeShareGroupOffsetsRequest,
            DescribeShareGroupOffsetsResponse
        );
        $check!(
            AlterShareGroupOffsetsRequest,
            AlterShareGroupOffsetsResponse
        );
        $check!(
            DeleteShareGroupOffsetsRequest,
            DeleteShareGroupOffsetsResponse
        );
        $check!(ListConfigResourcesRequest, ListConfigResourcesResponse);
        $check!(DescribeQuorumRequest, DescribeQuorumResponse);
        $check!(ElectLeadersRequest, ElectLeadersResponse);
        $check!(UnregisterBrokerRequest, UnregisterBrokerResponse);
        $check!(
            AlterPartitionReassignmentsRequest,
            AlterPartitionReassignmentsResponse
        );
        $check!(
            ListPartitionReassignmentsRequest,
            ListPartitionReassignmentsResponse
        );
        $check!(AddPartitionsToTxnRequest, AddPartitionsToTxnResponse);
        $check!(AddOffsetsToTxnRequest, AddOffsetsToTxnResponse);
        $check!(EndTxnRequest, EndTxnResponse);
        $check!(TxnOffsetCommitRequest, TxnOffsetCommitResponse);
        $check!(DescribeProducersRequest, DescribeProducersResponse);
        $check!(DescribeTransactionsRequest, DescribeTransactionsResponse);
        $check!(ListTransactionsRequest, ListTransactionsResponse);
        $check!(CreateTopicsRequest, CreateTopicsResponse);
        $check!(DeleteTopicsRequest, DeleteTopicsResponse);
        $check!(CreatePartitionsRequest, CreatePartitionsResponse);
        $check!(
            DescribeTopicPartitionsRequest,
            DescribeTopicPartitionsResponse
        );
        $check!(SaslHandshakeRequest, SaslHandshakeResponse);
        $check!(SaslAuthenticateRequest, SaslAuthenticateResponse);
        $check!(DescribeAclsRequest, DescribeAclsResponse);
        $check!(CreateAclsRequest, CreateAclsResponse);
        $check!(DeleteAclsRequest, DeleteAclsResponse);
        $check!(DescribeClientQuotasRequest, DescribeClientQuotasResponse);
        $check!(AlterClientQuotasRequest, AlterClientQuotasResponse);
        $check!(
            DescribeUserScramCredentialsRequest,
            DescribeUserScramCredentialsResponse
        );
        $check!(
            AlterUserScramCredentialsRequest,
            AlterUserScramCredentialsResponse
        );
    };
}
pub(crate) use for_each_api;

/// The state for generating random messages of one version.
pub struct Source {
    pub random: fastrand::Rng,
    pub version: i16,
    /// The bytes that the generated [`Records`] point into.
    pub records: Vec<u8>,
    /// The generated [`Records`], in the order of their fields.
    pub record_sets: Vec<Records>,
}

impl Source {
    pub fn new(seed: u64, version: i16) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            version,
            records: Vec::new(),
            record_sets: Vec::new(),
        }
    }

    pub fn draw<T: Sample>(&mut self) -> T {
        T::sample(self)
    }

    /// Returns a random message and its frame, with the holes filled and without the size prefix.
    pub fn framed<T: Sample>(&mut self, encode: impl Fn(&T, &mut Vec<u8>, &mut Vec<usize>)) -> (T, Vec<u8>) {
        let message = self.draw();
        let mut frame = Vec::new();
        let mut marks = Vec::new();
        encode(&message, &mut frame, &mut marks);
        for (&mark, records) in marks.iter().zip(&self.record_sets).rev() {
            frame.splice(mark..mark, records.in_frame(&self.records).iter().copied());
        }
        let size: Vec<u8> = frame.drain(..4).collect();
        assert_eq!(
            size,
            (frame.len() as u32).to_be_bytes(),
            "the size prefix counts the holes"
        );
        (message, frame)
    }

    /// Returns a random length. Most are short, and some are long enough to need a second varint byte.
    fn length(&mut self) -> usize {
        if self.random.u8(..16) == 0 {
            self.random.usize(120..140)
        } else {
            self.random.usize(..8)
        }
    }
}

/// A type of which tests can generate random values.
pub trait Sample {
    /// Returns a value with random content in each field that the source's version has.
    fn sample(source: &mut Source) -> Self;

    /// Returns the value as a JSON tree, for comparing. `frame` holds the bytes that its [`Records`] point into.
    fn fields(&self, frame: &[u8]) -> Value;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Sample for $type {
            fn sample(source: &mut Source) -> Self {
                let any = source.random.i64(..) as Self;
                // One value in four is an edge case.
                let edge_cases = [0, -1, Self::MIN, Self::MAX];
                *edge_cases.get(source.random.usize(..16)).unwrap_or(&any)
            }

            fn fields(&self, _: &[u8]) -> Value {
                json!(self)
            }
        }
    )*};
}
integers!(i8, i16, i32, i64);

macro_rules! wrappers {
    ($($type:ty),*) => {$(
        impl Sample for $type {
            fn sample(source: &mut Source) -> Self {
                Self(source.draw())
            }

            fn fields(&self, frame: &[u8]) -> Value {
                self.0.fields(frame)
            }
        }
    )*};
}
wrappers!(
    Offset,
    LeaderEpoch,
    BrokerId,
    ProducerId,
    ErrorCode,
    OverwritableErrorCode
);

impl Sample for u16 {
    fn sample(source: &mut Source) -> Self {
        source.random.u16(..)
    }

    fn fields(&self, _: &[u8]) -> Value {
        json!(self)
    }
}

impl Sample for bool {
    fn sample(source: &mut Source) -> Self {
        source.random.bool()
    }

    fn fields(&self, _: &[u8]) -> Value {
        json!(self)
    }
}

impl Sample for Uuid {
    fn sample(source: &mut Source) -> Self {
        Self(source.random.u128(..).to_be_bytes())
    }

    fn fields(&self, _: &[u8]) -> Value {
        let hex = format!("{:032x}", u128::from_be_bytes(self.0));
        json!([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    }
}

impl Sample for String {
    fn sample(source: &mut Source) -> Self {
        let length = source.length();
        (0..length)
            .map(|_| {
                if source.random.u8(..8) == 0 {
                    'ñ'
                } else {
                    source.random.alphanumeric()
                }
            })
            .collect()
    }

    fn fields(&self, _: &[u8]) -> Value {
        json!(self)
    }
}

impl Sample for Bytes {
    fn sample(source: &mut Source) -> Self {
        (0..source.length())
            .map(|_| source.random.alphanumeric() as u8)
            .collect()
    }

    fn fields(&self, _: &[u8]) -> Value {
        json!(String::from_utf8_lossy(self))
    }
}

impl Sample for Secret {
    fn sample(source: &mut Source) -> Self {
        Self(source.draw::<Bytes>().into())
    }

    fn fields(&self, _: &[u8]) -> Value {
        json!(String::from_utf8_lossy(&self.0))
    }
}

impl Sample for f64 {
    fn sample(source: &mut Source) -> Self {
        f64::from(source.random.i32(..)) / 4.0
    }

    fn fields(&self, _: &[u8]) -> Value {
        json!(self)
    }
}

impl Sample for Records {
    fn sample(source: &mut Source) -> Self {
        let records = Self {
            start: source.records.len(),
            len: source.length(),
        };
        source
            .records
            .extend((0..records.len).map(|_| source.random.alphanumeric() as u8));
        source.record_sets.push(records);
        records
    }

    fn fields(&self, frame: &[u8]) -> Value {
        json!(String::from_utf8_lossy(self.in_frame(frame)))
    }
}

impl<T: Sample> Sample for Vec<T> {
    fn sample(source: &mut Source) -> Self {
        (0..source.random.usize(..4)).map(|_| source.draw()).collect()
    }

    fn fields(&self, frame: &[u8]) -> Value {
        self.iter().map(|element| element.fields(frame)).collect()
    }
}

impl<T: Sample> Sample for Option<T> {
    fn sample(source: &mut Source) -> Self {
        (source.random.u8(..4) > 0).then(|| source.draw())
    }

    fn fields(&self, frame: &[u8]) -> Value {
        self.as_ref().map_or(Value::Null, |value| value.fields(frame))
    }
}
