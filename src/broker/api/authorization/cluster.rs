//! The ACLs that the APIs for the cluster, its settings and its security need.

use std::collections::BTreeSet;

use super::{
    Authorize, DENIED, Filtered, all_or_nothing, authorize_each_item, authorize_whole_request,
    pass_unfiltered,
};
use crate::broker::api::backup::{
    DescribeForBackupRequest, ExportOffsetsRequest, ExportShareStateRequest, HoldCommitsRequest,
    PauseCleanupRequest, RestoreBatchesRequest, RestoreMetadataRequest, RestoreShareStateRequest,
};
use crate::broker::api::{DescribeAuditRequest, alter_replica_log_dirs, elect_leaders};
use crate::broker::session::Authorizer;
use crate::protocol::wire::*;
use crate::security::acl::Operation;
use crate::security::acl::Operation::*;
use crate::security::acl::ResourceType::{Group, Topic};

pass_unfiltered!(
    ApiVersionsRequest,
    SaslHandshakeRequest,
    SaslAuthenticateRequest,
    DescribeClusterRequest
);

authorize_whole_request!(
    DescribeLogDirsRequest, DescribeQuorumRequest, ListPartitionReassignmentsRequest, DescribeAclsRequest:
    |authorizer, _| authorizer.authorize_on_cluster(Describe)
);
authorize_whole_request!(
    DescribeClientQuotasRequest, ListConfigResourcesRequest:
    |authorizer, _| authorizer.authorize_on_cluster(DescribeConfigs)
);
authorize_whole_request!(
    AlterPartitionReassignmentsRequest, UnregisterBrokerRequest:
    |authorizer, _| authorizer.authorize_on_cluster(Alter)
);
// The audit trail shows ACLs and users, which need Describe, and settings and quotas, which need DescribeConfigs.
authorize_whole_request!(
    DescribeAuditRequest:
    |authorizer, _| authorizer.authorize_on_cluster(Describe).and_then(|()| authorizer.authorize_on_cluster(DescribeConfigs))
);
// A backup sees the stored credentials. In Kafka too, ClusterAction is the right to read those from the metadata log.
authorize_whole_request!(
    DescribeForBackupRequest, HoldCommitsRequest, ExportOffsetsRequest, ExportShareStateRequest, PauseCleanupRequest:
    |authorizer, _| authorizer.authorize_on_cluster(ClusterAction)
);
authorize_whole_request!(
    RestoreBatchesRequest, RestoreMetadataRequest, RestoreShareStateRequest:
    |authorizer, _| authorizer.authorize_on_cluster(ClusterAction).and_then(|()| authorizer.authorize_on_cluster(Alter))
);

/// Authorizes an operation on a resource's settings. The settings of a topic or a group need an ACL on it. The settings
/// of any other resource need an ACL on the cluster.
fn authorize_on_settings(
    authorizer: &Authorizer<'_>,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Result<(), ErrorCode> {
    match kind {
        resource_type::TOPIC => authorizer.authorize(operation, Topic, name),
        resource_type::GROUP => authorizer.authorize(operation, Group, name),
        _ => authorizer.authorize_on_cluster(operation),
    }
}

/// Returns the response entry for a resource whose settings the client may not alter.
fn denied_resource(resource_type: i8, resource_name: String, error_code: ErrorCode) -> AlteredResource {
    AlteredResource {
        error_code,
        error_message: Some(DENIED.to_owned()),
        resource_type,
        resource_name,
    }
}

authorize_each_item!(
    DescribeConfigsRequest: resources => results,
    |authorizer, resource| {
        authorize_on_settings(authorizer, DescribeConfigs, resource.resource_type, &resource.resource_name)
    },
    |error_code| DescribedResource {
        error_code,
        error_message: Some(DENIED.to_owned()),
        resource_type: resource.resource_type,
        resource_name: resource.resource_name,
        configs: Vec::new(),
    }
);
authorize_each_item!(
    AlterConfigsRequest: resources => responses,
    |authorizer, resource| {
        authorize_on_settings(authorizer, AlterConfigs, resource.resource_type, &resource.resource_name)
    },
    |code| denied_resource(resource.resource_type, resource.resource_name, code)
);
authorize_each_item!(
    IncrementalAlterConfigsRequest: resources => responses,
    |authorizer, resource| {
        authorize_on_settings(authorizer, AlterConfigs, resource.resource_type, &resource.resource_name)
    },
    |code| denied_resource(resource.resource_type, resource.resource_name, code)
);

impl Authorize for ElectLeadersRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        all_or_nothing(authorizer.authorize_on_cluster(Alter), |code| {
            elect_leaders::refuse_all(std::mem::take(self), code.because(DENIED))
        })
    }
}

impl Authorize for AlterReplicaLogDirsRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        all_or_nothing(authorizer.authorize_on_cluster(Alter), |code| {
            alter_replica_log_dirs::answer_each(self, |_, _, _| code)
        })
    }
}

impl Authorize for CreateAclsRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        all_or_nothing(authorizer.authorize_on_cluster(Alter), |error_code| {
            CreateAclsResponse {
                throttle_time_ms: 0,
                results: vec![
                    CreatedAcl {
                        error_code,
                        error_message: None
                    };
                    self.creations.len()
                ],
            }
        })
    }
}

impl Authorize for DeleteAclsRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        all_or_nothing(authorizer.authorize_on_cluster(Alter), |error_code| {
            DeleteAclsResponse {
                throttle_time_ms: 0,
                filter_results: vec![
                    DeletedAcls {
                        error_code,
                        ..Default::default()
                    };
                    self.filters.len()
                ],
            }
        })
    }
}

impl Authorize for AlterClientQuotasRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        all_or_nothing(authorizer.authorize_on_cluster(AlterConfigs), |error_code| {
            let entries = self.entries.drain(..).map(|entry| AlteredQuotas {
                error_code,
                error_message: None,
                entity: entry.entity,
            });
            AlterClientQuotasResponse {
                throttle_time_ms: 0,
                entries: entries.collect(),
            }
        })
    }
}

impl Authorize for DescribeUserScramCredentialsRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        all_or_nothing(authorizer.authorize_on_cluster(Describe), |error_code| {
            let users = self.users.take().into_iter().flatten();
            let results = users
                .map(|user| DescribedUser {
                    user: user.name,
                    error_code,
                    ..Default::default()
                })
                .collect();
            DescribeUserScramCredentialsResponse {
                error_code,
                results,
                ..Default::default()
            }
        })
    }
}

impl Authorize for AlterUserScramCredentialsRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        all_or_nothing(authorizer.authorize_on_cluster(Alter), |error_code| {
            let deleted = self.deletions.drain(..).map(|deletion| deletion.name);
            let upserted = self.upsertions.drain(..).map(|upsertion| upsertion.name);
            let users: BTreeSet<_> = deleted.chain(upserted).collect();
            let results = users.into_iter().map(|user| AlteredUser {
                user,
                error_code,
                error_message: None,
            });
            AlterUserScramCredentialsResponse {
                throttle_time_ms: 0,
                results: results.collect(),
            }
        })
    }
}
