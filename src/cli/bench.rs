//! `raudal bench`: runs the load generator and prints its report.

use std::fs::File;
use std::io::{self, Write};

use clap::Args;

use super::{ClientArgs, CommandResult, Target};
use crate::client::Options;
use crate::tools::bench::{self, Workload};

#[derive(Args)]
pub struct BenchArgs {
    #[command(flatten)]
    client: ClientArgs,
    #[command(subcommand)]
    workload: Workload,
}

pub fn run(args: BenchArgs) -> CommandResult {
    let defaults = Options {
        client_id: "raudal-bench".to_owned(),
        ..Options::default()
    };
    let Target { bootstrap, options } = args.client.target_with_defaults(defaults)?;
    // The first signal stops the run and lets it delete its topic. A second signal ends the process at once.
    let interrupted = super::interrupt::watch()?;
    // The file is created before the run, so that a bad path does not waste a whole run.
    let mut hdr_log = None;
    if let Some(path) = &args.workload.common().hdr_log {
        hdr_log =
            Some(File::create(path).map_err(|error| format!("cannot create {}: {error}", path.display()))?);
    }
    let report = bench::run(&bootstrap, options, &args.workload, &interrupted)?;
    let text = if args.client.json {
        serde_json::to_string(&report)? + "\n"
    } else {
        report.to_string()
    };
    io::stdout().write_all(text.as_bytes())?;
    if let Some(file) = &mut hdr_log {
        report.write_hdr_log(file)?;
    }
    Ok(())
}
