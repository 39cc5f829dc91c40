//! Runs the binary as a child process, with its output in files.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tempfile::TempDir;

use super::{temp_dir, wait_for};

/// Returns a command for the binary, without the `RAUDAL_*` variables of the environment that runs the tests.
pub fn raudal() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_raudal"));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"RAUDAL_")) {
        command.env_remove(name);
    }
    command
}

/// A child process, which is killed when this is dropped. Its standard error is printed if the test has failed.
pub struct Process {
    child: Child,
    output: TempDir,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_into(command, None)
    }

    /// Starts a process like [`Self::spawn`], but sends its standard output to `stdout` if that is given.
    pub fn spawn_into(command: &mut Command, stdout: Option<Stdio>) -> Self {
        let output = temp_dir();
        let file = |name| Stdio::from(File::create(output.path().join(name)).unwrap());
        command
            .stdin(Stdio::piped())
            .stdout(stdout.unwrap_or(file("stdout")))
            .stderr(file("stderr"));
        Self {
            child: command.spawn().unwrap(),
            output,
        }
    }

    pub fn write_stdin(&mut self, bytes: &[u8]) {
        // The write fails if the process has already exited. The test then learns the cause from the exit status.
        let _ = self.child.stdin.as_mut().unwrap().write_all(bytes);
    }

    pub fn stdout(&self) -> Vec<u8> {
        fs::read(self.output.path().join("stdout")).unwrap()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join("stderr")).unwrap()).into()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends `SIGSTOP`, and waits until every thread has stopped.
    pub fn pause(&self) {
        self.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Closes standard input and waits for the exit.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.child.stdin.take();
        wait_for("the process to exit", || self.child.try_wait().unwrap())
    }

    /// Waits for a successful exit with nothing on standard error, and returns standard output.
    #[track_caller]
    pub fn assert_succeeds(&mut self) -> String {
        assert_eq!((self.wait().code(), self.stderr().as_str()), (Some(0), ""));
        String::from_utf8_lossy(&self.stdout()).into()
    }

    /// Waits for the process to exit with an error but no panic, and checks that its message contains each of `words`.
    #[track_caller]
    pub fn assert_fails_with(&mut self, words: &[&str]) {
        let status = self.wait();
        let message = self.stderr();
        assert!(
            matches!(status.code(), Some(1 | 2)) && !message.contains("panicked"),
            "{status}"
        );
        for word in words {
            assert!(message.contains(word), "the message lacks {word:?}");
        }
    }

    /// Returns the ids of the process's threads that have this name.
    pub fn threads(&self, name: &str) -> Vec<i32> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.child.id()))
            .unwrap()
            .flatten();
        let named = tasks.filter(|task| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
        });
        named
            .map(|task| task.file_name().to_str().unwrap().parse().unwrap())
            .collect()
    }

    /// Returns a size from `/proc/PID/status`, such as `VmRSS`.
    pub fn memory_bytes(&self, name: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * 1024
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!(
                "--- standard error of process {} ---\n{}",
                self.child.id(),
                self.stderr()
            );
        }
    }
}
