//! Decides the changes to the metadata that `raudal backup restore` asks for. Each step can be repeated, and none
//! replaces anything that the cluster has already.

use super::{Operation, Proposal, acls, quotas, users};
use crate::metadata::{
    CredentialChange, GroupOverrides, Image, Override, ProducerIdReservation, ProtocolVersion, QuotaChange,
    Restore, TopicRestore,
};
use crate::protocol::ids::{ProducerId, Uuid};
use crate::protocol::wire::{
    ApiError, ConfigChange, CreateTopicsRequest, ErrorCode, IncrementalAlterConfigsRequest, NewTopic,
    NewTopicConfig, QuotaOperation, ResourceToChange, api, config_operation, one_of, resource_type, structs,
};
use crate::security::acl::Acl;
use crate::security::quotas::{Entity, QuotaKind};

/// How many producer ids a restore leaves out. The old cluster went on handing out ids after the backup, and their
/// producers may still be running.
pub const SKIPPED_PRODUCER_IDS: i64 = 1 << 32;
/// Restored batches get this bit in their producer ids. A cluster hands out only ids without it.
pub const RESTORED_PRODUCER_BIT: i64 = 1 << 62;

api!(
    RestoreMetadata = 20_005, RestoreMetadataRequest => RestoreMetadataResponse,
    versions 0..=0, flexible 0, unthrottled
);
structs! {
    RestoreMetadataRequest { step: RestoreStep }
    RestoreMetadataResponse { error_code: ErrorCode, error_message: Option<String>, topic_id: Uuid }

    /// Makes the cluster hand out only producer ids far above `used_below`.
    SkipProducerIds { used_below: ProducerId }
    /// Sets the cluster-wide broker settings that the cluster has not set itself.
    AddSettings { settings: Vec<Override> }
    /// Gives their settings to those groups that have none.
    AddGroupSettings { groups: Vec<GroupOverrides> }
    /// Creates a topic that is closed to clients until [`FinishRestore`], or finds the one that an earlier attempt made.
    BeginRestore {
        name: String,
        partition_count: i32,
        replication_factor: i16,
        settings: Vec<Override>,
        restore: Restore,
    }
    /// The users, ACLs and quotas of a cluster. As a step, it adds those that the cluster lacks.
    Access { credentials: Vec<CredentialChange>, acls: Vec<Acl>, quotas: Vec<QuotaChange> }
    /// Opens restored topics to clients, all at once.
    FinishRestore { topic_ids: Vec<Uuid>, now_ms: i64 }
}

one_of!(RestoreStep, "step of a restore" {
    0 => SkipProducerIds,
    1 => AddSettings,
    2 => BeginRestore,
    3 => Access,
    4 => FinishRestore,
    5 => AddGroupSettings,
});

impl Operation for RestoreMetadataRequest {
    type Reply = RestoreMetadataResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> RestoreMetadataResponse {
        let mut topic_id = Uuid::NONE;
        let result = check_can_restore(&proposal.draft).and_then(|()| match self.step {
            RestoreStep::SkipProducerIds(step) => step.apply(proposal),
            RestoreStep::AddSettings(step) => step.apply(proposal),
            RestoreStep::AddGroupSettings(step) => step.apply(proposal),
            RestoreStep::BeginRestore(step) => step.apply(proposal).map(|id| topic_id = id),
            RestoreStep::Access(step) => step.apply(proposal),
            RestoreStep::FinishRestore(step) => step.apply(proposal),
        });
        let (error_code, error_message) = ApiError::parts(result.err());
        RestoreMetadataResponse {
            error_code,
            error_message,
            topic_id,
        }
    }
}

/// Fails unless every node knows the operation and the record of a restore.
pub fn check_can_restore(image: &Image) -> Result<(), ApiError> {
    if image.protocol_version >= ProtocolVersion::RESTORES {
        Ok(())
    } else {
        // The command retries after this code, so it can wait for the end of a rolling upgrade.
        Err(ErrorCode::REQUEST_TIMED_OUT.because("not every node has been upgraded and has run yet"))
    }
}

impl SkipProducerIds {
    fn apply(self, proposal: &mut Proposal<'_>) -> Result<(), ApiError> {
        let used_below = self.used_below.max(proposal.draft.next_producer_id);
        if used_below.0 > RESTORED_PRODUCER_BIT / 2 {
            return Err(
                ErrorCode::INVALID_REQUEST.because(format!("the producer id {used_below} is too high"))
            );
        }
        let next = ProducerId(used_below.0 + SKIPPED_PRODUCER_IDS);
        proposal.add(ProducerIdReservation { next });
        Ok(())
    }
}

