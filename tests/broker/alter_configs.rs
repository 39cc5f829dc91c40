//! AlterConfigs and IncrementalAlterConfigs, for topics and for the brokers' defaults.

use raudal::protocol::wire::config_operation::{APPEND, DELETE, SET, SUBTRACT};
use raudal::protocol::wire::config_source::{DEFAULT, STATIC_BROKER, TOPIC};
use raudal::protocol::wire::*;

use crate::support::*;

const DYNAMIC_BROKER: i8 = 2;
const DYNAMIC_DEFAULT: i8 = 3;
const CLUSTER: Resource = (resource_type::BROKER, "");
const WEEK_MS: &str = "604800000";

fn resource(topic: &Topic) -> Resource<'_> {
    (resource_type::TOPIC, &topic.name)
}

fn replace_request((resource_type, name): Resource, configs: &[(&str, &str)]) -> AlterConfigsRequest {
    let configs = new_topic(1, configs).configs;
    let resources = vec![ResourceToReplace {
        resource_type,
        resource_name: name.into(),
        configs,
    }];
    AlterConfigsRequest {
        resources,
        validate_only: false,
    }
}

#[test]
fn an_incremental_change_leaves_the_other_settings_in_every_version() {
    let node = Node::start(1, &[]);
    for version in IncrementalAlterConfigsRequest::VERSIONS {
        let topic = node.topic(1, &[("segment.ms", "5000"), ("retention.bytes", "7")]);
        let mut connection = node.connect();
        let resource = resource(&topic);
        let request = change_request(
            resource,
            &[(SET, "retention.ms", "9000"), (DELETE, "retention.bytes", "")],
        );
        let reply = connection.call_in(version, &request).responses.remove(0);
        assert_eq!(
            (reply.error_code, (reply.resource_type, &*reply.resource_name)),
            (ErrorCode::NONE, resource)
        );
        connection.assert_setting(resource, "retention.ms", "9000", TOPIC);
        connection.assert_setting(resource, "retention.bytes", "-1", DEFAULT);
        connection.assert_setting(resource, "segment.ms", "5000", TOPIC);
    }
}

#[test]
fn alter_configs_replaces_all_settings_in_every_version() {
    let node = Node::start(1, &[]);
    for version in AlterConfigsRequest::VERSIONS {
        let topic = node.topic(1, &[("segment.ms", "5000")]);
        let mut connection = node.connect();
        let resource = resource(&topic);
        let reply = connection.call_in(version, &replace_request(resource, &[("retention.ms", "9000")]));
        assert_eq!(reply.responses[0].error_code, ErrorCode::NONE);
        connection.assert_setting(resource, "retention.ms", "9000", TOPIC);
        connection.assert_setting(resource, "segment.ms", WEEK_MS, DEFAULT);
    }
}

#[test]
fn a_change_reaches_open_partitions_on_every_shard_and_survives_a_restart() {
    for of_cluster in [false, true] {
        let mut node = Node::start(2, &[]);
        let topic = node.topic(2, &[]);
        let (resource, name) = if of_cluster {
            (CLUSTER, "message.max.bytes")
        } else {
            (resource(&topic), "max.message.bytes")
        };
        let send =
            |node: &Node| [0, 1].map(|index| node.partition(&topic, index).produce(&bulky_batch(2000)).err());
        let taken = [None; 2];
        let refused = [Some(ErrorCode::MESSAGE_TOO_LARGE); 2];
        assert_eq!(send(&node), taken);

        assert_eq!(
            node.connect().change(resource, &[(SET, name, "1000")]),
            ErrorCode::NONE
        );
        wait_for("the limit to hold", || (send(&node) == refused).then_some(()));
        for how in [Stop::Kill, Stop::Terminate] {
            node.restart(how);
            assert_eq!(send(&node), refused, "{name} after {how:?}");
        }
        assert_eq!(
            node.connect().change(resource, &[(DELETE, name, "")]),
            ErrorCode::NONE
        );
        wait_for("the limit to go", || (send(&node) == taken).then_some(()));
    }
}

#[test]
fn a_bad_setting_is_refused_along_with_the_rest_of_its_resource() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    let mut connection = node.connect();
    let resource = resource(&topic);
    for (name, value) in [
        ("no.such.setting", "1"),
        ("retention.ms", "soon"),
        ("retention.ms", "-2"),
        ("segment.bytes", "1"),
        ("cleanup.policy", "shred"),
        ("compression.type", "rar"),
        ("message.timestamp.type", "Never"),
        ("min.cleanable.dirty.ratio", "1.5"),
        ("min.cleanable.dirty.ratio", "NaN"),
        ("delete.retention.ms", "-1"),
        ("min.insync.replicas", "0"),
    ] {
        let changed = connection.call(&change_request(
            resource,
            &[(SET, "segment.ms", "5"), (SET, name, value)],
        ));
        let replaced = connection.call(&replace_request(resource, &[("segment.ms", "5"), (name, value)]));
        for reply in [&changed.responses[0], &replaced.responses[0]] {
            assert_eq!(reply.error_code, ErrorCode::INVALID_CONFIG, "{name}={value}");
            assert!(reply.error_message.as_ref().unwrap().contains(name), "{reply:?}");
        }
    }
    connection.assert_setting(resource, "segment.ms", WEEK_MS, DEFAULT);
}

