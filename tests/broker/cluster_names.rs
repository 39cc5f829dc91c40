//! Host names in `--peers`: several addresses, addresses that change, and lookups that fail or hang.

use std::fs;
use std::path::Path;
use std::process::Command;

use raudal::protocol::wire::NewTopic;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use tempfile::TempDir;

use crate::support::*;

/// A cluster in which node 1 is a voter and finds node 2 by the name `second`. Its resolver uses only a hosts file, and
/// no name server.
struct Names {
    dir: TempDir,
    planned: Cluster,
}

impl Names {
    fn new() -> Self {
        let dir = temp_dir();
        fs::write(dir.path().join("nsswitch.conf"), "hosts: files\n").unwrap();
        Self {
            dir,
            planned: Cluster::unstarted(1, &[]),
        }
    }

    fn point_to(&self, addresses: &[&str]) {
        let lines: String = addresses
            .iter()
            .map(|address| format!("{address} second\n"))
            .collect();
        fs::write(self.dir.path().join("hosts"), lines).unwrap();
    }

    /// Makes every lookup hang, by making the hosts file a pipe that nobody writes to.
    fn hang(&self) {
        mknodat(CWD, self.dir.path().join("hosts"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    }

    fn first(&self, data_dir: &Path) -> Command {
        let second = self.planned.cluster_address(2).replace("127.0.1.2", "second");
        let peers = format!("--peers=1@{},2@{second}", self.planned.cluster_address(1));
        let mount = |file: &str| {
            format!(
                "mount --bind '{}' /etc/{file}",
                self.dir.path().join(file).display()
            )
        };
        let mounts = ["hosts", "nsswitch.conf"].map(mount).join(" && ");
        let mut command = with_mounts(&mounts, &serve(data_dir, 1, &[&peers]));
        command.env("RESOLV_MULTI", "on");
        command
    }

    /// Returns the command for node 2, with its cluster port on 127.0.1.`host`.
    fn second(&self, data_dir: &Path, host: i32) -> Command {
        let [first, own] = [1, host].map(|id| self.planned.cluster_address(id));
        serve(
            data_dir,
            1,
            &["--node-id=2", &format!("--peers=1@{first},2@{own}")],
        )
    }
}

#[test]
fn a_node_tries_every_address_keeps_the_last_answer_and_follows_a_new_one() {
    let names = Names::new();
    names.point_to(&["127.0.0.9", "127.0.1.2"]);
    let mut first = Node::launch(|dir| names.first(dir));
    let mut second = Node::start_command(|dir| names.second(dir, 2));
    first.wait_until_ready();

    // With two voters, the second node becomes ready only once the first has connected to it.
    second.stop(Stop::Kill);
    names.point_to(&[]);
    first.wait_for_log("WARN cannot resolve second");
    first.wait_for_log("going on with its last addresses, [127.0.0.9, 127.0.1.2]");
    second.process = Process::spawn(&mut names.second(&second.dir(), 2));
    second.wait_until_ready();

    second.stop(Stop::Kill);
    names.point_to(&["127.0.1.3"]);
    second.process = Process::spawn(&mut names.second(&second.dir(), 3));
    second.wait_until_ready();
}

#[test]
fn lookups_that_hang_are_logged_and_hold_up_no_work_on_the_disk() {
    let names = Names::new();
    names.hang();
    let mut first = Node::launch(|dir| names.first(dir));
    first.wait_for_log("no name server has answered for second yet");
    first.stop(Stop::Terminate);

    // After a standalone start the node is the only voter in its metadata, so it serves without the second node.
    first.start_again(1, &[]);
    first.stop(Stop::Terminate);
    first.process = Process::spawn(&mut names.first(&first.dir()));
    first.wait_until_ready();
    first.wait_for_log("WARN resolving second is slow");
    assert_eq!(first.process.threads("resolver").len(), 1);
    let created = first.connect().create(NewTopic {
        replication_factor: 1,
        ..new_topic(1, &[])
    });
    assert_eq!(created.error_code, OK);
    first.stop(Stop::Terminate);
}
