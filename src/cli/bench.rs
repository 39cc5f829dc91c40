//! `raudal bench`: runs the load generator and prints its reports.

use std::error::Error;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Subcommand};
use serde::Serialize;

use super::{ClientArgs, CommandResult, Target};
use crate::client::Options;
use crate::tools::bench::{self, BenchError, CommonSettings, Comparison, Report, Runs, Search, Workload};

/// The exit status if a run missed its `--rate`, or a search found no rate. The report is printed all the same.
const TOO_SLOW: u8 = 3;

#[derive(Args)]
pub struct BenchArgs {
    #[command(flatten)]
    client: ClientArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Run(Workload),
    /// Find the highest rate at which the cluster holds a latency
    Search(Search),
    /// Compare runs that were saved with --json
    Compare {
        /// Files with one or more runs each. The ratios are to the first file
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

pub fn run(BenchArgs { client, command }: BenchArgs) -> Result<ExitCode, Box<dyn Error>> {
    let was_fast_enough = match command {
        Command::Run(workload) => run_repeatedly(&client, &workload)?,
        Command::Search(settings) => search(&client, &settings)?,
        Command::Compare { files } => {
            let files: Vec<_> = files
                .iter()
                .map(|path| Runs::read(path))
                .collect::<Result<_, _>>()?;
            print(&client, &Comparison::new(&files))?;
            true
        }
    };
    Ok(ExitCode::from(if was_fast_enough { 0 } else { TOO_SLOW }))
}

/// Runs the workload `--repeats` times, and returns whether every run held its rate.
fn run_repeatedly(client: &ClientArgs, workload: &Workload) -> Result<bool, Box<dyn Error>> {
    let run = runner(client)?;
    let mut files = OutputFiles::create(workload.common())?;
    let mut reports = Vec::new();
    for _ in 0..workload.common().repeats {
        let report = run(workload)?;
        print(client, &report)?;
        if workload.common().repeats > 1 && !client.json {
            writeln!(io::stdout())?;
        }
        reports.push(report);
    }
    if reports.len() > 1 && !client.json {
        print(client, &Comparison::new(&[Runs::of("median (range)", &reports)]))?;
    }
    files.write(reports.iter(), || bench::runs_page(&reports))?;
    let missed = reports.iter().find_map(Report::missed_rate_message);
    missed.iter().for_each(|message| eprintln!("error: {message}"));
    Ok(missed.is_none())
}

/// Runs a search, and returns whether any rate held the latency.
fn search(client: &ClientArgs, settings: &Search) -> Result<bool, Box<dyn Error>> {
    let run = runner(client)?;
    let mut files = OutputFiles::create(&settings.end_to_end.produce.common)?;
    let report = bench::search(settings, run, |step| eprintln!("{step}"))?;
    eprintln!();
    print(client, &report)?;
    files.write(report.runs(), || bench::search_page(&report))?;
    match report.failure {
        Some(failure) => Err(failure.into()),
        None => Ok(report.highest_rate.is_some()),
    }
}

/// Returns a function that makes one run against the cluster.
fn runner(client: &ClientArgs) -> Result<impl Fn(&Workload) -> Result<Report, BenchError>, Box<dyn Error>> {
    let defaults = Options {
        client_id: "raudal-bench".to_owned(),
        ..Options::default()
    };
    let Target { bootstrap, options } = client.target_with_defaults(defaults)?;
    // The first signal stops the run and lets it delete its topic. A second signal ends the process at once.
    let interrupted = super::interrupt::watch()?;
    Ok(move |workload: &Workload| bench::run(&bootstrap, options.clone(), workload, &interrupted))
}

fn print(client: &ClientArgs, report: &(impl Display + Serialize)) -> CommandResult {
    let text = if client.json {
        serde_json::to_string(report)? + "\n"
    } else {
        report.to_string()
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// The files of `--hdr-log` and `--html`. They are created before the first run, so that a bad path wastes no run.
struct OutputFiles {
    hdr_log: Option<File>,
    html: Option<File>,
}

impl OutputFiles {
    fn create(settings: &CommonSettings) -> Result<Self, String> {
        let create = |path: &Path| {
            File::create(path).map_err(|error| format!("cannot create {}: {error}", path.display()))
        };
        Ok(Self {
            hdr_log: settings.hdr_log.as_deref().map(create).transpose()?,
            html: settings.html.as_deref().map(create).transpose()?,
        })
    }

    fn write<'a>(
        &mut self,
        reports: impl Iterator<Item = &'a Report>,
        page: impl FnOnce() -> String,
    ) -> io::Result<()> {
        if let Some(file) = &mut self.hdr_log {
            bench::write_hdr_log(reports, file)?;
        }
        match &mut self.html {
            Some(file) => file.write_all(page().as_bytes()),
            None => Ok(()),
        }
    }
}
