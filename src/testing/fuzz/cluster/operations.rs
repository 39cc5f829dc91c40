//! Fuzzes the operations that nodes forward to the controller. Each part of an input is the kind and the body of one
//! encoded operation.

use std::sync::LazyLock;

use bytes::Bytes;

use crate::config::{Address, NodeConfig};
use crate::metadata::controller::*;
use crate::metadata::{Image, LogEnd, Node, NodeInEpoch, OFFSETS_TOPIC, Record};
use crate::protocol::ids::{BrokerId, NodeEpoch, NodeId};
use crate::protocol::wire::sample::{Sample, Source};
use crate::protocol::wire::*;
use crate::storage::stored;

const TOPIC: &str = "t";

static CONFIG: LazyLock<NodeConfig> = LazyLock::new(|| {
    let peers = (1..=3).map(|id| (NodeId(id), Address::default())).collect();
    let mut config = NodeConfig {
        peers,
        ..NodeConfig::default()
    };
    config.settings.max_partitions = 64;
    config.apply_cluster_defaults();
    config
});

/// The metadata that every input starts from, with three nodes and one topic.
static START: LazyLock<Image> = LazyLock::new(|| {
    let mut image = Image::default();
    for envelope in (1..=3)
        .map(|id| registration(id, 1).envelope())
        .chain([creation(TOPIC).envelope()])
    {
        decide(&mut image, |proposal| envelope.decide(proposal)).expect("it is our own");
    }
    image
});

/// Runs an operation and replays its records into `image`. The records are encoded and decoded on the way, as they are
/// when they pass through the metadata log.
fn decide<T>(image: &mut Image, operation: impl FnOnce(&mut Proposal<'_>) -> T) -> T {
    let mut generator = fastrand::Rng::with_seed(image.topics.len() as u64);
    let mut random = || generator.u64(..);
    let mut entry = Vec::new();
    let mut proposal = Proposal::new(image, &CONFIG, &mut random);
    let reply = operation(&mut proposal);
    stored::encode(&proposal.into_records(), &mut entry);
    let records: Vec<Record> = stored::decode(&entry).expect("an entry decodes");
    records
        .iter()
        .for_each(|record| image.replay(record).expect("an entry replays"));
    reply
}

/// Runs the operations of one input. Then fences a node, and checks that a snapshot of the metadata restores the same
/// image.
pub fn run<'a>(mut envelopes: impl Iterator<Item = &'a [u8]>) -> bool {
    let mut image = START.clone();
    let are_accepted = envelopes.all(|bytes| {
        let Some((&kind, body)) = bytes.split_first() else {
            return false;
        };
        decide(&mut image, |proposal| {
            Envelope {
                kind,
                body: Bytes::copy_from_slice(body),
                origin: Some(Default::default()),
            }
            .decide(proposal)
            .is_ok()
        })
    });
    decide(&mut image, |proposal| {
        proposal.set_fenced(NodeId(2), true);
        proposal.run_periodic_maintenance();
    });
    let mut restored = Image::default();
    image
        .snapshot_records()
        .iter()
        .for_each(|record| restored.replay(record).expect("a snapshot replays"));
    assert!(restored == image, "a snapshot gives the image back");
    are_accepted
}

fn registration(id: u16, epoch: u64) -> RegisterNode {
    let epoch = NodeEpoch(epoch);
    let rack = id.to_string();
    let shards = vec![Address::default(); 2];
    RegisterNode {
        node: Node {
            id: NodeId(id),
            rack,
            shards,
            epoch,
            ..Node::default()
        },
        clean_epoch: NodeEpoch(1),
    }
}

fn creation(name: &str) -> CreateTopicsRequest {
    let configs = vec![NewTopicConfig {
        name: "retention.ms".into(),
        value: Some("1000".into()),
    }];
    let topic = NewTopic {
        name: name.into(),
        num_partitions: 2,
        replication_factor: 2,
        configs,
        assignments: vec![],
    };
    CreateTopicsRequest {
        topics: vec![topic],
        ..Default::default()
    }
}

fn sampled<O: WireOperation + Sample>() -> Envelope {
    Source::new(O::KIND.into(), O::VERSION).draw::<O>().envelope()
}

/// Returns a report from the leader of the topic's first partition, which shrinks the ISR to that leader.
fn isr_report() -> Envelope {
    let topic = &START.topics[TOPIC];
    let partition = &topic.partitions[0];
    let sender = NodeInEpoch {
        id: topic.partitions[0].leader,
        epoch: NodeEpoch(1),
    };
    let report = ReplicaReport {
        topic_id: topic.id,
        leader_epoch: partition.leader_epoch,
        partition_epoch: partition.partition_epoch,
        new_isr: Some(vec![sender]),
        log_end: Some(LogEnd::default()),
        ..ReplicaReport::default()
    };
    ReportReplicas {
        sender,
        reports: vec![report],
    }
    .envelope()
}

