//! The settings of groups: changing, describing and listing them, and their effect on consumer groups.

use raudal::protocol::wire::config_operation::{APPEND, DELETE, SET};
use raudal::protocol::wire::config_source::{DEFAULT, DYNAMIC_DEFAULT_BROKER, GROUP, STATIC_BROKER};
use raudal::protocol::wire::*;

use crate::support::*;

const WORKERS: Resource = (resource_type::GROUP, "workers");
const RESET: &str = "share.auto.offset.reset";
const LOCK: &str = "share.record.lock.duration.ms";
const DEAD_LETTERS: &str = "errors.deadletterqueue.topic.name";

fn listed(connection: &mut Connection, resource_types: &[i8]) -> Vec<(i8, String)> {
    let response = connection.call(&ListConfigResourcesRequest {
        resource_types: resource_types.into(),
    });
    assert_eq!(response.error_code, OK);
    let resources = response.config_resources.into_iter();
    sorted(resources.map(|resource| (resource.resource_type, resource.resource_name)))
}

#[test]
fn a_groups_settings_survive_a_crash_and_it_is_listed_while_it_has_any() {
    let mut node = Node::start(2, &["--set", "group.share.record.lock.duration.ms=20000"]);
    let topic = node.topic(1, &[]);
    node.connect()
        .assert_setting(WORKERS, LOCK, "20000", STATIC_BROKER);
    let changes = [(SET, RESET, "by_duration:PT1H"), (SET, LOCK, " 15000")];
    assert_eq!(node.connect().change(WORKERS, &changes), OK);

    node.restart(Stop::Kill);

    let mut connection = node.connect();
    connection.assert_setting(WORKERS, RESET, "by_duration:PT1H", GROUP);
    connection.assert_setting(WORKERS, LOCK, "15000", GROUP);
    connection.assert_setting((resource_type::GROUP, "others"), RESET, "latest", DEFAULT);
    let expected = [
        (2, &*topic.name),
        (4, "1"),
        (4, "1001"),
        (8, "1"),
        (8, "1001"),
        (32, "workers"),
    ];
    assert_eq!(
        listed(&mut connection, &[]),
        expected.map(|(kind, name)| (kind, name.into()))
    );
    assert_eq!(
        connection.change(WORKERS, &[(DELETE, RESET, ""), (DELETE, LOCK, "")]),
        OK
    );
    assert_eq!(listed(&mut connection, &[resource_type::GROUP]), []);
}

#[test]
fn a_wrong_setting_is_refused_with_what_would_work() {
    let node = Node::start(1, &["--set", "group.share.max.heartbeat.interval.ms=50000"]);
    let mut connection = node.connect();
    for (change, expected) in [
        (
            (SET, LOCK, "1000"),
            "from 15000 (group.share.min.record.lock.duration.ms) to 60000",
        ),
        ((SET, RESET, "none"), "latest, earliest, or by_duration:"),
        (
            (SET, "share.auto.ofset.reset", "earliest"),
            "did you mean share.auto.offset.reset?",
        ),
        (
            (SET, "share.heartbeat.interval.ms", "45000"),
            "more than share.heartbeat.interval.ms",
        ),
        ((SET, DEAD_LETTERS, "__consumer_offsets"), "two underscores"),
        ((SET, DEAD_LETTERS, "dlq/jobs"), "only ASCII letters"),
        ((APPEND, RESET, "earliest"), "not a list"),
    ] {
        let refused = connection
            .call(&change_request(WORKERS, &[change]))
            .responses
            .remove(0);
        let message = refused.error_message.unwrap_or_default();
        assert_eq!(refused.error_code, ErrorCode::INVALID_CONFIG, "{change:?}");
        assert!(message.contains(expected), "{message}");
    }
    for id in ["", &"x".repeat(1025)] {
        let code = connection.change((resource_type::GROUP, id), &[(SET, RESET, "earliest")]);
        assert_eq!(code, ErrorCode::INVALID_REQUEST);
    }
    assert_eq!(listed(&mut connection, &[resource_type::GROUP]), []);
}

#[test]
fn a_consumer_group_follows_its_own_heartbeat_interval_and_session_timeout() {
    let limits = [
        "group.consumer.min.heartbeat.interval.ms=1",
        "group.consumer.min.session.timeout.ms=1",
    ];
    let node = Node::for_groups(1, &limits);
    let topic = node.topic(1, &[]);
    let [mut brisk, mut usual] = [node.group(), node.group()];
    let changes = [
        (SET, "consumer.heartbeat.interval.ms", "20"),
        (SET, "consumer.session.timeout.ms", "100"),
    ];
    assert_eq!(
        node.connect().change((resource_type::GROUP, &brisk.id), &changes),
        OK
    );

    let intervals = [&usual, &brisk].map(|group| group.consumer(&[&topic]).heartbeat().heartbeat_interval_ms);

    assert_eq!(intervals, [5000, 20]);
    brisk.wait_for_status("consumer Empty");
    assert_eq!(usual.status(), "consumer Stable");
}

#[test]
fn the_prefix_of_dead_letter_topics_is_any_text_and_can_be_altered() {
    let name = "errors.deadletterqueue.topic.name.prefix";
    let node = Node::start(1, &["--set", &format!("{name}=dead-")]);
    let mut connection = node.connect();
    connection.assert_setting((resource_type::BROKER, "1"), name, "dead-", STATIC_BROKER);
    assert_eq!(
        connection.change((resource_type::BROKER, ""), &[(SET, name, "")]),
        OK
    );
    connection.assert_setting((resource_type::BROKER, "1"), name, "", DYNAMIC_DEFAULT_BROKER);
}

#[test]
fn an_import_keeps_the_group_settings_that_raudal_has() {
    let mut kafka = KafkaDir::new(1);
    kafka.topic("orders", 1);
    kafka.set(WORKERS, RESET, Some("earliest"));
    kafka.set(WORKERS, "streams.num.standby.replicas", Some("1"));

    let (node, warnings) = kafka.imported(&[]);

    node.connect().assert_setting(WORKERS, RESET, "earliest", GROUP);
    assert!(
        warnings.contains("streams.num.standby.replicas is not a setting"),
        "{warnings}"
    );
}
