//! Every advertised API, in every version: refused before a login, and without each ACL that it needs.

use std::collections::BTreeSet;
use std::fmt::Debug;

use raudal::protocol::ids::BrokerId;
use raudal::protocol::wire::*;
use raudal::security::acl::Operation::*;
use raudal::security::acl::{CLUSTER_NAME, Operation, ResourceType};

use crate::support::*;

type Need<'a> = (Operation, ResourceType, &'a str);

/// The APIs that a client may call before it has logged in.
const OPEN: [&str; 3] = ["ApiVersions", "SaslHandshake", "SaslAuthenticate"];
const TOPIC_OPERATIONS: [Operation; 8] = [
    Read,
    Write,
    Create,
    Delete,
    Alter,
    Describe,
    DescribeConfigs,
    AlterConfigs,
];

struct Table {
    node: Node,
    admin: Connection,
    alice: Connection,
    covered: BTreeSet<&'static str>,
}

impl Table {
    fn grant(&mut self, needs: &[Need]) {
        self.admin.set_acls(needs.iter().map(|need| acl("alice", *need)));
    }

    /// Sends the request in each version, and returns the responses as text.
    fn replies<R: Request<Response: Debug>>(&mut self, request: &R, records: &[&[u8]]) -> Vec<String> {
        let mut call = |version| {
            self.alice.send(version, request, records);
            format!("{} v{version}: {:?}", R::NAME, self.alice.receive::<R>())
        };
        R::VERSIONS.map(&mut call).collect()
    }

    fn check_login<R: Request>(&mut self, request: &R, records: &[&[u8]]) {
        self.covered.insert(R::NAME);
        for version in [*R::VERSIONS.start(), newest::<R>()] {
            let mut unauthenticated = self.node.connect_without_login();
            unauthenticated.send(version, request, records);
            unauthenticated.assert_closed(R::NAME);
        }
    }

    fn row<R: Request<Response: Debug>>(&mut self, request: R, needs: &[Need]) {
        self.row_with(request, &[], needs);
    }

    fn row_with<R: Request<Response: Debug>>(&mut self, request: R, records: &[&[u8]], needs: &[Need]) {
        self.check_login(&request, records);
        for missing @ &(operation, kind, name) in needs {
            // Allowing another operation on the resource must not help, unless it implies this one. Nor must allowing
            // this operation on another resource.
            let implies = |other: Operation| match operation {
                Describe => [Describe, Read, Write, Delete, Alter].contains(&other),
                DescribeConfigs => [DescribeConfigs, AlterConfigs].contains(&other),
                _ => other == operation,
            };
            let useless = TOPIC_OPERATIONS
                .into_iter()
                .filter(|other| !implies(*other))
                .map(|other| (other, kind, name));
            let elsewhere = (kind != ResourceType::Cluster).then_some((operation, kind, "other"));
            let others = needs.iter().filter(|need| *need != missing).copied();
            self.grant(&others.chain(useless).chain(elsewhere).collect::<Vec<_>>());
            // Version 0 of FindCoordinator has no key type.
            let first = usize::from(R::KEY == FindCoordinatorRequest::KEY && kind != ResourceType::Group);
            for reply in self.replies(&request, records).into_iter().skip(first) {
                let has_no_code = reply.contains("DescribeLogDirs v") && reply.contains("NONE, results: []");
                assert!(
                    reply.contains(&format!("{kind}_AUTHORIZATION_FAILED")) || has_no_code,
                    "without {missing:?}, {reply}"
                );
            }
        }
        self.grant(needs);
        let replies = self.replies(&request, records);
        for reply in replies
            .iter()
            .skip(usize::from(R::KEY == FindCoordinatorRequest::KEY))
        {
            let rest = reply.replace("topic_config_error_code: TOPIC_AUTHORIZATION_FAILED", "");
            assert!(!rest.contains("AUTHORIZATION_FAILED"), "with {needs:?}, {reply}");
        }
    }

    /// Checks an API that anyone may call, and whose response includes `shown` only for a client with the ACL `need`.
    fn listing<R: Request<Response: Debug>>(&mut self, request: R, need: Need, shown: &str) {
        self.check_login(&request, &[]);
        self.grant(&[]);
        self.replies(&request, &[])
            .iter()
            .for_each(|reply| assert!(!reply.contains(shown), "{reply}"));
        self.grant(&[need]);
        let reply = self.replies(&request, &[]).pop().unwrap();
        assert!(reply.contains(shown), "{reply}");
    }

