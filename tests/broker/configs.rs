//! DescribeConfigs: values, their sources, and resources that do not exist.

use raudal::protocol::wire::config_source::{DEFAULT, STATIC_BROKER, TOPIC};
use raudal::protocol::wire::*;

use crate::support::*;

pub fn request(resource_type: i8, name: &str, keys: Option<&[&str]>) -> DescribeConfigsRequest {
    let configuration_keys = keys.map(|keys| keys.iter().map(|&key| key.into()).collect());
    let resource = ConfigResource {
        resource_type,
        resource_name: name.into(),
        configuration_keys,
    };
    DescribeConfigsRequest {
        resources: vec![resource],
        ..Default::default()
    }
}

#[track_caller]
fn value_and_source<'a>(resource: &'a DescribedResource, name: &str) -> (&'a str, i8) {
    let config = resource
        .configs
        .iter()
        .find(|config| config.name == name)
        .expect(name);
    (config.value.as_deref().unwrap(), config.config_source)
}

#[test]
fn a_topics_settings_come_with_their_true_source() {
    let node = Node::start(
        1,
        &[
            "--set",
            "message.max.bytes=2000000",
            "--set",
            "log.segment.bytes=5000000",
        ],
    );
    let topic = node.topic(1, &[("segment.bytes", "3000000")]);
    let asked = DescribeConfigsRequest {
        include_synonyms: true,
        ..request(resource_type::TOPIC, &topic.name, None)
    };
    let found = node.connect().call(&asked).results.remove(0);
    assert_eq!(value_and_source(&found, "segment.bytes"), ("3000000", TOPIC));
    assert_eq!(
        value_and_source(&found, "max.message.bytes"),
        ("2000000", STATIC_BROKER)
    );
    assert_eq!(value_and_source(&found, "segment.ms"), ("604800000", DEFAULT));
    assert_eq!(value_and_source(&found, "cleanup.policy"), ("delete", DEFAULT));

    let synonyms = &found
        .configs
        .iter()
        .find(|config| config.name == "segment.bytes")
        .unwrap()
        .synonyms;
    let chain: Vec<_> = synonyms
        .iter()
        .map(|synonym| (&*synonym.name, synonym.source))
        .collect();
    assert_eq!(
        chain,
        [
            ("segment.bytes", TOPIC),
            ("log.segment.bytes", STATIC_BROKER),
            ("log.segment.bytes", DEFAULT)
        ]
    );
}

#[test]
fn only_the_keys_that_were_asked_for_and_exist_come_back() {
    let node = Node::start(1, &[]);
    let asked = request(
        resource_type::TOPIC,
        &node.topic(1, &[]).name,
        Some(&["segment.ms", "no.such.key"]),
    );
    let configs = node.connect().call(&asked).results.remove(0).configs;
    assert_eq!(
        (configs.len(), &*configs[0].name, configs[0].synonyms.len()),
        (1, "segment.ms", 0)
    );
}

#[test]
fn each_shard_describes_the_settings_of_its_node() {
    let node = Node::start(2, &["--set", "num.partitions=3"]);
    for &(broker, _) in &node.brokers {
        let asked = request(resource_type::BROKER, &broker.to_string(), None);
        let found = node.connect_to(broker).call(&asked).results.remove(0);
        assert_eq!(value_and_source(&found, "num.partitions"), ("3", STATIC_BROKER));
        assert_eq!(
            value_and_source(&found, "auto.create.topics.enable"),
            ("true", DEFAULT)
        );
    }
}

#[test]
fn a_resource_that_is_not_here_gets_its_error() {
    let node = Node::start(1, &[]);
    for (kind, name, expected) in [
        (
            resource_type::TOPIC,
            &*fresh_name(),
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
        ),
        (resource_type::TOPIC, "a/b", ErrorCode::INVALID_TOPIC_EXCEPTION),
        (resource_type::BROKER, "55", ErrorCode::INVALID_REQUEST),
        (resource_type::BROKER, "one", ErrorCode::INVALID_REQUEST),
        (resource_type::BROKER, "", ErrorCode::NONE),
    ] {
        let found = node.connect().call(&request(kind, name, None)).results.remove(0);
        assert_eq!((found.error_code, found.configs.len()), (expected, 0), "{name:?}");
    }
}
