//! Start-up: flags and variables, errors that say what to do, and the HTTP probes.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use raudal::protocol::ids::BrokerId;
use rustix::process::{Resource, Signal};

use crate::support::*;

#[track_caller]
fn assert_refused(shards: usize, args: &[&str], words: &[&str]) {
    Process::spawn(&mut serve(temp_dir().path(), shards, args)).assert_fails_with(words);
}

/// Starts a node after `restrict` has run in its process. `restrict` may only make system calls.
#[track_caller]
fn assert_refused_under(restrict: fn() -> io::Result<()>, words: &[&str]) {
    let dir = temp_dir();
    let mut command = serve(dir.path(), 2, &[]);
    // SAFETY: `restrict` neither allocates nor takes a lock, so it is safe between fork and exec.
    unsafe { command.pre_exec(restrict) };
    Process::spawn(&mut command).assert_fails_with(words);
}

#[test]
fn a_port_that_is_taken_is_named_with_its_flag() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = holder.local_addr().unwrap();
    for flag in ["--listen", "--http"] {
        assert_refused(
            1,
            &[flag, &address.to_string()],
            &[&address.port().to_string(), flag],
        );
    }
}

#[test]
fn a_second_node_shares_neither_the_port_nor_the_directory() {
    let node = Node::start(1, &[]);
    let mut same_dir = Process::spawn(&mut serve(&node.dir(), 1, &[]));
    assert_refused(1, &["--listen", &node.address()], &["--listen"]);
    same_dir.assert_fails_with(&[node.dir().to_str().unwrap(), "--data-dir"]);
    node.connect().assert_serves();
}

#[test]
fn ports_that_overlap_or_run_out_are_refused() {
    assert_refused(
        2,
        &["--listen", "127.0.0.1:29092", "--shard-port-step", "0"],
        &["--shard-port-step"],
    );
    assert_refused(
        2,
        &["--listen", "127.0.0.1:29092", "--http", "127.0.0.1:29192"],
        &["29192", "--http"],
    );
    assert_refused(2, &["--listen", "127.0.0.1:65500"], &["--shard-port-step"]);
}

#[test]
fn a_bad_setting_is_named() {
    assert_refused(1, &["--set", "num.partition=3"], &["num.partitions"]);
    assert_refused(1, &["--set", "num.partitions=many"], &["num.partitions", "many"]);
    assert_refused(1, &["--set", "num.partitions=0"], &["num.partitions"]);
    assert_refused(1, &["--set", "num.partitions"], &["="]);
    assert_refused(1, &["--node-id", "1000"], &["--node-id", "999"]);
    assert_refused(0, &[], &["--shards"]);
}

#[test]
fn a_directory_belongs_to_one_node_id() {
    let mut node = Node::start(1, &[]);
    node.stop(Stop::Terminate);
    Process::spawn(&mut serve(&node.dir(), 1, &["--node-id", "2"])).assert_fails_with(&["--node-id"]);
}

#[test]
fn too_few_open_files_are_explained() {
    assert_refused_under(|| limit(Resource::Nofile, 20), &["ulimit -n"]);
}

#[test]
fn a_variable_sets_a_flag_and_the_flag_beats_it() {
    for (args, id) in [(&[][..], 5), (&["--node-id", "6"], 6)] {
        let node = Node::start_command(|dir| {
            let mut command = serve(dir, 1, args);
            command.env("RAUDAL_NODE_ID", "5").env("RAUDAL_SHARDS", "3");
            command
        });
        assert_eq!((node.brokers.len(), node.brokers[0].0), (1, BrokerId(id)));
    }
}

#[test]
fn the_signals_of_a_closed_terminal_and_of_log_rotation_do_not_end_the_node() {
    let mut node = Node::start(1, &[]);
    for (signal, name) in [
        (Signal::HUP, "SIGHUP"),
        (Signal::USR1, "SIGUSR1"),
        (Signal::USR2, "SIGUSR2"),
    ] {
        node.process.signal(signal);
        node.wait_for_log(&format!("ignoring {name}"));
        node.connect().assert_serves();
    }
    node.stop(Stop::Terminate);
}

#[test]
fn http_serves_health_and_readiness() {
    let node = Node::start(1, &["--http", "127.0.0.1:0"]);
    let address = node.logged::<String>("http listening", "address").remove(0);
    let status = |path| {
        let mut stream = TcpStream::connect(&address).unwrap();
        let mut reply = String::new();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        write!(
            stream,
            "GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n"
        )
        .unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply.split(' ').nth(1).unwrap().to_owned()
    };
    assert_eq!(["/health", "/ready", "/other"].map(status), ["200", "200", "404"]);
}

/// Returns the paths at or under `path` that give any permission to the group or to others.
fn open_to_others(path: &Path) -> Vec<PathBuf> {
    let is_open = fs::metadata(path).unwrap().permissions().mode() & 0o077 != 0;
    let entries = fs::read_dir(path).into_iter().flatten();
    let below = entries.flat_map(|entry| open_to_others(&entry.unwrap().path()));
    is_open
        .then(|| path.to_owned())
        .into_iter()
        .chain(below)
        .collect()
}

#[test]
fn the_data_is_private_whatever_the_umask_and_whatever_an_older_release_left() {
    let open_up = |path: &Path| fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    let mut node = Node::start_command(|dir| {
        open_up(dir);
        let mut command = serve(dir, 1, &[]);
        let allow_all = || {
            rustix::process::umask(rustix::fs::Mode::empty());
            Ok(())
        };
        // SAFETY: `allow_all` makes one system call, so it is safe between fork and exec.
        unsafe { command.pre_exec(allow_all) };
        command
    });
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["secret"]));
    node.stop(Stop::Terminate);
    let dir = node.dir();
    let nothing = Vec::<PathBuf>::new();
    assert_eq!(open_to_others(&dir), nothing);

    let own = ["metadata", "journal", &format!("{}-0", partition.topic.name)];
    let foreign = dir.join("www");
    for is_shared in [false, true] {
        if is_shared {
            fs::create_dir(&foreign).unwrap();
            open_up(&foreign);
        }
        own.iter().chain(&[""]).for_each(|name| open_up(&dir.join(name)));
        node.start_again(1, &[]);
        node.stop(Stop::Terminate);
        let left_open = if is_shared {
            vec![dir.clone(), foreign.clone()]
        } else {
            Vec::new()
        };
        assert_eq!(open_to_others(&dir), left_open);
    }
}
