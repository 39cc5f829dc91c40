//! Fuzzes the messages that arrive on the cluster port. The first byte of an input says which kind of message or
//! conversation follows.

mod operations;
mod raft;
mod replication;

use super::{SEPARATOR, parts};
use crate::broker::node::messages::{
    ControllerRequest, ControllerResponse, LeaseExpiry, LeaseGrant, LeaseRequest, NodeHeartbeat,
    QuorumMessage,
};
use crate::broker::rpc::{
    CommittedBatches, GroupDetailsRequest, ReadBatchesRequest, ShardRequest, ShardResponse, TxnStatusRequest,
    VerifyTxnPartitions, WriteTxnMarkers,
};
use crate::net::internode::{Hello, Welcome};
use crate::net::rpc::RpcFrame;
use crate::protocol::wire::{Reader, Wire, encode_message};

pub fn run(input: &[u8]) -> bool {
    match input {
        [0, frame @ ..] => round_trips::<Hello>(frame),
        [1, frame @ ..] => round_trips::<Welcome>(frame),
        [2, frame @ ..] => round_trips::<QuorumMessage>(frame),
        [3, frame @ ..] => round_trips::<RpcFrame<ShardRequest>>(frame),
        [4, frame @ ..] => round_trips::<RpcFrame<ShardResponse>>(frame),
        [5, steps @ ..] => raft::run(parts(steps)),
        [6, envelopes @ ..] => operations::run(parts(envelopes)),
        [7, frames @ ..] => replication::run(parts(frames)),
        _ => false,
    }
}

fn decode<T: Wire>(frame: &[u8]) -> Option<T> {
    Reader::new(frame, 0, true).value().ok()
}

/// Encodes a message without its size prefix, and inserts `records` for each of its record sets.
fn encode(message: &impl Wire, records: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    let mut holes = Vec::new();
    encode_message(message, &mut frame, &mut holes);
    holes
        .into_iter()
        .rev()
        .for_each(|hole| drop(frame.splice(hole..hole, records.iter().copied())));
    frame.split_off(4)
}

/// Checks that a decoded message survives another encoding and decoding unchanged. Returns whether the frame decodes.
fn round_trips<T: Wire + PartialEq>(frame: &[u8]) -> bool {
    let Some(message) = decode::<T>(frame) else {
        return false;
    };
    assert!(decode::<T>(&encode(&message, &[])) == Some(message));
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let message = |message: QuorumMessage| (2, encode(&message, &[]));
    let request = |request: ShardRequest| (3, encode(&RpcFrame { id: 1, body: request }, &[]));
    let browsed = ShardResponse {
        batches: vec![CommittedBatches::default()],
        details: vec![Default::default()],
        ..ShardResponse::default()
    };
    let mut seeds = vec![
        (
            0,
            encode(
                &Hello {
                    shard: Some(Default::default()),
                    ..Hello::default()
                },
                &[],
            ),
        ),
        (1, encode(&Welcome::default(), &[])),
        message(NodeHeartbeat::default().into()),
        message(ControllerRequest::default().into()),
        message(LeaseRequest::default().into()),
        message(LeaseGrant::default().into()),
        message(LeaseExpiry::default().into()),
        message(
            ControllerResponse {
                reply: Some(Default::default()),
                ..ControllerResponse::default()
            }
            .into(),
        ),
        request(
            VerifyTxnPartitions {
                topics: vec![Default::default()],
                ..VerifyTxnPartitions::default()
            }
            .into(),
        ),
        request(
            WriteTxnMarkers {
                partitions: vec![Default::default()],
                ..WriteTxnMarkers::default()
            }
            .into(),
        ),
        request(
            TxnStatusRequest {
                transactions: vec![Default::default()],
                ..TxnStatusRequest::default()
            }
            .into(),
        ),
        request(ReadBatchesRequest::default().into()),
        request(GroupDetailsRequest::default().into()),
        (4, encode(&RpcFrame::<ShardResponse>::default(), &[])),
        (4, encode(&RpcFrame { id: 1, body: browsed }, &[])),
    ];
    for (kind, conversations) in [
        (5, raft::seeds()),
        (6, operations::seeds()),
        (7, replication::seeds()),
    ] {
        seeds.extend(
            conversations
                .into_iter()
                .map(|parts| (kind, parts.join(SEPARATOR))),
        );
    }
    seeds
        .into_iter()
        .map(|(kind, rest)| [vec![kind], rest].concat())
        .collect()
}
