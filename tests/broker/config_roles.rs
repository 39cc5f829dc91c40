//! Nodes that are only controllers, as `process.roles=controller` makes them.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use raudal::protocol::wire::*;

use crate::config_file::{assert_refused, serve_file};
use crate::support::*;

/// Writes the files of one cluster. Voter N has its controller listener at 127.0.1.N.
pub struct Files {
    voters: Vec<i32>,
    reservation: TcpListener,
}

impl Files {
    pub fn new(voters: &[i32]) -> Self {
        Self {
            voters: voters.into(),
            reservation: TcpListener::bind("127.0.0.1:0").unwrap(),
        }
    }

    pub fn address(&self, id: i32) -> String {
        format!("127.0.1.{id}:{}", self.reservation.local_addr().unwrap().port())
    }

    /// Returns the command for a node. A broker has the listeners `PLAINTEXT` and `INSIDE`, which are plaintext unless
    /// the `lines` at the end of the file say otherwise.
    pub fn serve(&self, dir: &Path, id: i32, roles: &str, lines: &str) -> Command {
        let voters = Vec::from_iter(self.voters.iter().map(|&id| format!("{id}@{}", self.address(id))));
        let mut listeners = Vec::new();
        if roles.contains("broker") {
            listeners.push("PLAINTEXT://127.0.0.1:0,INSIDE://127.0.0.1:0".to_owned());
        }
        if roles.contains("controller") {
            listeners.push(format!("CONTROLLER://{}", self.address(id)));
        }
        let file = format!(
            "node.id={id}\nprocess.roles={roles}\nlisteners={}\ncontroller.quorum.voters={}\n\
             controller.listener.names=CONTROLLER\ninter.broker.listener.name=INSIDE\n\
             listener.security.protocol.map=INSIDE:PLAINTEXT\nbroker.session.timeout.ms=20000\n{lines}",
            listeners.join(","),
            voters.join(",")
        );
        serve_file(dir, file)
    }

    pub fn launch(&self, id: i32, roles: &str, lines: &str) -> Node {
        Node::launch(|dir| self.serve(dir, id, roles, lines))
    }

    /// Starts a stopped node on its old directory, and does not wait until it is ready.
    pub fn launch_again(&self, node: &mut Node, id: i32, roles: &str, lines: &str) {
        node.process = Process::spawn(&mut self.serve(&node.dir(), id, roles, lines));
    }
}

/// Creates a topic of one partition with a replica on each of the `brokers`, and waits until all have a record.
pub fn assert_replicates(brokers: &[Node]) {
    let topic = NewTopic {
        replication_factor: brokers.len() as i16,
        ..new_topic(1, &[("min.insync.replicas", &brokers.len().to_string())])
    };
    let created = brokers[0].connect().create(topic);
    assert_eq!(created.error_code, ErrorCode::NONE, "{created:?}");
    brokers[0].run(&format!("produce {}", created.name), "a\n");
    for broker in brokers {
        let segment = broker.dir().join(format!("raudal-data/{}-0", created.name));
        wait_for("the replica", || segment.is_dir().then_some(()));
    }
}

#[test]
fn controllers_vote_but_hold_nothing_and_create_topics_as_the_brokers_files_say() {
    let files = Files::new(&[1, 2, 3]);
    let of_brokers = "num.partitions=4\ndefault.replication.factor=2\nmin.insync.replicas=2";
    let mut controllers = [1, 2, 3].map(|id| files.launch(id, "controller", "num.partitions=1"));
    let mut brokers = [4, 5].map(|id| files.launch(id, "broker", of_brokers));
    controllers
        .iter_mut()
        .chain(&mut brokers)
        .for_each(Node::wait_until_ready);
    assert!(controllers.iter().all(|node| node.brokers.is_empty()));
    let mut connection = brokers[0].connect();
    let leader = wait_for("the quorum", || {
        let (leader, voters, observers) = connection.quorum()?;
        (voters == [1, 2, 3] && observers == [4, 5] && connection.live_brokers() == [4, 5]).then_some(leader)
    });
    assert_eq!(connection.call(&MetadataRequest::default()).controller_id.0, 4);
    brokers[0].run("cluster status --wait", "");

    let with_factor = |replication_factor| NewTopic {
        replication_factor,
        ..new_topic(-1, &[])
    };
    let created = connection.create(with_factor(-1));
    assert_eq!((created.num_partitions, created.replication_factor), (4, 2));
    for partition in connection.describe(&created.name).partitions {
        let mut replicas = numbers(&partition.replica_nodes);
        replicas.sort_unstable();
        assert_eq!(replicas, [4, 5]);
    }
    assert_eq!(
        connection.create(with_factor(3)).error_code,
        ErrorCode::INVALID_REPLICATION_FACTOR
    );

    controllers[leader as usize - 1].stop(Stop::Terminate);
    wait_for("the controller to be shown as down", || {
        let mut command = brokers[0].spawn("cluster status --json", "");
        command.wait();
        let status: serde_json::Value = serde_json::from_slice(&command.stdout()).ok()?;
        (status["problems"] == serde_json::json!([format!("node {leader} is down")])).then_some(())
    });
    assert_replicates(&brokers);
    assert_eq!(brokers[0].doctor().figure("too-few-voters", "tolerated"), 0);
    // A node with `process.roles=broker` does not take over a vote.
    assert_eq!(connection.unregister(leader), ErrorCode::INVALID_REQUEST);
    let removal = brokers[0].run_json(&format!("cluster unregister {leader} --force"));
    assert_eq!(removal[0]["voters"].as_array().unwrap().len(), 2);
}

#[test]
fn a_node_with_replicas_cannot_become_only_a_controller() {
    let (files, lines) = (Files::new(&[1]), "offsets.topic.replication.factor=2");
    let mut node = files.launch(1, "broker,controller", lines);
    node.wait_until_ready();
    node.topic(1, &[]);
    node.stop(Stop::Terminate);
    files.launch_again(&mut node, 1, "controller", lines);
    node.process.assert_fails_with(&["node 1 holds replicas"]);
    files.launch_again(&mut node, 1, "broker,controller", lines);
    node.wait_until_ready();
}

#[test]
fn a_controller_that_its_bootstrap_servers_name_alone_takes_in_a_broker() {
    let files = Files::new(&[1]);
    let lines = format!(
        "controller.quorum.voters=\ncontroller.quorum.bootstrap.servers={}",
        files.address(1)
    );
    let controller = files.launch(
        1,
        "controller",
        &(lines + "\nlog.dirs=unused\nmetadata.log.dir=kept"),
    );
    let mut broker = files.launch(2, "broker", "");
    broker.wait_until_ready();
    assert_replicates(&[broker]);
    assert!(
        controller.dir().join("kept/meta.properties").exists() && !controller.dir().join("unused").exists()
    );
}

#[test]
fn a_controller_takes_no_listener_for_clients_and_must_be_a_voter() {
    assert_refused(
        "process.roles=controller",
        &[":1: listeners", "serves no clients", "must list it"],
    );
}