    fn topics(&mut self, topic: &Topic) {
        let on = |operation| [(operation, ResourceType::Topic, topic.name.as_str())];
        let name = || topic.name.clone();
        let partition = self.node.partition(topic, 0);
        let batch = batch(&["a"]);
        self.row_with(topic.produce_request(1, &[(0, &batch)]), &[&batch], &on(Write));
        self.row(partition.fetch_request(0), &on(Read));
        self.row(partition.list_request(special_timestamp::LATEST), &on(Describe));
        self.row(partition.epoch_request(0), &on(Describe));
        self.row(metadata_request(&topic.name, true), &on(Describe));
        let topics = vec![TopicToDescribe { name: name() }];
        self.row(
            DescribeTopicPartitionsRequest {
                topics,
                ..Default::default()
            },
            &on(Describe),
        );
        let topics = vec![ProducersWanted {
            name: name(),
            partition_indexes: vec![0],
        }];
        self.row(DescribeProducersRequest { topics }, &on(Read));
        let topics = vec![TopicToTrim {
            name: name(),
            partitions: vec![PartitionToTrim::default()],
        }];
        self.row(
            DeleteRecordsRequest {
                topics,
                timeout_ms: 1000,
            },
            &on(Delete),
        );
        let topics = vec![TopicToGrow {
            name: name(),
            count: 2,
            assignments: None,
        }];
        self.row(
            CreatePartitionsRequest {
                topics,
                ..Default::default()
            },
            &on(Alter),
        );
        self.row(
            crate::configs::request(resource_type::TOPIC, &topic.name, None),
            &on(DescribeConfigs),
        );
        self.row(
            change_request((resource_type::TOPIC, &topic.name), &[]),
            &on(AlterConfigs),
        );
        let resources = vec![ResourceToReplace {
            resource_type: resource_type::TOPIC,
            resource_name: name(),
            configs: vec![],
        }];
        self.row(
            AlterConfigsRequest {
                resources,
                validate_only: false,
            },
            &on(AlterConfigs),
        );

        let new = new_topic(1, &[]);
        let kind = ResourceType::Topic;
        self.row(
            CreateTopicsRequest {
                topics: vec![new.clone()],
                ..Default::default()
            },
            &[(Create, kind, &new.name)],
        );
        let topics = vec![TopicToDelete {
            name: Some(new.name.clone()),
            ..Default::default()
        }];
        self.row(
            DeleteTopicsRequest {
                topics,
                topic_names: vec![new.name.clone()],
                timeout_ms: 0,
            },
            &[(Delete, kind, &new.name)],
        );
    }

