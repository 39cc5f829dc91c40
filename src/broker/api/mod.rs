//! The Kafka APIs: one file each, and one table that both dispatches and advertises them.

mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod alter_client_quotas;
mod alter_configs;
mod alter_partition_reassignments;
mod alter_user_scram_credentials;
mod api_versions;
mod authorization;
mod consumer_group_describe;
mod consumer_group_heartbeat;
mod create_acls;
mod create_partitions;
mod create_topics;
mod delete_acls;
mod delete_groups;
mod delete_records;
mod delete_topics;
mod describe_acls;
mod describe_client_quotas;
mod describe_cluster;
mod describe_configs;
mod describe_groups;
mod describe_log_dirs;
mod describe_producers;
mod describe_quorum;
mod describe_topic_partitions;
mod describe_transactions;
mod describe_user_scram_credentials;
mod elect_leaders;
mod end_txn;
mod fetch;
mod fetch_source;
mod find_coordinator;
mod heartbeat;
mod incremental_alter_configs;
mod init_producer_id;
mod join_group;
mod leave_group;
mod list_groups;
mod list_offsets;
mod list_partition_reassignments;
mod list_transactions;
mod metadata;
mod offset_commit;
mod offset_delete;
mod offset_fetch;
mod offset_for_leader_epoch;
pub(super) mod produce;
mod rebalancing;
mod sasl_authenticate;
mod sasl_handshake;
mod sync_group;
mod txn_offset_commit;
mod unregister_broker;

use std::collections::BTreeSet;
use std::pin::Pin;
use std::rc::Rc;

use super::session::{Call, Rights, decode};
use crate::broker::session::{Frame, Outbox, Peer};
use authorization::Rule;
pub use fetch::{FetchState, fetch};
pub use produce::{ProduceState, produce};

use crate::broker::coordinators::GroupRuntime;
pub use crate::broker::session::Close;
use crate::broker::state::Shard;
use crate::protocol::wire::*;
use crate::runtime::env::Env;

/// Each item whose key has not come before. Answering those alone keeps a small request from asking
/// for a huge reply.
fn distinct<'a, T, K: Ord + 'a>(items: &'a [T], key: impl Fn(&'a T) -> &'a K) -> impl Iterator<Item = &'a T> {
    let mut seen = BTreeSet::new();
    items.iter().filter(move |item| seen.insert(key(item)))
}

/// The coordinator for an API that, unlike those for offsets, takes no empty group id.
fn named_group<E: Env>(shard: &Shard<E>, group: &str) -> Result<Rc<GroupRuntime<E>>, ErrorCode> {
    if group.is_empty() {
        Err(ErrorCode::INVALID_GROUP_ID)
    } else {
        shard.coordinators.groups.runtime_for(group)
    }
}

/// ACLs that nobody enforces would only look like protection.
fn check_acls_are_on<E: Env>(shard: &Shard<E>) -> Result<(), ApiError> {
    let reason = "this node enforces no ACLs; start it with --acls";
    shard.config.security.has_acls.then_some(()).ok_or_else(|| ErrorCode::SECURITY_DISABLED.because(reason))
}

/// The code for a transactional producer, whose version may predate `PRODUCER_FENCED`.
fn fenced_in(knows_fenced: bool, error: Option<ErrorCode>) -> ErrorCode {
    match error {
        Some(ErrorCode::PRODUCER_FENCED) if !knows_fenced => ErrorCode::INVALID_PRODUCER_EPOCH,
        other => other.unwrap_or_default(),
    }
}

/// Adds the address of a hinted leader to a reply's list, once.
fn add_endpoint<E: Env>(
    shard: &Shard<E>,
    peer: &Peer<E>,
    leader: &CurrentLeader,
    endpoints: &mut Vec<Endpoint>,
) {
    if leader.leader_id.0 >= 0 && endpoints.iter().all(|endpoint| endpoint.node_id != leader.leader_id) {
        endpoints.extend(
            shard
                .metadata
                .published_image()
                .endpoint(leader.leader_id, &shard.config.security.listeners[peer.door]),
        );
    }
}

