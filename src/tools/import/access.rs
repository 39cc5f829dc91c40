//! Imports Kafka's SCRAM users, ACLs and quotas.
//!
//! ACLs and quotas go through the controller's own operations, so that they meet the same checks and limits as new
//! ones.

use std::collections::{BTreeMap, BTreeSet};

use super::{ImportError, Report};
use crate::config::NodeConfig;
use crate::metadata::controller::{Operation, Proposal};
use crate::metadata::{CredentialChange, Image, ProtocolVersion, Record};
use crate::protocol::ids::Uuid;
use crate::protocol::wire::{
    AlterClientQuotasRequest, CreateAclsRequest, DecodeError, EntityPart, NewAcl, QuotaOperation,
    QuotasToAlter, Reader, Secret, structs,
};
use crate::security::sasl::scram::{Credential, ITERATIONS, Mechanism};
use crate::security::users::{MAX_SALT_BYTES, MAX_USER_NAME_BYTES, MAX_USERS};

structs! {
    KafkaCredential { salt: Secret, stored_key: Secret, server_key: Secret, iterations: u32 }
    KafkaQuota { entity: Vec<EntityPart>, key: String, value: f64, is_removed: bool }
}

/// The entity that a quota applies to, as a name for each entity type. A name of `None` stands for the default.
type QuotaEntity = BTreeMap<String, Option<String>>;

/// The users, ACLs and quotas in Kafka's metadata. The methods that take a reader each apply one of Kafka's records.
#[derive(Clone, Default)]
pub struct Access {
    /// The SCRAM credentials, by user name and mechanism code.
    credentials: BTreeMap<(String, i8), KafkaCredential>,
    acls: BTreeMap<Uuid, NewAcl>,
    /// The quota values, by entity and quota key.
    quotas: BTreeMap<(QuotaEntity, String), f64>,
}

type DecodeResult = Result<(), DecodeError>;

impl Access {
    pub fn put_credential(&mut self, reader: &mut Reader<'_>) -> DecodeResult {
        let user = reader.value()?;
        let mechanism_code = reader.value()?;
        let credential = reader.value()?;
        self.credentials.insert((user, mechanism_code), credential);
        Ok(())
    }

    pub fn remove_credential(&mut self, reader: &mut Reader<'_>) -> DecodeResult {
        let user = reader.value()?;
        let mechanism_code = reader.value()?;
        self.credentials.remove(&(user, mechanism_code));
        Ok(())
    }

    /// Adds an ACL. After its id, Kafka's record has the same fields as an ACL in a CreateAcls request.
    pub fn put_acl(&mut self, reader: &mut Reader<'_>) -> DecodeResult {
        let id = reader.value()?;
        let acl = reader.value()?;
        self.acls.insert(id, acl);
        Ok(())
    }

    pub fn remove_acl(&mut self, reader: &mut Reader<'_>) -> DecodeResult {
        self.acls.remove(&reader.value()?);
        Ok(())
    }

    pub fn change_quota(&mut self, reader: &mut Reader<'_>) -> DecodeResult {
        let KafkaQuota {
            entity,
            key,
            value,
            is_removed,
        } = reader.value()?;
        let entity = entity
            .into_iter()
            .map(|part| (part.entity_type, part.entity_name))
            .collect();
        match is_removed {
            true => self.quotas.remove(&(entity, key)),
            false => self.quotas.insert((entity, key), value),
        };
        Ok(())
    }

    /// Returns Raudal's metadata records for the ACLs, users and quotas.
    pub fn records(&self, report: &mut Report) -> Result<Vec<Record>, ImportError> {
        let config = NodeConfig::default();
        let mut random = || fastrand::u64(..);
        let mut proposal = Proposal::new(&Image::default(), &config, &mut random);
        self.add_acls(&mut proposal, report)?;
        self.add_users(&mut proposal, report)?;
        Ok([proposal.into_records(), self.quota_records(&config, report)].concat())
    }

