//! Who gets to see a topic's records and settings, and a group's members and offsets, on the dashboard.

use raudal::security::acl::Operation::{self, Describe, DescribeConfigs, Read};
use raudal::security::acl::ResourceType;
use serde_json::{Value, json};

use crate::config_roles::Files;
use crate::support::*;

const DESCRIBE_CLUSTER: (Operation, ResourceType, &str) = (Describe, ResourceType::Cluster, "kafka-cluster");

#[test]
fn without_a_login_records_are_shown_only_to_a_page_of_the_node_on_its_own_host() {
    let node = Node::start(1, &["--http", "127.0.0.1:0", "--http-hosts", "broker.example"]);
    let mut partition = node.new_partition(&[]);
    partition.put(0, "k=secret");
    let path = format!("/dashboard/records?topic={}", partition.topic.name);
    let get = |headers: &[&str]| complete_reply(|| Reply::to_get(node.connect_to_http(), &path, headers));
    for headers in [
        &["Host: 127.0.0.1:8092"][..],
        &["Host: [::1]", "Sec-Fetch-Site: none"],
        &["Host: localhost", "Sec-Fetch-Site: same-origin"],
    ] {
        assert!(get(headers).body.contains("secret"), "{headers:?}");
    }
    for headers in [
        &[][..],
        &["Host: rebound.example"],
        &["Host: broker.example"],
        &["Host: 192.0.2.1"],
        &["Host: localhost", "X-Forwarded-For: 192.0.2.1"],
        &["Host: localhost", "Forwarded: for=192.0.2.1"],
        &["Host: localhost", "Sec-Fetch-Site: cross-site"],
        &["Host: localhost", "Sec-Fetch-Site: same-site"],
        &["Host: broker.example", &basic(ADMIN, PASSWORD)],
    ] {
        let reply = get(headers);
        assert!(
            reply.status == 403 && !reply.body.contains("secret"),
            "{headers:?}"
        );
    }
}

#[test]
fn a_node_that_is_only_a_controller_shows_no_records() {
    let files = Files::new(&[1]);
    let controller = Node::launch(|dir| {
        // This writes the file. Its command turns HTTP off, and so is not used.
        files.serve(dir, 1, "controller", "");
        let mut command = raudal();
        command
            .current_dir(dir)
            .args(["serve", "--config", "server.properties"])
            .args(WITH_HTTP);
        command
    });
    let reply = complete_reply(|| controller.get("/dashboard/records?topic=orders"));
    assert!(
        reply.status == 403 && reply.body.contains("ask a broker"),
        "{reply:?}"
    );
}

#[test]
fn records_and_settings_each_need_the_viewers_own_right_on_that_topic() {
    let node = Node::with_sasl_and_acls(&WITH_HTTP);
    let mut partition = node.new_partition(&[("retention.ms", "123456789")]);
    partition.put(0, "k=secret");
    let (topic, other) = (&partition.topic.name, node.topic(1, &[]).name);
    let mut admin = node.connect();
    admin.set_password("vera", PASSWORD);
    let vera = basic("vera", PASSWORD);
    let get = |what: &str, login: &str| {
        let path = format!("/dashboard/{what}?topic={topic}");
        complete_reply(|| Reply::to_get(node.connect_to_http(), &path, &["Host: any.example", login]))
    };
    // The anonymous clients of the plaintext listener are superusers, which must not carry over to HTTP.
    assert_eq!(node.get(&format!("/dashboard/records?topic={topic}")).status, 401);
    for (operation, name, expected) in [
        (Describe, topic, [403, 403]),
        (Read, &other, [403, 403]),
        (Read, topic, [200, 403]),
        (DescribeConfigs, topic, [403, 200]),
    ] {
        admin.set_acls([
            acl("vera", DESCRIBE_CLUSTER),
            acl("vera", (operation, ResourceType::Topic, name)),
        ]);
        let [records, settings] = ["records", "settings"].map(|what| get(what, &vera));
        assert_eq!(
            [records.status, settings.status],
            expected,
            "{operation} on {name}"
        );
        assert_eq!(
            [
                records.body.contains("secret"),
                settings.body.contains("123456789")
            ],
            expected.map(|status| status == 200)
        );
    }
    let denial = format!("denied READ on TOPIC \"{topic}\" to \"User:vera\"");
    node.wait_for_log(&denial);
    assert_eq!(node.process.stderr().matches(&denial).count(), 1);

    let settings = get("settings", &vera).json();
    let setting = |name: &str| {
        let row = settings
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["name"] == name)
            .unwrap();
        json!([row["value"], row["source"]])
    };
    assert_eq!(setting("retention.ms"), json!(["123456789", "topic"]));
    assert_eq!(setting("cleanup.policy"), json!(["delete", "default"]));
}

