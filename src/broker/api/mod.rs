//! The Kafka APIs, with one file or folder for each, and the table that both dispatches and advertises them.
//!
//! Produce, Fetch and ShareFetch are the data path, and the connection calls them directly. Every other API has a `handle` function
//! that turns a decoded request into its response. `authorization` checks the ACLs around that function.

mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod alter_client_quotas;
mod alter_configs;
mod alter_partition_reassignments;
mod alter_replica_log_dirs;
mod alter_share_group_offsets;
mod alter_user_scram_credentials;
mod api_versions;
mod authorization;
pub mod backup;
mod broker_loggers;
mod consumer_group_describe;
mod consumer_group_heartbeat;
mod create_acls;
mod create_partitions;
mod create_topics;
mod delete_acls;
mod delete_groups;
mod delete_records;
mod delete_share_group_offsets;
mod delete_topics;
mod describe_acls;
mod describe_audit;
mod describe_client_quotas;
mod describe_cluster;
mod describe_configs;
mod describe_groups;
mod describe_log_dirs;
mod describe_producers;
mod describe_quorum;
mod describe_share_group_offsets;
mod describe_topic_partitions;
mod describe_transactions;
mod describe_user_scram_credentials;
mod elect_leaders;
mod end_txn;
mod fetch;
mod find_coordinator;
mod heartbeat;
mod incremental_alter_configs;
mod init_producer_id;
mod join_group;
mod leave_group;
mod list_config_resources;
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
mod sasl_authenticate;
mod sasl_handshake;
mod share_acknowledge;
mod share_fetch;
mod share_group_describe;
mod share_group_heartbeat;
mod share_member;
mod share_offset_change;
mod sync_group;
mod txn_offset_commit;
mod unregister_broker;

use std::pin::Pin;

pub use describe_audit::DescribeAuditRequest;
pub use fetch::{FetchState, ReadAhead, fetch};
pub use produce::{ProduceState, produce};
pub use share_fetch::share_fetch;

use self::authorization::handle_authorized;
use self::backup::*;
use crate::broker::session::{CloseReason, RequestFrame, ResponseQueue};
use crate::broker::state::Shard;
use crate::protocol::wire::*;
use crate::runtime::env::Env;

/// Defines [`versions`] and [`dispatch`] from one list, so that the broker advertises exactly the Kafka APIs that it
/// handles. The `unlisted` APIs are Raudal's own.
macro_rules! apis {
    (data_path: $($data_path:ty),*; unlisted: $($own:ty => $own_module:ident),*; dispatched: $($request:ty => $module:ident),*,) => {
        /// Returns the name and the supported versions of every API.
        pub fn versions() -> Vec<(&'static str, ApiVersion)> {
            vec![
                $((<$data_path>::NAME, api_versions::version_range::<$data_path>()),)*
                $((<$request>::NAME, api_versions::version_range::<$request>()),)*
            ]
        }

        /// Handles any request outside the data path, and queues its response. The future is boxed, so that a
        /// connection does not permanently hold the memory of the largest handler.
        pub fn dispatch<'a, E: Env>(
            shard: &'a Shard<E>,
            frame: RequestFrame<'a>,
            response_queue: &'a mut ResponseQueue<'_, E>,
        ) -> Pin<Box<dyn Future<Output = Result<(), CloseReason>> + 'a>> {
            let header = frame.header;
            match header.api_key {
                ApiVersionsRequest::KEY if !ApiVersionsRequest::VERSIONS.contains(&header.version) => {
                    let response = api_versions::unsupported_version_response();
                    response_queue.push::<ApiVersionsRequest>(&response, RequestHeader { version: 0, ..header });
                    Box::pin(std::future::ready(Ok(())))
                }
                $(<$request>::KEY => {
                    Box::pin(handle_authorized::<E, $request>(shard, frame, response_queue, $module::handle))
                })*
                $(<$own>::KEY => {
                    Box::pin(handle_authorized::<E, $own>(shard, frame, response_queue, $own_module::handle))
                })*
                _ => Box::pin(std::future::ready(Err(CloseReason::Unsupported(header)))),
            }
        }
    };
}

apis! {
    data_path: ProduceRequest, FetchRequest, ShareFetchRequest;
    unlisted:
    DescribeAuditRequest => describe_audit,
    DescribeForBackupRequest => describe_for_backup,
    HoldCommitsRequest => hold_commits,
    ExportOffsetsRequest => export_offsets,
    ExportShareStateRequest => export_share_state,
    PauseCleanupRequest => pause_cleanup,
    RestoreBatchesRequest => restore_batches,
    RestoreShareStateRequest => restore_share_state,
    RestoreMetadataRequest => restore_metadata;
    dispatched:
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
    ListConfigResourcesRequest => list_config_resources,
    AlterReplicaLogDirsRequest => alter_replica_log_dirs,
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
    ShareGroupHeartbeatRequest => share_group_heartbeat,
    ShareGroupDescribeRequest => share_group_describe,
    DescribeShareGroupOffsetsRequest => describe_share_group_offsets,
    AlterShareGroupOffsetsRequest => alter_share_group_offsets,
    DeleteShareGroupOffsetsRequest => delete_share_group_offsets,
    ShareAcknowledgeRequest => share_acknowledge,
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