    fn groups(&mut self, topic: &Topic, group: &mut Group) {
        let id = group.id.clone();
        let on_topic = |operation| (operation, ResourceType::Topic, topic.name.as_str());
        let on = |operation| (operation, ResourceType::Group, id.as_str());
        let group_id = || id.clone();
        self.row(
            FindCoordinatorRequest {
                key: group_id(),
                key_type: 0,
                coordinator_keys: vec![group_id()],
            },
            &[on(Describe)],
        );
        self.row(
            group.commit_request(topic, &[(0, 1)]),
            &[on(Read), on_topic(Read)],
        );
        self.row(
            group.fetch_request(Some((topic, &[0]))),
            &[on(Describe), on_topic(Describe)],
        );
        self.listing(ListGroupsRequest::default(), on(Describe), &id);
        self.row(
            crate::configs::request(resource_type::GROUP, &id, None),
            &[on(DescribeConfigs)],
        );
        self.row(
            change_request((resource_type::GROUP, &id), &[]),
            &[on(AlterConfigs)],
        );
        self.row(
            JoinGroupRequest {
                group_id: group_id(),
                ..Default::default()
            },
            &[on(Read)],
        );
        self.row(
            SyncGroupRequest {
                group_id: group_id(),
                ..Default::default()
            },
            &[on(Read)],
        );
        self.row(
            HeartbeatRequest {
                group_id: group_id(),
                ..Default::default()
            },
            &[on(Read)],
        );
        self.row(
            LeaveGroupRequest {
                group_id: group_id(),
                ..Default::default()
            },
            &[on(Read)],
        );
        let subscribed_topic_names = Some(vec![topic.name.clone()]);
        let heartbeat = ConsumerGroupHeartbeatRequest {
            group_id: group_id(),
            subscribed_topic_names,
            ..Default::default()
        };
        self.row(heartbeat, &[on(Read), on_topic(Describe)]);
        self.row(
            DescribeGroupsRequest {
                groups: vec![group_id()],
                ..Default::default()
            },
            &[on(Describe)],
        );
        let mut member = group.consumer(&[topic]).joined();
        let described = ConsumerGroupDescribeRequest {
            group_ids: vec![group_id()],
            ..Default::default()
        };
        self.row(described, &[on(Describe), on_topic(Describe)]);
        member.leave(special_epoch::LEAVE);
        let topics = vec![OffsetDeleteTopic {
            name: topic.name.clone(),
            partitions: vec![Default::default()],
        }];
        self.row(
            OffsetDeleteRequest {
                group_id: group_id(),
                topics,
            },
            &[on(Delete), on_topic(Read)],
        );
        self.row(
            DeleteGroupsRequest {
                groups_names: vec![group_id()],
            },
            &[on(Delete)],
        );
    }

    fn share_groups(&mut self, topic: &Topic) {
        let group = self.node.group_named("workers");
        let on_topic = |operation| (operation, ResourceType::Topic, topic.name.as_str());
        let on = |operation| (operation, ResourceType::Group, "workers");
        self.row(group.share_member(&[topic]).request, &[on(Read), on_topic(Read)]);
        let described = ShareGroupDescribeRequest {
            group_ids: vec![group.id.clone()],
            ..Default::default()
        };
        self.row(described, &[on(Describe), on_topic(Describe)]);
        let offsets_of = |topics| DescribeShareGroupOffsetsRequest {
            groups: vec![ShareGroupToDescribe {
                group_id: group.id.clone(),
                topics,
            }],
        };
        let named = vec![ShareTopicToDescribe {
            topic_name: topic.name.clone(),
            partitions: vec![0],
        }];
        self.row(offsets_of(Some(named)), &[on(Describe), on_topic(Describe)]);
        for (needs, is_listed) in [
            (&[on(Describe)][..], false),
            (&[on(Describe), on_topic(Describe)], true),
        ] {
            self.grant(needs);
            let all = self.alice.call(&offsets_of(None));
            assert_eq!(!all.groups[0].topics.is_empty(), is_listed);
        }

        let consumer = group.share_consumer(self.node.partition(topic, 0));
        self.row(consumer.request.clone(), &[on(Read), on_topic(Read)]);
        let mut acknowledgement = consumer.acknowledge_request(&[(0, 0, acknowledge_type::ACCEPT)]);
        self.row(acknowledgement.clone(), &[on(Read)]);
        // The topic's ACL is checked only for a request that has the session's next epoch.
        acknowledgement.share_session_epoch = 1;
        self.grant(&[on(Read)]);
        let refused = &self.alice.call(&acknowledgement).responses[0].partitions[0];
        assert_eq!(refused.error_code, ErrorCode::TOPIC_AUTHORIZATION_FAILED);

        let empty = self.node.group_named("idle");
        let on = |operation| (operation, ResourceType::Group, "idle");
        self.row(
            empty.alter_share_request(topic, &[(0, 0)]),
            &[on(Read), on_topic(Read)],
        );
        self.row(empty.delete_share_request(topic), &[on(Delete), on_topic(Read)]);
    }

