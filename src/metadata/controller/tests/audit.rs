//! Tests of the audit entries that the controller derives from an operation's records.

use super::*;
use crate::metadata::audit::{MAX_TRAIL_BYTES, Origin};
use crate::metadata::{ProtocolVersion, TopicCreation};
use crate::protocol::ids::Uuid;

fn origin() -> Origin {
    Origin::of_client("User:ann", "10.0.0.7", "tool", "CreateTopics")
}

fn create_as_client(image: &mut Image, validate_only: bool) {
    let topics = vec![NewTopic {
        name: "orders".into(),
        num_partitions: 2,
        replication_factor: 1,
        ..NewTopic::default()
    }];
    let request = CreateTopicsRequest {
        topics,
        validate_only,
        ..Default::default()
    };
    let envelope = Envelope {
        origin: Some(origin()),
        ..request.envelope()
    };
    decide_on(image, &NodeConfig::default(), |proposal| {
        envelope.decide(proposal).unwrap()
    });
}

#[test]
fn only_a_request_that_changes_something_gets_an_entry() {
    let mut image = Image::default();
    start(&mut image, 1);
    for (validate_only, last_id) in [(true, 0), (false, 1), (false, 1)] {
        create_as_client(&mut image, validate_only);
        assert_eq!(image.audit.last_id(), last_id);
    }
}

#[test]
fn a_cluster_of_the_first_protocol_version_gets_no_record_that_it_cannot_read() {
    let mut image = Image::default();
    start(&mut image, 1);
    image.protocol_version = ProtocolVersion::FIRST;
    create_as_client(&mut image, false);
    assert_eq!((image.topics.len(), image.audit.last_id()), (1, 0));
}

#[test]
fn the_changes_of_a_huge_operation_are_all_listed_or_counted() {
    const TOPICS: usize = 3000;
    let mut image = Image::default();
    start(&mut image, 1);
    let origin = Origin::of_client(&"p".repeat(1000), "", &"c".repeat(1000), "");
    decide_on(&mut image, &NodeConfig::default(), |proposal| {
        proposal.audited(&origin, |proposal| {
            for number in 1..=TOPICS {
                let id = Uuid((number as u128).to_be_bytes());
                proposal.add(TopicCreation::new(id, &number.to_string(), &Default::default()));
            }
        })
    });
    let entries = Vec::from_iter(image.audit.entries(..));
    let (summary, listed) = entries.split_last().unwrap();
    assert_eq!(summary.change.name, format!("({} more)", TOPICS - listed.len()));
    assert!(listed.iter().map(|entry| entry.size_bytes()).sum::<usize>() <= MAX_TRAIL_BYTES / 2);
}