#[test]
fn the_minimum_compaction_lag_cannot_pass_the_maximum() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[("max.compaction.lag.ms", "1000")]);
    let change = |value| {
        node.connect()
            .change(resource(&topic), &[(SET, "min.compaction.lag.ms", value)])
    };
    assert_eq!(
        ["1001", "1000"].map(change),
        [ErrorCode::INVALID_CONFIG, ErrorCode::NONE]
    );
}

#[test]
fn a_malformed_change_or_an_unknown_resource_gets_its_error() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    let mut connection = node.connect();
    let set = (SET, "segment.ms", "5");
    let unknown = connection.change(resource(&Topic::unknown()), &[set]);
    assert_eq!(unknown, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);

    let mut null = change_request(resource(&topic), &[set]);
    null.resources[0].configs[0].value = None;
    let mut twice = change_request(resource(&topic), &[set]);
    twice.resources.push(twice.resources[0].clone());
    for request in [
        null,
        twice,
        change_request(resource(&topic), &[set, set]),
        change_request(resource(&topic), &[(9, "segment.ms", "5")]),
        change_request((resource_type::BROKER, "55"), &[(SET, "log.roll.ms", "5")]),
        change_request((64, "what"), &[set]),
    ] {
        assert_eq!(
            connection.call(&request).responses[0].error_code,
            ErrorCode::INVALID_REQUEST,
            "{request:?}"
        );
    }
    connection.assert_setting(resource(&topic), "segment.ms", WEEK_MS, DEFAULT);
}

#[test]
fn validating_reports_the_errors_and_changes_nothing() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    let mut connection = node.connect();
    for (resource, name) in [(resource(&topic), "retention.ms"), (CLUSTER, "log.retention.ms")] {
        for (value, expected) in [("5", ErrorCode::NONE), ("soon", ErrorCode::INVALID_CONFIG)] {
            let mut change = change_request(resource, &[(SET, name, value)]);
            let mut replace = replace_request(resource, &[(name, value)]);
            (change.validate_only, replace.validate_only) = (true, true);
            assert_eq!(connection.call(&change).responses[0].error_code, expected);
            assert_eq!(connection.call(&replace).responses[0].error_code, expected);
        }
    }
    connection.assert_setting(resource(&topic), "retention.ms", WEEK_MS, DEFAULT);
}

#[test]
fn only_a_list_is_appended_to_and_subtracted_from() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    let mut connection = node.connect();
    let resource = resource(&topic);
    for (operation, value, expected) in [
        (APPEND, "compact", &["compact", "delete"][..]),
        (APPEND, "compact", &["compact", "delete"]),
        (SUBTRACT, "delete", &["compact"]),
        (SUBTRACT, "delete", &["compact"]),
    ] {
        assert_eq!(
            connection.change(resource, &[(operation, "cleanup.policy", value)]),
            ErrorCode::NONE
        );
        let policy = connection
            .described(resource, "cleanup.policy")
            .unwrap()
            .value
            .unwrap();
        let mut items: Vec<_> = policy.split(',').collect();
        items.sort();
        assert_eq!(items, expected);
    }
    for change in [
        (APPEND, "cleanup.policy", "shred"),
        (APPEND, "segment.ms", "5"),
        (SUBTRACT, "segment.ms", "5"),
    ] {
        assert_eq!(
            connection.change(resource, &[change]),
            ErrorCode::INVALID_CONFIG,
            "{change:?}"
        );
    }
}

#[test]
fn a_topics_value_beats_the_brokers_then_the_clusters_then_the_one_from_the_start() {
    let node = Node::start(1, &["--set", "log.roll.ms=4000"]);
    let topic = node.topic(1, &[]);
    let mut connection = node.connect();
    let id = node.brokers[0].0.to_string();
    let topic = resource(&topic);
    let broker = (resource_type::BROKER, &*id);
    for (resource, name, value, source) in [
        (CLUSTER, "log.roll.ms", "3000", DYNAMIC_DEFAULT),
        (broker, "log.roll.ms", "2000", DYNAMIC_BROKER),
        (topic, "segment.ms", "1000", TOPIC),
    ] {
        assert_eq!(
            connection.change(resource, &[(SET, name, value)]),
            ErrorCode::NONE
        );
        connection.assert_setting(resource, name, value, source);
        connection.assert_setting(topic, "segment.ms", value, source);
    }
    let synonyms = connection.described(topic, "segment.ms").unwrap().synonyms;
    let sources: Vec<_> = synonyms.iter().map(|synonym| synonym.source).collect();
    assert_eq!(
        sources,
        [TOPIC, DYNAMIC_BROKER, DYNAMIC_DEFAULT, STATIC_BROKER, DEFAULT]
    );
}

#[test]
fn a_brokers_setting_is_changed_only_if_it_is_the_default_of_a_topics() {
    let node = Node::start(1, &[]);
    let mut connection = node.connect();
    let id = node.brokers[0].0.to_string();
    let broker = (resource_type::BROKER, &*id);
    for (name, value, read_only) in [
        ("socket.request.max.bytes", "5000000", true),
        ("log.roll.ms", "5", false),
    ] {
        assert_eq!(
            connection.described(broker, name).unwrap().read_only,
            read_only,
            "{name}"
        );
        for resource in [CLUSTER, broker] {
            assert_eq!(
                connection.change(resource, &[(SET, name, value)]).is_error(),
                read_only,
                "{name}"
            );
        }
    }
}