impl AddSettings {
    fn apply(self, proposal: &mut Proposal<'_>) -> Result<(), ApiError> {
        let existing = proposal.draft.broker_overrides(None);
        let missing = (self.settings.into_iter()).filter(|setting| !existing.contains_key(&setting.name));
        set_settings(resource_type::BROKER, "", missing.collect(), proposal)
    }
}

impl AddGroupSettings {
    fn apply(self, proposal: &mut Proposal<'_>) -> Result<(), ApiError> {
        for GroupOverrides { group_id, settings } in self.groups {
            if proposal.draft.overrides_of_group(&group_id).is_empty() {
                set_settings(resource_type::GROUP, &group_id, settings, proposal).map_err(|error| {
                    error
                        .code
                        .because(format!("for group {group_id}, {}", error.reason))
                })?;
            }
        }
        Ok(())
    }
}

/// Sets the settings of one resource as IncrementalAlterConfigs does.
fn set_settings(
    resource_type: i8,
    resource_name: &str,
    settings: Vec<Override>,
    proposal: &mut Proposal<'_>,
) -> Result<(), ApiError> {
    let configs = settings.into_iter().map(|Override { name, value }| ConfigChange {
        name,
        config_operation: config_operation::SET,
        value: Some(value),
    });
    let resource = ResourceToChange {
        resource_type,
        resource_name: resource_name.to_owned(),
        configs: configs.collect(),
    };
    let request = IncrementalAlterConfigsRequest {
        resources: vec![resource],
        validate_only: false,
    };
    let altered = request.decide(proposal).responses.remove(0);
    to_result(altered.error_code, altered.error_message)
}

fn to_result(code: ErrorCode, reason: Option<String>) -> Result<(), ApiError> {
    match code {
        ErrorCode::NONE => Ok(()),
        _ => Err(code.because(reason.unwrap_or_default())),
    }
}

impl BeginRestore {
    fn apply(self, proposal: &mut Proposal<'_>) -> Result<Uuid, ApiError> {
        let restore = Restore {
            finished_ms: None,
            ..self.restore
        };
        if let Some(topic) = proposal.draft.topics.get(self.name.as_str())
            && topic.restore.as_ref() == Some(&restore)
        {
            return Ok(topic.id);
        }
        let configs = (self.settings.into_iter()).map(|Override { name, value }| NewTopicConfig {
            name,
            value: Some(value),
        });
        let topic = NewTopic {
            name: self.name,
            num_partitions: self.partition_count,
            replication_factor: self.replication_factor,
            assignments: Vec::new(),
            configs: configs.collect(),
        };
        let request = CreateTopicsRequest {
            topics: vec![topic],
            ..Default::default()
        };
        let created = request.decide(proposal).topics.remove(0);
        to_result(created.error_code, created.error_message)?;
        let id = created.topic_id;
        proposal.add(TopicRestore { id, restore });
        Ok(id)
    }
}

impl Access {
    fn apply(self, proposal: &mut Proposal<'_>) -> Result<(), ApiError> {
        // A user who exists keeps all of their credentials. Otherwise an old password could come back under another
        // mechanism.
        let existing_users = proposal.draft.users.clone();
        for change in self.credentials {
            if !existing_users.contains(&change.user) {
                users::add_stored(change, proposal)?;
            }
        }
        for acl in self.acls {
            acls::add(acl, proposal)?;
        }
        for QuotaChange { entity, rates } in self.quotas {
            let entity = Entity::from_wire(&entity.to_wire())?;
            let existing = proposal.draft.quotas.get(&entity);
            let missing = QuotaKind::ALL.into_iter().filter_map(|kind| {
                Some(QuotaOperation {
                    key: kind.key().to_owned(),
                    value: rates.get(kind).filter(|_| existing.get(kind).is_none())?,
                    remove: false,
                })
            });
            quotas::alter(&entity, &missing.collect::<Vec<_>>(), proposal)?;
        }
        Ok(())
    }
}

impl FinishRestore {
    fn apply(self, proposal: &mut Proposal<'_>) -> Result<(), ApiError> {
        if (self.topic_ids.iter()).any(|&id| proposal.draft.topic_by_id(id).is_none()) {
            return Err(ErrorCode::INVALID_REQUEST.because("a topic was deleted while it was being restored"));
        }
        for id in self.topic_ids {
            let restore = proposal
                .draft
                .topic_by_id(id)
                .and_then(|topic| topic.restore.clone());
            if let Some(mut restore) = restore.filter(Restore::is_unfinished) {
                restore.finished_ms = Some(self.now_ms);
                proposal.add(TopicRestore { id, restore });
            }
        }
        Ok(())
    }
}
