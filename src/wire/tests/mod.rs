//! The codec's tests, and the sampled frames that they share.

mod debug_tree;
mod hostile;
mod oracle;

use serde_json::Value;

use super::sample::{Sample, Source};
use super::*;

/// Calls `$check!(Request, Response)` for every API. The response goes by the oracle's name for it.
macro_rules! for_each_api {
    ($check:ident) => {
        $check!(ApiVersionsRequest, ApiVersionsResponse);
        $check!(MetadataRequest, MetadataResponse);
        $check!(DescribeClusterRequest, DescribeClusterResponse);
        $check!(FindCoordinatorRequest, FindCoordinatorResponse);
        $check!(DescribeConfigsRequest, DescribeConfigsResponse);
        $check!(AlterConfigsRequest, AlterConfigsResponse);
        $check!(IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse);
        $check!(DeleteRecordsRequest, DeleteRecordsResponse);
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
        $check!(ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse);
        $check!(ListGroupsRequest, ListGroupsResponse);
        $check!(DescribeGroupsRequest, DescribeGroupsResponse);
        $check!(ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse);
        $check!(DeleteGroupsRequest, DeleteGroupsResponse);
        $check!(DescribeQuorumRequest, DescribeQuorumResponse);
        $check!(ElectLeadersRequest, ElectLeadersResponse);
        $check!(UnregisterBrokerRequest, UnregisterBrokerResponse);
        $check!(AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse);
        $check!(ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse);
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
        $check!(DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse);
        $check!(SaslHandshakeRequest, SaslHandshakeResponse);
        $check!(SaslAuthenticateRequest, SaslAuthenticateResponse);
        $check!(DescribeAclsRequest, DescribeAclsResponse);
        $check!(CreateAclsRequest, CreateAclsResponse);
        $check!(DeleteAclsRequest, DeleteAclsResponse);
        $check!(DescribeClientQuotasRequest, DescribeClientQuotasResponse);
        $check!(AlterClientQuotasRequest, AlterClientQuotasResponse);
        $check!(DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse);
        $check!(AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse);
    };
}
use for_each_api;

const CORRELATION_ID: i32 = 0x0102_0304;
const CLIENT_ID: &str = "sampler";

/// A random message: its frame, without the size prefix, and the fields that went into it.
struct Sampled {
    frame: Vec<u8>,
    fields: Value,
}

impl Sampled {
    fn request<R: Request + Sample>(seed: u64, version: i16) -> Self {
        Self::draw(seed, version, |request: &R, out, marks| {
            encode_request(request, version, CORRELATION_ID, CLIENT_ID, out, marks);
        })
    }

    fn response<R: Request<Response: Sample>>(seed: u64, version: i16) -> Self {
        let header = RequestHeader { api_key: R::KEY, version, correlation_id: CORRELATION_ID };
        Self::draw(seed, version, |response, out, marks| encode_response::<R>(response, header, out, marks))
    }

    fn draw<T: Sample>(seed: u64, version: i16, encode: impl Fn(&T, &mut Vec<u8>, &mut Vec<usize>)) -> Self {
        let mut source = Source::new(seed, version);
        let message = source.draw::<T>();
        let (mut frame, mut marks) = (Vec::new(), Vec::new());
        encode(&message, &mut frame, &mut marks);
        for (&mark, records) in marks.iter().zip(&source.record_sets).rev() {
            frame.splice(mark..mark, records.in_frame(&source.records).iter().copied());
        }
        let size: Vec<u8> = frame.drain(..4).collect();
        assert_eq!(size, (frame.len() as u32).to_be_bytes(), "the size prefix counts the holes");
        Self { frame, fields: message.fields(&source.records) }
    }
}

fn decode_request<R: Request>(frame: &[u8], request: &mut R) -> Result<(), DecodeError> {
    RequestHeader::decode(frame)?.decode_body(frame, request)
}
