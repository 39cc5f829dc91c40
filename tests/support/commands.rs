//! Runs the `raudal` client commands against a node.

use std::process::Command;

use super::{Node, Process, raudal};

impl Node {
    /// Returns a client command that connects to this node. `words` are its arguments, separated by spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = raudal();
        command
            .args(words.split(' '))
            .args(["--bootstrap", &self.address()]);
        command
    }

    /// Starts a client command and writes `input` to its standard input, which stays open.
    pub fn spawn(&self, words: &str, input: impl AsRef<[u8]>) -> Process {
        let mut process = Process::spawn(&mut self.command(words));
        process.write_stdin(input.as_ref());
        process
    }

    /// Runs a client command and returns its output. The command must succeed and write nothing to standard error.
    #[track_caller]
    pub fn run(&self, words: &str, input: impl AsRef<[u8]>) -> String {
        self.spawn(words, input).assert_succeeds()
    }

    /// Runs a client command with `--json`, and returns each line of its output, parsed.
    #[track_caller]
    pub fn run_json(&self, words: &str) -> Vec<serde_json::Value> {
        let output = self.run(&format!("{words} --json"), "");
        output
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Starts a stopped node of one shard on its previous port, so that running clients can reconnect.
    pub fn start_again_on_its_port(&mut self) {
        self.start_again(1, &["--listen", &self.address()]);
    }
}
