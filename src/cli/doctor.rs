//! `raudal doctor`: examines a cluster or this host, prints the report, and chooses the exit status.

use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, value_parser};

use super::ClientArgs;
use super::connect::Target;
use super::stdout::{Stdout, print};
use super::text::{write_json, write_line};
use crate::cli::flag_values::DEFAULT_DATA_DIR;
use crate::client::{self, Cluster};
use crate::config::units;
use crate::runtime::io_mode::IoMode;
use crate::tools::doctor::{self, Options, Report, Severity};
use crate::util::words::count;

/// The exit status when there are findings. Status 1 means that the examination failed, and 2 that the
/// arguments were invalid.
const EXIT_WITH_FINDINGS: u8 = 3;

#[derive(Args)]
pub struct DoctorArgs {
    /// The pause between the two samples that rates come from, such as 30s
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration, conflicts_with = "host")]
    interval: Duration,
    /// How long to wait for each connection and each answer
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration, conflicts_with = "host")]
    timeout: Duration,
    /// Examine this host instead of a cluster: io_uring, limits, file system and CPU governor
    #[arg(long)]
    host: bool,
    /// With --host: where the node keeps its data. May be repeated
    #[arg(
        long,
        value_name = "DIR",
        env = "RAUDAL_DATA_DIR",
        default_value = DEFAULT_DATA_DIR
    )]
    data_dir: Vec<PathBuf>,
    /// With --host: how many shards the node runs [default: one for each CPU]
    #[arg(long, value_name = "N", env = "RAUDAL_SHARDS", value_parser = value_parser!(u16).range(1..))]
    shards: Option<u16>,
    /// With --host: what does the node's disk I/O
    #[arg(long, value_enum, env = "RAUDAL_IO", default_value_t)]
    io: IoMode,
    #[command(flatten)]
    client: ClientArgs,
}

/// Parses `--interval` and `--timeout`.
fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let time = units::duration(text)?;
    let is_sensible = (Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&time);
    is_sensible
        .then_some(time)
        .ok_or("expected a time from 100ms to 1h")
}

pub fn run(args: DoctorArgs) -> Result<ExitCode, Box<dyn Error>> {
    let DoctorArgs {
        interval, timeout, ..
    } = args;
    let report = if args.host {
        doctor::host::examine(&args.data_dir, args.shards, args.io)?
    } else {
        let Target { bootstrap, options } = args.client.target()?;
        let options = client::Options {
            connect_timeout: timeout,
            request_timeout: timeout,
            ..options
        };
        doctor::examine(
            &mut Cluster::connect(&bootstrap, options)?,
            &Options { interval, timeout },
            None,
        )?
    };
    print(|out| {
        Ok(if args.client.json {
            write_json(&report, out)
        } else {
            write_report(&report, out)
        }?)
    })?;
    match (report.findings.is_empty(), report.is_complete()) {
        (false, _) => Ok(ExitCode::from(EXIT_WITH_FINDINGS)),
        (true, true) => Ok(ExitCode::SUCCESS),
        (true, false) => Err("the examination is incomplete".into()),
    }
}

/// Prints the report as text: the findings, the checks that could not run, and a summary.
fn write_report(report: &Report, out: &mut Stdout) -> io::Result<()> {
    write_line(format!("Examined {}.", report.examined), out)?;
    for finding in &report.findings {
        let severity = match finding.severity {
            Severity::Warning => "WARNING",
            Severity::Critical => "CRITICAL",
        };
        writeln!(out)?;
        write_line(format!("{severity} {}: {}", finding.id, finding.subject), out)?;
        write_line(format!("  Evidence: {}", finding.evidence), out)?;
        write_line(format!("  Remedy:   {}", finding.remedy), out)?;
    }
    if !report.unchecked.is_empty() {
        writeln!(out, "\nNot checked:")?;
    }
    for gap in &report.unchecked {
        write_line(format!("  {} ({}): {}", gap.what, gap.count, gap.reason), out)?;
    }
    match (report.findings.len(), report.unchecked.is_empty()) {
        (0, true) => writeln!(out, "No findings."),
        (0, false) => writeln!(out, "\nNo findings in what was checked."),
        (findings, _) => writeln!(out, "\n{}.", count(findings, "finding")),
    }
}
