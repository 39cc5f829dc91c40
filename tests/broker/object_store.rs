//! A node's `--object-store`: its flags, its secrets, and its claim on the prefix.

use std::fs;
use std::net::TcpListener;

use raudal::protocol::wire::*;

use crate::config_check::{assert_has, checked};
use crate::config_file::serve_file;
use crate::support::*;

const KAFKA_TIERING: &str = "remote.log.storage.system.enable=true\n\
    remote.log.storage.manager.class.name=example.RemoteStorageManager\n\
    rsm.config.storage.aws.secret.access.key=hunter2\n";

#[test]
fn a_second_cluster_is_told_that_the_prefix_is_taken_and_writes_nothing() {
    let dir = temp_dir();
    let bucket = dir.path().join("new/bucket");
    let url = format!("file://{}", bucket.display());
    let first = Node::start(1, &["--object-store", &url]);
    first.wait_for_log_line("the object store is usable");
    let second = Node::start(1, &["--object-store", &url]);
    second.wait_for_log_line("the object store belongs to another cluster");
    assert_eq!(fs::read_dir(bucket.join("cluster-id")).unwrap().count(), 1);
}

#[test]
fn a_node_serves_while_its_store_does_not_answer_and_shows_no_key() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", server.local_addr().unwrap());
    let flags = [
        ["--object-store", "s3://bucket/prefix"],
        ["--object-store-endpoint", &endpoint],
        ["--object-store-timeout-ms", "50"],
    ];
    let command = |data_dir: &std::path::Path| {
        let mut command = serve(data_dir, 1, flags.as_flattened());
        command
            .env("AWS_ACCESS_KEY_ID", "hunter2")
            .env("AWS_SECRET_ACCESS_KEY", "hunter2");
        command
    };
    let node = Node::start_command(command);
    node.wait_for_log_line("cannot list s3://bucket/prefix/cluster-id");
    let described = node.connect().call(&DescribeConfigsRequest {
        resources: vec![ConfigResource {
            resource_type: 4,
            resource_name: "1".into(),
            configuration_keys: None,
        }],
        ..Default::default()
    });
    assert!(!described.results[0].configs.is_empty());
    let printed = checked(&mut command(temp_dir().path()));
    assert_has(&printed, &["--object-store=s3://bucket/prefix (command line)"]);
    assert!(!format!("{described:?} {printed:?} {}", node.process.stderr()).contains("hunter2"));
}

#[test]
fn a_url_with_credentials_is_refused_and_not_repeated() {
    for flags in [
        ["--object-store", "s3://id:hunter2@bucket"],
        ["--object-store-endpoint", "http://id:hunter2@127.0.0.1:1"],
    ] {
        let mut process = Process::spawn(serve(temp_dir().path(), 1, &flags).arg("--check"));
        assert!(!process.wait().success());
        let message = process.stderr();
        assert!(
            message.contains("must not hold credentials") && !message.contains("hunter2"),
            "{message}"
        );
    }
}

#[test]
fn kafkas_switch_for_tiering_needs_an_object_store_and_its_plugin_is_ignored() {
    let dir = temp_dir();
    Process::spawn(&mut serve_file(dir.path(), KAFKA_TIERING)).assert_fails_with(&["--object-store"]);
    let url = format!("file://{}/bucket", dir.path().display());
    let mut process =
        Process::spawn(serve_file(dir.path(), KAFKA_TIERING).args(["--check", "--object-store", &url]));
    assert!(process.wait().success());
    let printed = process.stderr() + &String::from_utf8(process.stdout()).unwrap();
    assert!(
        printed.contains("ignoring") && printed.contains("rsm.config.storage"),
        "{printed}"
    );
    assert!(!printed.contains("hunter2") && !dir.path().join("bucket").exists());
}
