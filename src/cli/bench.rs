//! `raudal bench`: runs the load generator and prints its report.

use std::fs::File;
use std::io::{self, Write};

use clap::Args;

use super::{ClientArgs, Outcome, Target};
use crate::client::Options;
use crate::tools::bench::{self, Workload};

#[derive(Args)]
pub struct BenchArgs {
    #[command(flatten)]
    client: ClientArgs,
    #[command(subcommand)]
    workload: Workload,
}

pub fn run(args: BenchArgs) -> Outcome {
    let defaults = Options { client_id: "raudal-bench".to_owned(), ..Options::default() };
    let Target { bootstrap, options } = args.client.target_as(defaults)?;
    // The first signal stops the run and lets it delete its topic. A second signal ends the process at once.
    let interrupted = super::interrupt::watch()?;
    // Created first, so that a bad path does not cost a whole run.
    let hdr_log =
        args.workload.common().hdr_log.as_ref().map(|path| {
            File::create(path).map_err(|error| format!("cannot create {}: {error}", path.display()))
        });
    let hdr_log = hdr_log.transpose()?;
    let report = bench::run(&bootstrap, options, &args.workload, &interrupted)?;
    let text = if args.client.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
    io::stdout().write_all(text.as_bytes())?;
    Ok(hdr_log.map_or(Ok(()), |mut file| report.write_hdr_log(&mut file))?)
}
