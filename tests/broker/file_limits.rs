//! A node under the kernel's limits on files: too few descriptors, and a write that is refused.

use std::os::unix::process::CommandExt;

use raudal::protocol::wire::*;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::*;

fn start_under(resource: Resource, limit: u64, args: &[&str]) -> Node {
    Node::start_command(|dir| {
        let mut command = serve(dir, 1, args);
        let restrict = move || {
            Ok(setrlimit(
                resource,
                Rlimit {
                    current: Some(limit),
                    maximum: Some(limit),
                },
            )?)
        };
        // SAFETY: `restrict` only makes one system call, so it is safe between fork and exec.
        unsafe { command.pre_exec(restrict) };
        command
    })
}

#[test]
fn partitions_may_outnumber_the_descriptors() {
    const PARTITIONS: i32 = 600;
    let mut node = start_under(Resource::Nofile, 256, &["--fsync", "always"]);
    let topic = node.topic(PARTITIONS, &[]);
    let mut connection = node.connect();
    let sent = batch(&["one"]);
    let batches: Vec<_> = (0..PARTITIONS).map(|index| (index, &sent[..])).collect();
    let holes = vec![&sent[..]; batches.len()];
    connection.send(
        newest::<ProduceRequest>(),
        &topic.produce_request(-1, &batches),
        &holes,
    );
    let produced = connection.receive::<ProduceRequest>();
    let answers = &produced.responses[0].partition_responses;
    assert_eq!(
        answers
            .iter()
            .filter(|answer| !answer.error_code.0.is_error())
            .count(),
        batches.len()
    );

    let response = connection.call(&topic.fetch_request((0..PARTITIONS).map(|index| (index, 0))));
    let found: Vec<_> = connection
        .fetched(&response)
        .iter()
        .flat_map(|(_, bytes)| values(bytes))
        .collect();
    assert_eq!(found, vec!["one"; batches.len()]);
    node.stop(Stop::Terminate);
}

#[test]
fn a_failed_write_takes_one_partition_offline_until_a_restart_and_loses_nothing_acknowledged() {
    let mut node = start_under(Resource::Fsize, 1 << 20, &[]);
    let topic = node.topic(2, &[]);
    let mut failing = node.partition(&topic, 0);
    let large = bulky_batch(700_000);
    assert_eq!(failing.produce(&large), Ok(0));
    assert_eq!(failing.produce(&large), Err(ErrorCode::KAFKA_STORAGE_ERROR));
    assert_eq!(failing.fetch(0), Err(ErrorCode::KAFKA_STORAGE_ERROR));
    assert_eq!(node.partition(&topic, 1).produce(&large), Ok(0));
    let log = node.process.stderr();
    assert!(
        log.contains("-0/00000000000000000000.log: File too large") && log.contains("is offline"),
        "{log}"
    );

    node.restart(Stop::Kill);
    assert_eq!(node.partition(&topic, 0).produce(&large), Ok(1));
}