    /// Adds every ACL, and fails the import if one is refused. Leaving out a DENY rule would allow more than Kafka did.
    /// So would leaving out a resource's only ACL, if `allow.everyone.if.no.acl.found` is set.
    fn add_acls(&self, proposal: &mut Proposal<'_>, report: &mut Report) -> Result<(), ImportError> {
        for acl in self.acls.values() {
            let created = CreateAclsRequest {
                creations: vec![acl.clone()],
            }
            .decide(proposal);
            if let Some(reason) = created
                .results
                .into_iter()
                .find_map(|result| result.error_message)
            {
                let NewAcl {
                    principal,
                    resource_name,
                    ..
                } = acl;
                return Err(ImportError::Refused(format!(
                    "the ACL of {principal} on {resource_name} cannot be imported, since {reason}; remove or replace it in Kafka"
                )));
            }
            report.totals.acls += 1;
        }
        Ok(())
    }

    fn add_users(&self, proposal: &mut Proposal<'_>, report: &mut Report) -> Result<(), ImportError> {
        let mut users = BTreeSet::new();
        for ((user, code), stored) in &self.credentials {
            let mechanism = Mechanism::from_code(*code).filter(|mechanism| stored.is_usable(*mechanism));
            let Some(mechanism) = mechanism.filter(|_| (1..=MAX_USER_NAME_BYTES).contains(&user.len()))
            else {
                report.warn(
                    "left out SCRAM credentials whose name, mechanism or hash Raudal cannot take",
                    user,
                );
                continue;
            };
            let KafkaCredential {
                salt,
                stored_key,
                server_key,
                iterations,
            } = stored.clone();
            let credential = Some(Credential {
                salt,
                iterations,
                stored_key,
                server_key,
            });
            proposal.add(CredentialChange {
                user: user.clone(),
                mechanism,
                credential,
            });
            users.insert(user);
            if users.len() > MAX_USERS {
                return Err(ImportError::Refused(format!(
                    "Kafka has more than the {MAX_USERS} users that a cluster can hold; delete unused ones in Kafka"
                )));
            }
        }
        report.totals.users = users.len() as u64;
        Ok(())
    }

    fn quota_records(&self, config: &NodeConfig, report: &mut Report) -> Vec<Record> {
        let mut image = Image::default();
        image.protocol_version = ProtocolVersion::NEWEST;
        let mut random = || fastrand::u64(..);
        let mut proposal = Proposal::new(&image, config, &mut random);
        self.add_quotas(&mut proposal, report);
        let mut records = proposal.into_records();
        // The proposal also holds a decoy key, which must come from the controller's secure random numbers instead.
        records.retain(|record| matches!(record, Record::QuotaChange(_)));
        records
    }

    fn add_quotas(&self, proposal: &mut Proposal<'_>, report: &mut Report) {
        for ((parts, key), &value) in &self.quotas {
            let entity = parts
                .clone()
                .into_iter()
                .map(|(entity_type, entity_name)| EntityPart {
                    entity_type,
                    entity_name,
                });
            let ops = vec![QuotaOperation {
                key: key.clone(),
                value,
                remove: false,
            }];
            let entries = vec![QuotasToAlter {
                entity: entity.collect(),
                ops,
            }];
            let altered = AlterClientQuotasRequest {
                entries,
                validate_only: false,
            }
            .decide(proposal);
            match altered.entries.into_iter().find_map(|entry| entry.error_message) {
                Some(reason) => report.warn(format!("left out a quota, since {reason}"), describe(parts)),
                None => report.totals.quotas += 1,
            }
        }
    }
}

impl KafkaCredential {
    /// Returns whether the iterations, the salt and the keys are within what Raudal accepts for the mechanism.
    fn is_usable(&self, mechanism: Mechanism) -> bool {
        ITERATIONS.contains(&self.iterations)
            && (1..=MAX_SALT_BYTES).contains(&self.salt.0.len())
            && [&self.stored_key, &self.server_key]
                .iter()
                .all(|key| key.0.len() == mechanism.hash_bytes())
    }
}

fn describe(entity: &QuotaEntity) -> String {
    let parts = entity
        .iter()
        .map(|(kind, name)| format!("{kind} {}", name.as_deref().unwrap_or("<default>")));
    Vec::from_iter(parts).join(" and ")
}