#[test]
fn a_group_shows_what_its_acls_and_those_of_its_topics_allow() {
    let node = Node::with_sasl_and_acls(&WITH_HTTP);
    let [open, closed] = [3, 1].map(|partitions| node.topic(partitions, &[]));
    node.partition(&open, 1).put(HOUR_MS, "k=a k=b k=c");
    // The overview shortens a name of this length, and links to the group by that.
    let mut group = node.group_named(&"g".repeat(300));
    let name = format!("{}~{:08x}", "g".repeat(246), crc32fast::hash(group.id.as_bytes()));
    group.commit(&open, &[(0, 0), (1, 1)]);
    group.commit(&closed, &[(0, 0)]);
    let mut member = group.consumer(&[&open, &closed]).joined();
    member.wait_to_own(&open, &[0, 1, 2]);
    let member_id = member.identity().0;
    let mut admin = node.connect();
    admin.set_password("vera", PASSWORD);
    let get = |what: &str, user: &str, name: &str| {
        let path = format!("/dashboard/group-{what}?group={name}");
        complete_reply(|| Reply::to_get(node.connect_to_http(), &path, &[&basic(user, PASSWORD)]))
    };
    let rows = |answer: &Value| {
        let rows = answer["offsets"]["rows"].as_array().unwrap().iter();
        let of_open = rows.filter(|row| row["topic"] == open.name);
        Value::from_iter(of_open.map(|row| {
            json!([
                row["partition"],
                row["committed"],
                row["end"],
                row["lag_records"],
                row["owner"]
            ])
        }))
    };

    let all = get("offsets", ADMIN, &name).json();
    assert_eq!(
        rows(&all),
        json!([
            [1, 1, 3, 2, member_id],
            [0, 0, 0, 0, member_id],
            [2, null, 0, null, member_id]
        ])
    );
    assert_eq!(all["offsets"]["rows"][0]["start"], 0);
    let members = get("members", ADMIN, &group.id).json();
    assert_eq!(
        (&members["type"], &members["members"]["rows"][0]["id"]),
        (&json!("consumer"), &json!(member_id))
    );
    assert!(members.to_string().contains(&format!("{}:0,1,2", open.name)));
    assert_eq!(get("members", ADMIN, "other").status, 404);

    // An ACL on the shortened name is not one on the group.
    admin.set_acls([
        acl("vera", DESCRIBE_CLUSTER),
        acl("vera", (Describe, ResourceType::Group, &name)),
    ]);
    assert_eq!(
        ["members", "offsets"].map(|what| get(what, "vera", &name).status),
        [403, 403]
    );
    let allowed = [
        DESCRIBE_CLUSTER,
        (Describe, ResourceType::Group, &group.id),
        (Describe, ResourceType::Topic, &open.name),
    ];
    admin.set_acls(allowed.map(|right| acl("vera", right)));
    let [members, offsets] = ["members", "offsets"].map(|what| get(what, "vera", &name).json());
    assert_eq!(
        (&members["members"], &offsets["hidden_topics"]),
        (&Value::Null, &json!(1))
    );
    assert_eq!(rows(&offsets), json!([[1, 1, 3, 2, null], [0, 0, 0, 0, null]]));
    assert!(!format!("{members}{offsets}").contains(&closed.name));
}
