//! Starts the two brokers to compare, with the same settings: one Kafka, and a node of one shard.

use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use raudal::client::{Cluster, Options};
use raudal::protocol::wire::*;
use tempfile::TempDir;

use crate::support::{Node, OK, Process, temp_dir, wait_for};

const SETTINGS: [&str; 4] = [
    "auto.create.topics.enable=false",
    "group.initial.rebalance.delay.ms=0",
    "offsets.topic.num.partitions=1",
    "transaction.state.log.num.partitions=1",
];
/// These turn ACLs on, and make Kafka quicker and its assignments independent of timing.
const KAFKA_SETTINGS: &[&str] = &[
    "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users=User:ANONYMOUS",
    "controller.quorum.append.linger.ms=0",
    "group.coordinator.append.linger.ms=0",
    "group.consumer.assignment.interval.ms=0",
    "group.consumer.assignor.offload.enable=false",
    "group.share.assignment.interval.ms=0",
    "group.share.assignor.offload.enable=false",
    "share.coordinator.append.linger.ms=0",
    "share.coordinator.state.topic.num.partitions=1",
    "log.cleaner.dedupe.buffer.size=2097152",
];
/// How long Kafka may take to start. The first start also downloads it.
const START_TIME: Duration = Duration::from_secs(600);

pub fn node() -> Node {
    let settings = SETTINGS.iter().flat_map(|setting| ["--set", setting]);
    Node::start(
        1,
        &Vec::from_iter(settings.chain(["--acls", "--superuser", "ANONYMOUS"])),
    )
}

pub struct Kafka {
    process: Process,
    port: u16,
    _dir: TempDir,
}

impl Kafka {
    pub fn launch() -> Self {
        // Kafka's controller takes the next port. Both ports are below the ephemeral range, so no outgoing connection
        // takes them.
        let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
        let port = wait_for("two ports", || {
            Some(fastrand::u16(16_384..32_000)).filter(|&at| is_free(at) && is_free(at + 1))
        });
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/kafka"));
        let dir = temp_dir();
        command
            .arg("serve")
            .arg(dir.path())
            .arg(port.to_string())
            .args(SETTINGS)
            .args(KAFKA_SETTINGS);
        // The run is too short for the JVM's optimising compiler to pay off.
        command
            .env("KAFKA_HEAP", "512m")
            .env("KAFKA_LOG", "FATAL")
            .env("KAFKA_JAVA_FLAGS", "-XX:TieredStopAtLevel=1");
        Self {
            process: Process::spawn(&mut command),
            port,
            _dir: dir,
        }
    }

    /// Waits until Kafka listens, and returns its address.
    pub fn address(&mut self) -> String {
        let address = format!("127.0.0.1:{}", self.port);
        let deadline = Instant::now() + START_TIME;
        while TcpStream::connect(&address).is_err() {
            assert!(
                !self.process.has_exited() && Instant::now() < deadline,
                "Kafka did not start"
            );
            std::thread::sleep(Duration::from_millis(50));
        }
        address
    }
}

/// Waits until the group and transaction coordinators at `address` serve, and returns the address.
pub fn prepared(address: String) -> String {
    let mut cluster = Cluster::connect(&address, Options::default()).unwrap();
    cluster
        .retry(|cluster| cluster.committed_offsets("first"))
        .unwrap();
    let broker = cluster.any_broker().unwrap();
    wait_for("the transaction coordinator", || {
        let find = FindCoordinatorRequest {
            key_type: 1,
            coordinator_keys: vec!["first".into()],
            ..Default::default()
        };
        broker.call(&find).unwrap();
        let transactional_id = Some("first".into());
        let init = InitProducerIdRequest {
            transactional_id,
            transaction_timeout_ms: 1000,
            ..Default::default()
        };
        (broker.call(&init).unwrap().error_code == OK).then_some(())
    });
    address
}
