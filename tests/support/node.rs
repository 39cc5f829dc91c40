//! Runs `raudal serve` on free ports with a data directory of its own, and reads its log.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use raudal::protocol::ids::BrokerId;
use rustix::process::Signal;
use tempfile::TempDir;

use super::{Connection, Process, raudal, temp_dir, wait_for};

/// Returns the `serve` command. The node listens on free ports and has no HTTP port, unless `args` says otherwise.
/// It also leaves partitions on their shards, because the tests' connections do not follow a move.
pub fn serve(data_dir: &Path, shards: usize, args: &[&str]) -> Command {
    let mut command = raudal();
    command
        .arg("serve")
        .arg("--data-dir")
        .arg(data_dir)
        .args(["--shards", &shards.to_string()])
        .args(args);
    for default in [["--listen", "127.0.0.1:0"], ["--http", "off"]] {
        if !args.iter().any(|arg| arg.starts_with(default[0])) {
            command.args(default);
        }
    }
    if !args.iter().any(|arg| arg.starts_with("raudal.balance.shards")) {
        command.args(["--balance-shards", "false"]);
    }
    command
}

/// How a test stops a node: with `SIGTERM` or with `SIGKILL`.
#[derive(Clone, Copy, Debug)]
pub enum Stop {
    Terminate,
    Kill,
}

pub struct Node {
    pub process: Process,
    /// Each shard's broker id and port, in order of shard.
    pub brokers: Vec<(BrokerId, u16)>,
    dir: TempDir,
}

impl Node {
    pub fn start(shards: usize, args: &[&str]) -> Self {
        Self::start_command(|dir| serve(dir, shards, args))
    }

    /// Starts the command that `command` builds for a new data directory, and waits until the node is ready.
    pub fn start_command(command: impl FnOnce(&Path) -> Command) -> Self {
        let mut node = Self::launch(command);
        node.wait_until_ready();
        node
    }

    /// Starts a node like [`Self::start_command`], but does not wait until it is ready.
    pub fn launch(command: impl FnOnce(&Path) -> Command) -> Self {
        let dir = temp_dir();
        Self {
            process: Process::spawn(&mut command(dir.path())),
            brokers: Vec::new(),
            dir,
        }
    }

    /// Starts a stopped node on its old directory.
    pub fn start_again(&mut self, shards: usize, args: &[&str]) {
        self.process = Process::spawn(&mut serve(self.dir.path(), shards, args));
        self.wait_until_ready();
    }

    pub fn restart(&mut self, how: Stop) {
        self.stop(how);
        self.start_again(self.brokers.len(), &[]);
    }

    pub fn stop(&mut self, how: Stop) {
        let (signal, code) = match how {
            Stop::Terminate => (Signal::TERM, Some(0)),
            Stop::Kill => (Signal::KILL, None),
        };
        self.process.signal(signal);
        assert_eq!(self.process.wait().code(), code);
    }

    pub fn wait_until_ready(&mut self) {
        wait_for("the node to be ready", || {
            assert!(!self.process.has_exited(), "the node did not start");
            self.process
                .stderr()
                .split_whitespace()
                .any(|word| word == "ready")
                .then_some(())
        });
        self.find_brokers();
    }

    /// Fills `brokers` from the ports that the node has logged so far.
    pub fn find_brokers(&mut self) {
        let ids = self
            .logged("shard listening", "broker_id")
            .into_iter()
            .map(BrokerId);
        self.brokers = ids.zip(self.logged("shard listening", "port")).collect();
        self.brokers.sort();
    }

    /// Returns the value of `field` in each log line that contains `message`.
    pub fn logged<T: FromStr>(&self, message: &str, field: &str) -> Vec<T> {
        let value = |word: &str| word.strip_prefix(field)?.strip_prefix('=')?.parse().ok();
        let log = self.process.stderr();
        let lines = log.lines().filter(|line| line.contains(message));
        lines
            .map(|line| line.split_whitespace().find_map(value).expect(line))
            .collect()
    }

    /// Returns the sum over all shards of a counter that they log when they stop. The node must have been terminated.
    pub fn total(&self, counter: &str) -> usize {
        let counts = self.logged::<usize>("shard stopped", counter);
        assert_eq!(counts.len(), self.brokers.len());
        counts.iter().sum()
    }

    pub fn dir(&self) -> PathBuf {
        self.dir.path().into()
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.brokers[0].1)
    }

    /// Connects to the first shard.
    pub fn connect(&self) -> Connection {
        self.connect_to(self.brokers[0].0)
    }

    pub fn connect_to(&self, broker: BrokerId) -> Connection {
        Connection::open(
            self.brokers
                .iter()
                .find(|(id, _)| *id == broker)
                .expect("a listed broker")
                .1,
        )
    }
}
