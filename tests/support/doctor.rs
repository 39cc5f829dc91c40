//! Runs `raudal doctor`, reads its report, and runs the commands that it suggests.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use super::{Node, Process, sorted};

/// The doctor command, with a short sampling interval and a timeout that even a busy machine does not reach.
pub const DOCTOR: &str = "doctor --interval 200ms --timeout 20s";

/// The JSON report of one run of `raudal doctor`.
#[derive(Debug)]
pub struct DoctorReport(pub Value);

impl DoctorReport {
    /// Runs a doctor command and returns its report. Checks that the exit status agrees with the report.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let mut process = Process::spawn(command.arg("--json"));
        let status = process.wait().code();
        let report = Self(serde_json::from_slice(&process.stdout()).unwrap());
        let is_complete = report.unchecked().iter().all(|gap| gap.starts_with("limit"));
        let expected = if report.ids().is_empty() {
            i32::from(!is_complete)
        } else {
            3
        };
        assert_eq!(status, Some(expected), "{report:#?}");
        report
    }

    /// Returns the ids of the findings, sorted.
    pub fn ids(&self) -> Vec<&str> {
        sorted(
            self.0["findings"]
                .as_array()
                .unwrap()
                .iter()
                .map(|finding| finding["id"].as_str().unwrap()),
        )
    }

    /// Returns the checks that the doctor could not make, each as `cause: subject`, sorted.
    pub fn unchecked(&self) -> Vec<String> {
        let word = |gap: &Value| {
            format!(
                "{}: {}",
                gap["cause"].as_str().unwrap(),
                gap["what"].as_str().unwrap()
            )
        };
        sorted(self.0["unchecked"].as_array().unwrap().iter().map(word))
    }

    /// Asserts that every check was made, and that the findings have exactly these ids.
    #[track_caller]
    pub fn finds(self, ids: &[&str]) -> Self {
        assert!(self.ids() == ids && self.unchecked().is_empty(), "{:#}", self.0);
        self
    }

    #[track_caller]
    pub fn finding(&self, id: &str) -> &Value {
        let found = self.0["findings"]
            .as_array()
            .unwrap()
            .iter()
            .find(|finding| finding["id"] == id);
        found.unwrap_or_else(|| panic!("no {id} in {:#}", self.0))
    }

    /// Returns one of the numbers that a finding reports.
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
    pub fn doctor(&self) -> DoctorReport {
        DoctorReport::of(&mut self.command(DOCTOR))
    }

    /// Runs in a shell the command that begins with `start` in the remedy of finding `id`.
    #[track_caller]
    pub fn run_remedy(&self, report: &DoctorReport, id: &str, start: &str) {
        let remedy = report.text(id, "remedy");
        let line = remedy
            .split('`')
            .find(|part| part.starts_with(start))
            .expect(remedy);
        let binaries = Path::new(env!("CARGO_BIN_EXE_raudal")).parent().unwrap();
        let mut shell = Command::new("/bin/bash");
        shell
            .args(["-c", line])
            .env_clear()
            .env("PATH", binaries)
            .env("RAUDAL_BOOTSTRAP", self.address());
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
