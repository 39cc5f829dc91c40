//! The client commands, run against a node.

use std::process::Command;

use super::{Node, Process, raudal};

impl Node {
    /// A client command, from its words.
    pub fn command(&self, words: &str) -> Command {
        let mut command = raudal();
        command.args(words.split(' ')).args(["--bootstrap", &self.address()]);
        command
    }

    /// Starts a client command and gives it `input`, which stays open.
    pub fn spawn(&self, words: &str, input: impl AsRef<[u8]>) -> Process {
        let mut process = Process::spawn(&mut self.command(words));
        process.write_stdin(input.as_ref());
        process
    }

    /// The output of a client command, which must succeed without a complaint.
    #[track_caller]
    pub fn run(&self, words: &str, input: impl AsRef<[u8]>) -> String {
        self.spawn(words, input).assert_succeeds()
    }

    /// The JSON lines of a client command.
    #[track_caller]
    pub fn run_json(&self, words: &str) -> Vec<serde_json::Value> {
        let output = self.run(&format!("{words} --json"), "");
        output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Starts a stopped node of one shard where its clients knew it.
    pub fn start_again_on_its_port(&mut self) {
        self.start_again(1, &["--listen", &self.address()]);
    }
}
