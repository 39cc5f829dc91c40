//! The rules of the APIs about the cluster, its settings and its security.

use super::{DENIED, Rule, Screened, all_or_nothing, each, unscreened, whole};
use crate::broker::session::Rights;
use crate::protocol::wire::*;
use crate::security::acl::Operation;
use crate::security::acl::Operation::*;
use crate::security::acl::ResourceType::Topic;

unscreened!(ApiVersionsRequest, SaslHandshakeRequest, SaslAuthenticateRequest, DescribeClusterRequest);

whole!(
    DescribeLogDirsRequest, DescribeQuorumRequest, ListPartitionReassignmentsRequest, DescribeAclsRequest:
    |rights, _| rights.need_on_cluster(Describe)
);
whole!(DescribeClientQuotasRequest: |rights, _| rights.need_on_cluster(DescribeConfigs));
whole!(AlterPartitionReassignmentsRequest, UnregisterBrokerRequest: |rights, _| rights.need_on_cluster(Alter));

fn need_on_settings(
    rights: &Rights<'_>,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Result<(), ErrorCode> {
    if kind == resource_type::TOPIC {
        rights.need(operation, Topic, name)
    } else {
        rights.need_on_cluster(operation)
    }
}

fn unaltered(resource_type: i8, resource_name: String, error_code: ErrorCode) -> AlteredResource {
    AlteredResource { error_code, error_message: Some(DENIED.to_owned()), resource_type, resource_name }
}

each!(
    DescribeConfigsRequest: resources => results,
    |rights, it| need_on_settings(rights, DescribeConfigs, it.resource_type, &it.resource_name),
    |error_code| DescribedResource {
        error_code,
        error_message: Some(DENIED.to_owned()),
        resource_type: it.resource_type,
        resource_name: it.resource_name,
        configs: Vec::new(),
    }
);
each!(
    AlterConfigsRequest: resources => responses,
    |rights, it| need_on_settings(rights, AlterConfigs, it.resource_type, &it.resource_name),
    |code| unaltered(it.resource_type, it.resource_name, code)
);
each!(
    IncrementalAlterConfigsRequest: resources => responses,
    |rights, it| need_on_settings(rights, AlterConfigs, it.resource_type, &it.resource_name),
    |code| unaltered(it.resource_type, it.resource_name, code)
);

impl Rule for ElectLeadersRequest {
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        all_or_nothing(rights.need_on_cluster(Alter), |code| {
            crate::broker::api::elect_leaders::refuse_all(std::mem::take(self), code.because(DENIED))
        })
    }
}

impl Rule for CreateAclsRequest {
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        all_or_nothing(rights.need_on_cluster(Alter), |error_code| CreateAclsResponse {
            throttle_time_ms: 0,
            results: vec![CreatedAcl { error_code, error_message: None }; self.creations.len()],
        })
    }
}

impl Rule for DeleteAclsRequest {
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        all_or_nothing(rights.need_on_cluster(Alter), |error_code| DeleteAclsResponse {
            throttle_time_ms: 0,
            filter_results: vec![DeletedAcls { error_code, ..Default::default() }; self.filters.len()],
        })
    }
}

impl Rule for AlterClientQuotasRequest {
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        all_or_nothing(rights.need_on_cluster(AlterConfigs), |error_code| {
            let entries = self.entries.drain(..).map(|it| AlteredQuotas {
                error_code,
                error_message: None,
                entity: it.entity,
            });
            AlterClientQuotasResponse { throttle_time_ms: 0, entries: entries.collect() }
        })
    }
}

impl Rule for DescribeUserScramCredentialsRequest {
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        all_or_nothing(rights.need_on_cluster(Describe), |error_code| {
            let users = self.users.take().into_iter().flatten();
            let results =
                users.map(|it| DescribedUser { user: it.name, error_code, ..Default::default() }).collect();
            DescribeUserScramCredentialsResponse { error_code, results, ..Default::default() }
        })
    }
}

impl Rule for AlterUserScramCredentialsRequest {
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        all_or_nothing(rights.need_on_cluster(Alter), |error_code| {
            let users =
                self.deletions.drain(..).map(|it| it.name).chain(self.upsertions.drain(..).map(|it| it.name));
            let users: std::collections::BTreeSet<_> = users.collect();
            let results = users.into_iter().map(|user| AlteredUser { user, error_code, error_message: None });
            AlterUserScramCredentialsResponse { throttle_time_ms: 0, results: results.collect() }
        })
    }
}
