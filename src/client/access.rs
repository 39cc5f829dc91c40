//! The requests that manage users, ACLs and quotas.

use super::{Cluster, Connection, Result, check};
use crate::protocol::wire::*;
use crate::security::acl::Acl;
use crate::security::quotas::{Entity, QuotaKind, Rates};

impl Cluster {
    /// Returns the users that have a SCRAM credential, sorted by name.
    pub fn list_users(&mut self) -> Result<Vec<DescribedUser>> {
        let mut response = self
            .any_broker()?
            .call(&DescribeUserScramCredentialsRequest { users: None })?;
        check(response.error_code, response.error_message.as_deref(), || {
            "list the users".to_owned()
        })?;
        response.results.sort_by(|a, b| a.user.cmp(&b.user));
        Ok(response.results)
    }

    /// Changes the SCRAM credentials of one user. `action` completes "cannot …" in an error.
    ///
    /// Raudal applies all the changes in one request. Kafka refuses a request that names a user twice, and is
    /// then sent one change at a time.
    pub fn alter_user(&mut self, request: &AlterUserScramCredentialsRequest, action: &str) -> Result<()> {
        let controller = self.controller()?;
        let mut send = |request: &AlterUserScramCredentialsRequest| {
            let altered = controller.call(request)?.results.pop();
            let altered = altered.ok_or_else(|| missing_result(controller, action))?;
            check(altered.error_code, altered.error_message.as_deref(), || {
                action.to_owned()
            })
        };
        match send(request) {
            Err(error) if error.code() == Some(ErrorCode::DUPLICATE_RESOURCE) => {
                for upsertion in &request.upsertions {
                    send(&AlterUserScramCredentialsRequest {
                        deletions: vec![],
                        upsertions: vec![upsertion.clone()],
                    })?;
                }
                request.deletions.iter().try_for_each(|deletion| {
                    send(&AlterUserScramCredentialsRequest {
                        deletions: vec![deletion.clone()],
                        upsertions: vec![],
                    })
                })
            }
            result => result,
        }
    }

    /// Returns the ACLs that match `filter`.
    pub fn list_acls(&mut self, filter: &AclFilter) -> Result<Vec<Acl>> {
        let broker = self.any_broker()?;
        let response = broker.call(filter)?;
        check(response.error_code, response.error_message.as_deref(), || {
            "list the ACLs".to_owned()
        })?;
        let mut found = Vec::new();
        for ResourceAcls {
            resource_type,
            resource_name,
            pattern_type,
            acls,
        } in response.resources
        {
            for DescribedAcl {
                principal,
                host,
                operation,
                permission_type,
            } in acls
            {
                let acl = NewAcl {
                    resource_type,
                    resource_name: resource_name.clone(),
                    resource_pattern_type: pattern_type,
                    principal,
                    host,
                    operation,
                    permission_type,
                };
                found.push(read_acl(broker, acl)?);
            }
        }
        Ok(found)
    }

    /// Creates the ACLs, and returns a result for each. Creating an ACL that already exists succeeds.
    pub fn create_acls(&mut self, acls: &[Acl]) -> Result<Vec<Result<()>>> {
        let controller = self.controller()?;
        let action = "add an ACL";
        let request = CreateAclsRequest {
            creations: acls.iter().map(Acl::to_wire).collect(),
        };
        let results = controller.call(&request)?.results;
        if results.len() != acls.len() {
            return Err(missing_result(controller, action));
        }
        let to_result = |created: CreatedAcl| {
            check(created.error_code, created.error_message.as_deref(), || {
                action.to_owned()
            })
        };
        Ok(results.into_iter().map(to_result).collect())
    }

    /// Deletes the ACLs that match `filters`. Returns each deleted ACL, and an error for each filter or ACL
    /// that the broker refused.
    pub fn delete_acls(&mut self, filters: Vec<AclFilter>) -> Result<Vec<Result<Acl>>> {
        let controller = self.controller()?;
        let action = || "remove ACLs".to_owned();
        let mut results = Vec::new();
        for result in controller.call(&DeleteAclsRequest { filters })?.filter_results {
            if let Err(error) = check(result.error_code, result.error_message.as_deref(), action) {
                results.push(Err(error));
            }
            results.extend(result.matching_acls.into_iter().map(|deleted| {
                check(deleted.error_code, deleted.error_message.as_deref(), action)?;
                let acl = NewAcl {
                    resource_type: deleted.resource_type,
                    resource_name: deleted.resource_name,
                    resource_pattern_type: deleted.pattern_type,
                    principal: deleted.principal,
                    host: deleted.host,
                    operation: deleted.operation,
                    permission_type: deleted.permission_type,
                };
                read_acl(controller, acl)
            }));
        }
        Ok(results)
    }

    /// Returns the quotas, sorted by entity. Those that Kafka holds for a host name are left out.
    pub fn list_quotas(&mut self) -> Result<Vec<(Entity, Rates)>> {
        let response = self.any_broker()?.call(&DescribeClientQuotasRequest::default())?;
        check(response.error_code, response.error_message.as_deref(), || {
            "list the quotas".to_owned()
        })?;
        let mut quotas = Vec::new();
        for DescribedQuotas { entity, values } in response.entries.into_iter().flatten() {
            let mut rates = Rates::default();
            for QuotaValue { key, value } in values {
                if let Some(kind) = QuotaKind::from_key(&key) {
                    rates.set(kind, Some(value));
                }
            }
            if let Ok(entity) = Entity::from_wire(&entity)
                && !rates.is_empty()
            {
                quotas.push((entity, rates));
            }
        }
        quotas.sort_by(|(a, _), (b, _)| a.cmp(b));
        Ok(quotas)
    }

    /// Sets each quota whose rate is `Some`, and removes each quota whose rate is `None`.
    pub fn alter_quotas(&mut self, entity: &Entity, changes: &[(QuotaKind, Option<f64>)]) -> Result<()> {
        let ops = changes.iter().map(|(kind, rate)| QuotaOperation {
            key: kind.key().to_owned(),
            value: rate.unwrap_or_default(),
            remove: rate.is_none(),
        });
        let entries = vec![QuotasToAlter {
            entity: entity.to_wire(),
            ops: ops.collect(),
        }];
        let controller = self.controller()?;
        let action = "change the quotas";
        let altered = controller
            .call(&AlterClientQuotasRequest {
                entries,
                validate_only: false,
            })?
            .entries
            .pop();
        let altered = altered.ok_or_else(|| missing_result(controller, action))?;
        check(altered.error_code, altered.error_message.as_deref(), || {
            action.to_owned()
        })
    }
}

/// Returns the error for a response that lacks the result of `action`.
fn missing_result(broker: &Connection, action: &str) -> super::ClientError {
    broker.protocol_error(format!("did not answer the request to {action}"))
}

/// Converts an ACL that `broker` described. An ACL with a code that this client does not know is an error.
fn read_acl(broker: &Connection, acl: NewAcl) -> Result<Acl> {
    Acl::from_wire(acl)
        .map_err(|error| broker.protocol_error(format!("has an ACL of a newer kind: {}", error.reason)))
}
