//! Running `raudal doctor`, reading its report, and following its remedies.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use super::{Node, Process, sorted};

/// A short interval, and a timeout that a busy machine does not reach.
pub const DOCTOR: &str = "doctor --interval 200ms --timeout 20s";

#[derive(Debug)]
pub struct Diagnosis(pub Value);

impl Diagnosis {
    /// Runs a doctor command, whose exit status must agree with its report.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let mut process = Process::spawn(command.arg("--json"));
        let status = process.wait().code();
        let report = Self(serde_json::from_slice(&process.stdout()).unwrap());
        let is_complete = report.gaps().iter().all(|gap| gap.starts_with("limit"));
        let expected = if report.ids().is_empty() { i32::from(!is_complete) } else { 3 };
        assert_eq!(status, Some(expected), "{report:#?}");
        report
    }

    pub fn ids(&self) -> Vec<&str> {
        sorted(self.0["findings"].as_array().unwrap().iter().map(|finding| finding["id"].as_str().unwrap()))
    }

    /// Each as its cause and what it is about.
    pub fn gaps(&self) -> Vec<String> {
        let word =
            |gap: &Value| format!("{}: {}", gap["cause"].as_str().unwrap(), gap["what"].as_str().unwrap());
        sorted(self.0["unchecked"].as_array().unwrap().iter().map(word))
    }

    /// Checks that everything was examined, and that exactly this was found.
    #[track_caller]
    pub fn finds(self, ids: &[&str]) -> Self {
        assert!(self.ids() == ids && self.gaps().is_empty(), "{:#}", self.0);
        self
    }

    #[track_caller]
    pub fn finding(&self, id: &str) -> &Value {
        let found = self.0["findings"].as_array().unwrap().iter().find(|finding| finding["id"] == id);
        found.unwrap_or_else(|| panic!("no {id} in {:#}", self.0))
    }

    #[track_caller]
    pub fn figure(&self, id: &str, name: &str) -> i64 {
        self.finding(id)["figures"][name].as_i64().expect(name)
    }

    #[track_caller]
    pub fn text(&self, id: &str, field: &str) -> &str {
        self.finding(id)[field].as_str().expect(field)
    }
}

impl Node {
    #[track_caller]
    pub fn doctor(&self) -> Diagnosis {
        Diagnosis::of(&mut self.command(DOCTOR))
    }

    /// Pastes a finding's command that begins with `start` into a shell.
    #[track_caller]
    pub fn follow(&self, diagnosis: &Diagnosis, id: &str, start: &str) {
        let remedy = diagnosis.text(id, "remedy");
        let line = remedy.split('`').find(|part| part.starts_with(start)).expect(remedy);
        let binaries = Path::new(env!("CARGO_BIN_EXE_raudal")).parent().unwrap();
        let mut shell = Command::new("/bin/bash");
        shell.args(["-c", line]).env_clear().env("PATH", binaries).env("RAUDAL_BOOTSTRAP", self.address());
        assert!(Process::spawn(&mut shell).wait().success(), "{line}");
    }
}

/// Repeats `step` on another thread for as long as `watch` runs.
pub fn during<T>(mut step: impl FnMut() + Send, watch: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);

    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                step();
            }
        });
        watch()
    })
}
