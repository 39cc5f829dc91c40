//! Clusters that Kafka's own settings describe: `controller.quorum.voters`, `process.roles` and the controller listener.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use raudal::protocol::wire::*;

use crate::config_check::checked;
use crate::config_file::{assert_refused, serve_file, setting, start};
use crate::config_roles::Files;
use crate::support::*;

const CLUSTER_ID: &str = "4L6g3nShT-eMCtK--X86sw";

/// Returns the command for node `id`. Voter N has its controller listener on `port` at 127.0.1.N.
fn serve_node(dir: &Path, id: i32, voters: &[i32], port: u16) -> Command {
    let entries: Vec<_> = voters
        .iter()
        .map(|voter| format!("{voter}@127.0.1.{voter}:{port}"))
        .collect();
    let (roles, controller) = if voters.contains(&id) {
        ("broker,controller", format!(",CONTROLLER://127.0.1.{id}:{port}"))
    } else {
        ("broker", String::new())
    };
    let file = format!(
        "node.id={id}\nprocess.roles={roles}\nlisteners=PLAINTEXT://127.0.0.1:0{controller}\n\
         controller.listener.names=CONTROLLER\ncontroller.quorum.voters={}\noffsets.topic.replication.factor=2",
        entries.join(",")
    );
    let mut command = serve_file(dir, file);
    command.env("RAUDAL_CLUSTER_ID", CLUSTER_ID);
    command
}

#[test]
fn the_voters_found_a_cluster_which_a_broker_joins_without_a_vote() {
    for voters in [&[1, 2, 3][..], &[1]] {
        let reservation = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = reservation.local_addr().unwrap().port();
        let launch = |id| Node::launch(|dir| serve_node(dir, id, voters, port));
        let mut nodes: Vec<_> = voters.iter().copied().chain([4]).map(launch).collect();
        nodes.iter_mut().for_each(Node::wait_until_ready);
        assert_eq!(
            setting(&nodes[0], "default.replication.factor"),
            voters.len().to_string()
        );

        // The broker takes another cluster port at each start.
        let broker = nodes.last_mut().unwrap();
        broker.stop(Stop::Kill);
        broker.process = Process::spawn(&mut serve_node(&broker.dir(), 4, voters, port));
        broker.wait_until_ready();
        let mut connection = broker.connect();
        assert_eq!(
            connection.call(&DescribeClusterRequest::default()).cluster_id,
            CLUSTER_ID
        );
        wait_for("the quorum", || {
            let (_, found_voters, observers) = connection.quorum()?;
            (found_voters == voters && observers == [4]).then_some(())
        });

        let dir = temp_dir();
        let mut stranger = serve_node(dir.path(), 5, voters, port);
        Process::spawn(stranger.env("RAUDAL_CLUSTER_ID", "other"))
            .assert_fails_with(&["voters belong", CLUSTER_ID]);
    }
}

#[test]
fn the_data_of_another_cluster_is_refused_although_both_were_given_one_id() {
    let files = Files::new(&[1, 2]);
    let serve = |dir: &Path, id| {
        let mut command = files.serve(dir, id, "broker,controller", "");
        command.env("RAUDAL_CLUSTER_ID", CLUSTER_ID);
        command
    };
    let found = || {
        let mut nodes = [1, 2].map(|id| Node::launch(|dir| serve(dir, id)));
        nodes.iter_mut().for_each(Node::wait_until_ready);
        nodes
    };
    let mut old = found();
    old.iter_mut().for_each(|node| node.stop(Stop::Kill));
    let [_first, mut second] = found();
    assert_eq!(
        second
            .connect()
            .call(&MetadataRequest::default())
            .cluster_id
            .unwrap(),
        CLUSTER_ID
    );
    second.stop(Stop::Kill);
    Process::spawn(&mut serve(&old[1].dir(), 2)).assert_fails_with(&[
        CLUSTER_ID,
        "founded as",
        "empty --data-dir",
    ]);
    second.process = Process::spawn(&mut serve(&second.dir(), 2));
    second.wait_until_ready();
}

#[test]
fn a_node_alone_refuses_to_promise_copies_however_its_quorum_is_described() {
    for quorum in ["", "controller.quorum.bootstrap.servers=localhost:9093"] {
        assert_refused(
            format!("min.insync.replicas=2\ndefault.replication.factor=3\n{quorum}"),
            &[
                ":2: min.insync.replicas: a node alone",
                ":3: default.replication.factor: a node alone",
            ],
        );
        let dir = temp_dir();
        checked(&mut serve_file(
            dir.path(),
            format!("offsets.topic.replication.factor=3\n{quorum}"),
        ));
    }
}

#[test]
fn the_only_voter_is_a_single_node_that_needs_no_cluster_secret() {
    let file = "node.id=1001\nprocess.roles=broker,controller\ncontroller.quorum.voters=1001@localhost:9093";
    start(file, &[], &["--node-id", "1", "--acls"])
        .connect()
        .assert_serves();
}

#[test]
fn a_brokers_file_starts_alone_if_the_command_line_makes_it_the_only_voter() {
    let dir = temp_dir();
    let mut command = serve_file(
        dir.path(),
        "process.roles=broker\ncontroller.quorum.voters=7@127.0.0.1:1",
    );
    checked(command.args(["--set", "controller.quorum.voters=1@localhost:9093"]));
}

#[test]
fn a_quorum_that_cannot_be_formed_is_explained() {
    for (lines, cause) in [
        (
            "controller.quorum.voters=2@127.0.0.1:1,3@127.0.0.1:2",
            "process.roles=broker",
        ),
        (
            "controller.quorum.voters=1@127.0.0.1:1,3000@127.0.0.1:2",
            "0 to 999",
        ),
        (
            "controller.quorum.bootstrap.servers=127.0.0.1:1,127.0.0.1:2",
            "controller.quorum.voters",
        ),
        (
            "controller.quorum.bootstrap.servers=127.0.0.1:1\nprocess.roles=broker",
            "controller.quorum.voters",
        ),
        (
            "controller.quorum.bootstrap.servers=127.0.0.1:1\ncontroller.listener.names=C\nlisteners=C://127.0.0.1:2",
            "controller.quorum.voters",
        ),
        ("process.roles=broker", "needs another node"),
        (
            "process.roles=broker\ncontroller.quorum.voters=1@127.0.0.1:1",
            "needs another node",
        ),
        (
            "listeners=CONTROLLER://127.0.0.1:0\nlistener.security.protocol.map=CONTROLLER:PLAINTEXT\nprocess.roles=broker,controller",
            "name it in controller.listener.names",
        ),
        (
            "process.roles=broker,contoller",
            "expected broker, controller or both",
        ),
    ] {
        assert_refused(lines, &[":2: ", cause]);
    }
}

#[test]
fn a_secure_listener_between_kafkas_nodes_does_not_become_an_open_cluster_port() {
    let file = "controller.quorum.voters=1@127.0.0.1:1,2@127.0.0.1:2\ncontroller.listener.names=C\n\
                listeners=PLAINTEXT://127.0.0.1:0,C://:1\nlistener.security.protocol.map=C:";
    let dir = temp_dir();
    checked(&mut serve_file(dir.path(), format!("{file}PLAINTEXT")));
    Process::spawn(serve_file(dir.path(), format!("{file}SSL")).arg("--check"))
        .assert_fails_with(&["--cluster-secret-file"]);
}