    fn transactions(&mut self, topic: &Topic, group: &Group) {
        let producer = self
            .node
            .transactional_producer_named("payments", Generation::Newer)
            .started();
        let on = |operation| (operation, ResourceType::TransactionalId, "payments");
        let id = || "payments".to_owned();
        let on_topic = |it| (it, ResourceType::Topic, &*topic.name);
        let on_group = (Read, ResourceType::Group, &*group.id);
        self.row(
            FindCoordinatorRequest {
                key: id(),
                key_type: 1,
                coordinator_keys: vec![id()],
            },
            &[on(Describe)],
        );
        self.row(
            InitProducerIdRequest {
                transactional_id: Some(id()),
                ..Default::default()
            },
            &[on(Write)],
        );
        let added = AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: id(),
            v3_and_below_topics: vec![TopicToAdd {
                name: topic.name.clone(),
                partitions: vec![0],
            }],
            ..Default::default()
        };
        self.row(added, &[on(Write), on_topic(Write)]);
        let added = AddOffsetsToTxnRequest {
            transactional_id: id(),
            group_id: group.id.clone(),
            ..Default::default()
        };
        self.row(added, &[on(Write), on_group]);
        self.row(
            producer.offset_request(group, topic, 1),
            &[on(Write), on_group, on_topic(Read)],
        );
        self.row(producer.end_request(false), &[on(Write)]);
        self.row(
            DescribeTransactionsRequest {
                transactional_ids: vec![id()],
            },
            &[on(Describe)],
        );
        self.listing(ListTransactionsRequest::default(), on(Describe), "payments");
    }

    fn cluster(&mut self, topic: &Topic) {
        let on = |operation| [(operation, ResourceType::Cluster, CLUSTER_NAME)];
        let asked = DescribeClusterRequest {
            include_cluster_authorized_operations: true,
            ..Default::default()
        };
        self.listing(
            asked,
            on(Describe)[0],
            &format!("cluster_authorized_operations: {}", 1 << Describe.code()),
        );
        self.row(InitProducerIdRequest::default(), &on(IdempotentWrite));
        self.row(
            crate::configs::request(resource_type::BROKER, "1", None),
            &on(DescribeConfigs),
        );
        self.row(
            change_request((resource_type::BROKER, "1"), &[]),
            &on(AlterConfigs),
        );
        self.row(ListConfigResourcesRequest::default(), &on(DescribeConfigs));
        self.row(DescribeLogDirsRequest::default(), &on(Describe));
        self.row(topic.dir_request(0, "/nowhere".as_ref()), &on(Alter));
        self.row(quorum_request(), &on(Describe));
        self.row(topic.election_request(election_type::PREFERRED), &on(Alter));
        self.row(topic.reassign_request(None), &on(Alter));
        self.row(ListPartitionReassignmentsRequest::default(), &on(Describe));
        self.row(
            UnregisterBrokerRequest {
                broker_id: BrokerId(7),
                is_forced: false,
            },
            &on(Alter),
        );
        self.row(every_acl(), &on(Describe));
        self.row(
            CreateAclsRequest {
                creations: vec![acl("bob", on(Describe)[0])],
            },
            &on(Alter),
        );
        let filters = vec![AclFilter {
            principal_filter: Some("User:bob".into()),
            ..every_acl()
        }];
        self.row(DeleteAclsRequest { filters }, &on(Alter));
        self.row(DescribeClientQuotasRequest::default(), &on(DescribeConfigs));
        self.row(
            AlterClientQuotasRequest {
                entries: vec![Default::default()],
                validate_only: true,
            },
            &on(AlterConfigs),
        );
        self.row(DescribeUserScramCredentialsRequest::default(), &on(Describe));
        let deletions = vec![CredentialDeletion {
            name: "bob".into(),
            mechanism: 1,
        }];
        self.row(
            AlterUserScramCredentialsRequest {
                deletions,
                upsertions: vec![],
            },
            &on(Alter),
        );
    }
}

#[test]
fn every_advertised_api_is_refused_before_a_login_and_without_its_acls() {
    let node = Node::with_sasl_and_acls(&[]);
    let topic = node.topic(1, &[]);
    let mut group = node.group_named("readers");
    let mut table = Table {
        admin: node.connect(),
        alice: node.connect_as("alice"),
        node,
        covered: OPEN.into(),
    };
    table.topics(&topic);
    table.groups(&topic, &mut group);
    table.share_groups(&topic);
    table.transactions(&topic, &group);
    table.cluster(&topic);
    let advertised: BTreeSet<_> = raudal::broker::api::versions()
        .into_iter()
        .map(|(name, _)| name)
        .collect();
    assert_eq!(table.covered, advertised, "each API needs a row");
}
