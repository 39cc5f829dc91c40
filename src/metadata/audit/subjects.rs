//! Describes a metadata change for the audit trail, by comparing what its records touch before and after it.
//!
//! So no operation describes itself, and none can forget to. A new kind of record does not compile until
//! [`Subject::of`] says what it touches.

use std::collections::{BTreeMap, BTreeSet};

use super::{Action, Change, FieldChange, Kind};
use crate::metadata::{Image, Node, Partition, Record, Topic};
use crate::protocol::ids::{NodeId, Uuid};
use crate::security::acl::Acl;
use crate::security::quotas::Entity;
use crate::security::sasl::scram::{Credential, Mechanism};

/// Something that a record changes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Subject<'a> {
    Cluster,
    Node(NodeId),
    Topic(Uuid),
    GroupSettings(&'a str),
    User(&'a str),
    Acl(&'a Acl),
    Quota(&'a Entity),
}

/// A subject's values in one image, by name.
type Fields = BTreeMap<String, String>;

/// Returns the changes that `records` have made in turning `before` into `after`.
pub fn changes_between(before: &Image, after: &Image, records: &[Record]) -> Vec<Change> {
    let subjects: BTreeSet<_> = records.iter().filter_map(Subject::of).collect();
    let mut changes = Vec::new();
    for subject in subjects {
        changes.extend(subject.change(before, after));
        if let Subject::Topic(id) = subject
            && let Some((old, new)) = before.topic_by_id(id).zip(after.topic_by_id(id))
        {
            changes.extend(partition_change(old, new));
        }
    }
    changes
}

impl<'a> Subject<'a> {
    /// Returns what a record changes, or `None` if it is only the cluster's own bookkeeping.
    fn of(record: &'a Record) -> Option<Self> {
        Some(match record {
            Record::ProducerIdReservation(_) => Self::Cluster,
            Record::BrokerOverrides(overrides) => overrides.node.map_or(Self::Cluster, Self::Node),
            Record::Node(node) => Self::Node(node.id),
            Record::NodeRemoval(removal) => Self::Node(removal.id),
            Record::TopicCreation(creation) => Self::Topic(creation.id),
            Record::TopicDeletion(deletion) => Self::Topic(deletion.id),
            Record::TopicOverrides(overrides) => Self::Topic(overrides.id),
            Record::TopicRestore(restore) => Self::Topic(restore.id),
            Record::PartitionChange(change) => Self::Topic(change.topic_id),
            Record::GroupOverrides(overrides) => Self::GroupSettings(&overrides.group_id),
            Record::CredentialChange(change) => Self::User(&change.user),
            Record::AclCreation(creation) => Self::Acl(&creation.acl),
            Record::AclDeletion(deletion) => Self::Acl(&deletion.acl),
            Record::QuotaChange(change) => Self::Quota(&change.entity),
            Record::Founding(_)
            | Record::ControllerChange(_)
            | Record::ProtocolUpgrade(_)
            | Record::DecoyKey(_)
            | Record::RemoteDeletion(_)
            | Record::StoreGeneration(_)
            | Record::AuditEntry(_) => return None,
        })
    }

    /// Returns how the subject differs between the images, if it does.
    fn change(&self, before: &Image, after: &Image) -> Option<Change> {
        let [old, new] = [before, after].map(|image| self.fields(image, before));
        let (action, image) = match (&old, &new) {
            (None, _) => (Action::Create, after),
            (_, None) => (Action::Delete, before),
            _ => (Action::Alter, after),
        };
        let [old, new] = [old, new].map(Option::unwrap_or_default);
        let names: BTreeSet<_> = old.keys().chain(new.keys()).collect();
        let fields = names
            .into_iter()
            .filter(|&name| old.get(name) != new.get(name))
            .map(|name| FieldChange::new(name, old.get(name), new.get(name)));
        let (kind, name) = self.name(image)?;
        Change::new(kind, name, action).with_fields(fields).unless_empty()
    }

    fn name(&self, image: &Image) -> Option<(Kind, String)> {
        Some(match self {
            Self::Cluster => (Kind::Cluster, String::new()),
            Self::Node(id) => (Kind::Node, id.to_string()),
            Self::Topic(id) => (Kind::Topic, image.topic_by_id(*id)?.name.to_string()),
            Self::GroupSettings(id) => (Kind::Group, (*id).to_owned()),
            Self::User(name) => (Kind::User, (*name).to_owned()),
            Self::Acl(acl) => (Kind::Acl, acl.name.clone()),
            Self::Quota(entity) => {
                let parts = entity.to_wire().into_iter().map(|part| {
                    let name = part.entity_name.as_deref().unwrap_or("<default>");
                    format!("{}={name}", part.entity_type)
                });
                (Kind::Quota, Vec::from_iter(parts).join(","))
            }
        })
    }

    /// Returns the subject's values in `image`, or `None` if it does not exist there. `before` is the earlier image.
    fn fields(&self, image: &Image, before: &Image) -> Option<Fields> {
        let fields = match self {
            Self::Cluster => {
                let mut fields = image.broker_overrides(None).clone();
                fields.insert("next producer id".into(), image.next_producer_id.to_string());
                fields
            }
            Self::Node(id) => {
                let mut fields = node_fields(image.nodes.get(id)?);
                fields.extend(image.broker_overrides(Some(*id)).clone());
                fields
            }
            Self::Topic(id) => topic_fields(image.topic_by_id(*id)?),
            // A group without settings may well exist, so its first setting is not its creation.
            Self::GroupSettings(id) => return Some(image.overrides_of_group(id).clone()),
            Self::User(name) => user_fields(name, image, before),
            Self::Acl(acl) => image.acls.contains(acl).then(|| acl_fields(acl))?,
            Self::Quota(entity) => {
                let rates = image.quotas.get(entity);
                let field = |kind| Some((kind, rates.get(kind)?));
                let fields = rates.kinds().filter_map(field);
                Fields::from_iter(fields.map(|(kind, rate)| (kind.key().to_owned(), rate.to_string())))
            }
        };
        (!fields.is_empty()).then_some(fields)
    }
}

fn fields_from<const N: usize>(pairs: [(&str, String); N]) -> Fields {
    pairs.map(|(name, value)| (name.to_owned(), value)).into()
}

fn node_fields(node: &Node) -> Fields {
    // Every field is named, so that a new one cannot be left out by accident. No operator's request changes the ignored
    // ones.
    let Node {
        rack,
        shards,
        is_cordoned,
        is_fenced: _,
        peer_count: _,
        id: _,
        epoch: _,
        directory_id: _,
        cluster_address: _,
        has_stopped: _,
        listeners: _,
        syncs_always: _,
        run: _,
        lease_from_index: _,
        is_lease_revoked: _,
        has_default_rack: _,
        has_object_store: _,
        controller_settings: _,
    } = node;
    let mut fields = fields_from([("rack", rack.clone()), ("cordoned", is_cordoned.to_string())]);
    fields.extend((shards.first()).map(|address| ("address".to_owned(), address.to_string())));
    fields
}

fn topic_fields(topic: &Topic) -> Fields {
    let mut fields = fields_from([
        ("id", topic.id.to_string()),
        ("partitions", topic.partitions.len().to_string()),
    ]);
    let factors = topic.partitions.iter().map(|it| it.target_replicas().count());
    fields.extend((factors.min()).map(|factor| ("replication factor".to_owned(), factor.to_string())));
    if let Some(restore) = &topic.restore {
        let state = if restore.is_unfinished() {
            "begun"
        } else {
            "finished"
        };
        fields.insert("backup".into(), restore.backup_id.clone());
        fields.insert("restore".into(), state.into());
    }
    fields.extend(topic.overrides.clone());
    fields
}

/// Says for which mechanisms a user has a password, and whether that is another than in `before`. Of a credential, only
/// the number of iterations is no secret.
fn user_fields(name: &str, image: &Image, before: &Image) -> Fields {
    let field = |&mechanism: &Mechanism| {
        let credential: &Credential = image.users.credential(name, mechanism)?;
        let earlier = before.users.credential(name, mechanism);
        let password = match earlier.is_some_and(|earlier| earlier != credential) {
            true => "new password",
            false => "password",
        };
        let value = format!("{password}, {} iterations", credential.iterations);
        Some((mechanism.name().to_owned(), value))
    };
    Mechanism::ALL.iter().filter_map(field).collect()
}

fn acl_fields(acl: &Acl) -> Fields {
    fields_from([
        ("resource type", acl.resource_type.to_string()),
        ("pattern type", acl.pattern_type.to_string()),
        ("principal", acl.principal.clone()),
        ("host", acl.host.clone()),
        ("operation", acl.operation.to_string()),
        ("permission", acl.permission.to_string()),
    ])
}

/// Returns the changes to the replicas and the leaders of the partitions that the topic had already.
fn partition_change(before: &Topic, after: &Topic) -> Option<Change> {
    let mut action = Action::Elect;
    let mut fields = Vec::new();
    for index in after.partitions.differences_from(&before.partitions) {
        let Some((old, new)) = before.partition(index).zip(after.partition(index)) else {
            continue;
        };
        if !old.target_replicas().eq(new.target_replicas()) {
            action = Action::Reassign;
        }
        for ((name, old), (_, new)) in partition_fields(old).into_iter().zip(partition_fields(new)) {
            if old != new {
                fields.push(FieldChange::new(format!("partition {index} {name}"), old, new));
            }
        }
    }
    let change = Change::new(Kind::Topic, &after.name, action);
    change.with_fields(fields).unless_empty()
}

/// Returns what an operator can change in a partition. A reassignment or a handover counts from its start, because that
/// is when somebody asks for it.
fn partition_fields(partition: &Partition) -> [(&'static str, Option<String>); 3] {
    let replicas = partition.target_replicas().map(|it| it.broker().to_string());
    let leaders = match partition.successors.is_empty() {
        true => Vec::from_iter(partition.has_leader().then(|| partition.leader_broker())),
        false => partition.brokers_on(&partition.successors),
    };
    let leaders = Vec::from_iter(leaders.iter().map(ToString::to_string)).join(" or ");
    let unclean_election = (partition.unclean_election)
        .map(|it| format!("leader epoch {}, offsets from {}", it.epoch, it.resume_at));
    [
        ("replicas", Some(Vec::from_iter(replicas).join(","))),
        ("leader", Some(leaders).filter(|leaders| !leaders.is_empty())),
        ("unclean election", unclean_election),
    ]
}