macro_rules! apis {
    (streamed: $($streamed:ty),*; answered: $($request:ty => $module:ident),*,) => {
        /// Every API by name, with its versions.
        pub fn versions() -> Vec<(&'static str, ApiVersion)> {
            vec![
                $((<$streamed>::NAME, api_versions::entry::<$streamed>()),)*
                $((<$request>::NAME, api_versions::entry::<$request>()),)*
            ]
        }

        /// Answers any request other than Produce and Fetch, which the connection calls itself. Each API
        /// gets a future of its own size.
        pub fn answer<'a, E: Env>(
            shard: &'a Shard<E>,
            frame: Frame<'a>,
            outbox: &'a mut Outbox<'_, E>,
        ) -> Pin<Box<dyn Future<Output = Result<(), Close>> + 'a>> {
            let header = frame.header;
            match header.api_key {
                ApiVersionsRequest::KEY if !ApiVersionsRequest::VERSIONS.contains(&header.version) => {
                    outbox.push::<ApiVersionsRequest>(&api_versions::unsupported(), RequestHeader { version: 0, ..header });
                    Box::pin(std::future::ready(Ok(())))
                }
                $(<$request>::KEY => Box::pin(by_the_rule::<E, $request>(shard, frame, outbox, $module::answer)),)*
                _ => Box::pin(std::future::ready(Err(Close::Unsupported(header)))),
            }
        }
    };
}

/// Has `api` answer what the client's ACLs allow.
async fn by_the_rule<E: Env, R: Rule>(
    shard: &Shard<E>,
    frame: Frame<'_>,
    outbox: &mut Outbox<'_, E>,
    api: impl AsyncFnOnce(&Shard<E>, R, &Call<'_, E>) -> Result<R::Response, Close>,
) -> Result<(), Close> {
    let mut request = R::default();
    let header = frame.header;
    let peer = outbox.peer;
    decode(shard, peer, header, &frame.bytes, &mut request).await?;
    let client_id = RequestHeader::client_id(&frame.bytes)?.into_owned();
    drop(frame);
    let door = &shard.config.security.listeners[peer.door];
    let rights = Rights::of(shard, peer);
    let call = Call { shard, version: header.version, client_id: &client_id, peer, door, rights };
    let response = match rights.are_limited().then(|| request.screen(&rights, header.version)).transpose() {
        Ok(refused) => {
            let mut response = api(shard, request, &call).await?;
            refused.into_iter().for_each(|refused| R::finish(&mut response, refused, &rights));
            response
        }
        Err(refused) => refused,
    };
    outbox.push::<R>(&response, header);
    Ok(())
}

apis! {
    streamed: ProduceRequest, FetchRequest;
    answered:
    ListOffsetsRequest => list_offsets,
    MetadataRequest => metadata,
    SaslHandshakeRequest => sasl_handshake,
    SaslAuthenticateRequest => sasl_authenticate,
    FindCoordinatorRequest => find_coordinator,
    ApiVersionsRequest => api_versions,
    CreateTopicsRequest => create_topics,
    DeleteTopicsRequest => delete_topics,
    InitProducerIdRequest => init_producer_id,
    OffsetForLeaderEpochRequest => offset_for_leader_epoch,
    DescribeConfigsRequest => describe_configs,
    CreatePartitionsRequest => create_partitions,
    DeleteRecordsRequest => delete_records,
    AlterConfigsRequest => alter_configs,
    IncrementalAlterConfigsRequest => incremental_alter_configs,
    DescribeLogDirsRequest => describe_log_dirs,
    DescribeClusterRequest => describe_cluster,
    DescribeTopicPartitionsRequest => describe_topic_partitions,
    OffsetCommitRequest => offset_commit,
    OffsetFetchRequest => offset_fetch,
    JoinGroupRequest => join_group,
    HeartbeatRequest => heartbeat,
    LeaveGroupRequest => leave_group,
    SyncGroupRequest => sync_group,
    DescribeGroupsRequest => describe_groups,
    ListGroupsRequest => list_groups,
    DeleteGroupsRequest => delete_groups,
    OffsetDeleteRequest => offset_delete,
    ConsumerGroupHeartbeatRequest => consumer_group_heartbeat,
    ConsumerGroupDescribeRequest => consumer_group_describe,
    DescribeQuorumRequest => describe_quorum,
    ElectLeadersRequest => elect_leaders,
    UnregisterBrokerRequest => unregister_broker,
    AlterPartitionReassignmentsRequest => alter_partition_reassignments,
    ListPartitionReassignmentsRequest => list_partition_reassignments,
    AddPartitionsToTxnRequest => add_partitions_to_txn,
    AddOffsetsToTxnRequest => add_offsets_to_txn,
    EndTxnRequest => end_txn,
    TxnOffsetCommitRequest => txn_offset_commit,
    DescribeProducersRequest => describe_producers,
    DescribeTransactionsRequest => describe_transactions,
    ListTransactionsRequest => list_transactions,
    DescribeAclsRequest => describe_acls,
    CreateAclsRequest => create_acls,
    DeleteAclsRequest => delete_acls,
    DescribeClientQuotasRequest => describe_client_quotas,
    AlterClientQuotasRequest => alter_client_quotas,
    DescribeUserScramCredentialsRequest => describe_user_scram_credentials,
    AlterUserScramCredentialsRequest => alter_user_scram_credentials,
}