fn reassignment() -> Envelope {
    let replicas = Some(vec![BrokerId(1003), BrokerId(2), BrokerId(1)]);
    let partitions = vec![PartitionToReassign {
        partition_index: 0,
        replicas,
    }];
    let topics = vec![TopicToReassign {
        name: TOPIC.into(),
        partitions,
    }];
    AlterPartitionReassignmentsRequest {
        topics,
        ..Default::default()
    }
    .envelope()
}

/// Returns operations that create a second topic, add a partition to the first, and delete the first.
fn topic_changes() -> Vec<Envelope> {
    let mut growth = CreatePartitionsRequest::default();
    growth.topics.push(Default::default());
    growth.topics[0].name = TOPIC.into();
    growth.topics[0].count = 3;
    let mut deletion = DeleteTopicsRequest::default();
    deletion.topics.push(Default::default());
    deletion.topics[0].name = Some(TOPIC.into());
    vec![creation("u").envelope(), growth.envelope(), deletion.envelope()]
}

fn config_change() -> Envelope {
    let mut alteration = IncrementalAlterConfigsRequest {
        resources: vec![Default::default()],
        ..Default::default()
    };
    let resource = &mut alteration.resources[0];
    resource.resource_type = 2;
    resource.resource_name = TOPIC.into();
    resource.configs = vec![Default::default()];
    resource.configs[0].name = "min.insync.replicas".into();
    resource.configs[0].value = Some("1".into());
    alteration.envelope()
}

/// Returns operations that create an ACL and then delete every ACL.
fn acl_changes() -> Vec<Envelope> {
    let resource_name = TOPIC.into();
    let principal = "User:a".into();
    let host = "10.0.0.0/8".into();
    let acl = NewAcl {
        resource_type: 2,
        resource_name,
        resource_pattern_type: 4,
        principal,
        host,
        operation: 3,
        permission_type: 3,
    };
    let any = AclFilter {
        resource_type_filter: 1,
        pattern_type_filter: 1,
        operation: 1,
        permission_type: 1,
        ..Default::default()
    };
    vec![
        CreateAclsRequest { creations: vec![acl] }.envelope(),
        DeleteAclsRequest { filters: vec![any] }.envelope(),
    ]
}

/// Returns operations that give a user a quota and a SCRAM credential.
fn user_changes() -> Vec<Envelope> {
    let entity = vec![EntityPart {
        entity_type: "user".into(),
        entity_name: Some("a".into()),
    }];
    let ops = vec![QuotaOperation {
        key: "producer_byte_rate".into(),
        value: 1024.0,
        remove: false,
    }];
    let quotas = AlterClientQuotasRequest {
        entries: vec![QuotasToAlter { entity, ops }],
        validate_only: false,
    };
    let name = "a".into();
    let salt = Bytes::from(vec![1; 16]);
    let salted_password = Secret(vec![2; 32]);
    let upsertions = vec![CredentialUpsertion {
        name,
        mechanism: 1,
        iterations: 4096,
        salt,
        salted_password,
    }];
    let user = AlterUserScramCredentialsRequest {
        deletions: vec![],
        upsertions,
    };
    vec![quotas.envelope(), user.envelope()]
}

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let stop = |id| {
        StopNode {
            id: NodeId(id),
            epoch: NodeEpoch(1),
            ..StopNode::default()
        }
        .envelope()
    };
    let unregistration = UnregisterBrokerRequest {
        broker_id: BrokerId(1),
        is_forced: true,
    }
    .envelope();
    let election = |election_type| {
        ElectLeadersRequest {
            election_type,
            ..Default::default()
        }
        .envelope()
    };
    let sequences = [
        acl_changes(),
        user_changes(),
        vec![stop(1), registration(1, 2).envelope(), election(0)],
        vec![isr_report(), stop(1), stop(2), election(1), unregistration],
        vec![reassignment(), isr_report()],
        topic_changes(),
        vec![config_change()],
        vec![
            CreateInternalTopic {
                name: OFFSETS_TOPIC.into(),
            }
            .envelope(),
            ReserveProducerIds {}.envelope(),
        ],
    ];
    let samples = [
        sampled::<CreateTopicsRequest>(),
        sampled::<CreatePartitionsRequest>(),
        sampled::<AlterConfigsRequest>(),
        sampled::<ElectLeadersRequest>(),
        sampled::<DescribeQuorumRequest>(),
    ];
    let bytes = |Envelope { kind, body, .. }| [vec![kind], body.to_vec()].concat();
    let all = sequences
        .into_iter()
        .chain(samples.map(|envelope| vec![envelope]));
    all.map(|sequence| sequence.into_iter().map(bytes).collect())
        .collect()
}
