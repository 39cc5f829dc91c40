//! The command line: one file per command.

mod bench;
mod cluster;
mod connect;
mod consume;
mod group;
mod interrupt;
mod log;
mod patience;
mod produce;
mod record_json;
mod records;
mod serve;
mod text;
mod topic;

use std::error::Error;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
pub use connect::{ClientArgs, Target};

/// What every command returns.
pub type Outcome = Result<(), Box<dyn Error>>;

/// A Kafka-compatible log broker
#[derive(Parser)]
#[command(name = "raudal", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a broker
    Serve(Box<serve::ServeArgs>),
    /// Create, list, describe, change or delete topics
    Topic(topic::TopicArgs),
    /// Send each line of standard input as a record
    Produce(produce::ProduceArgs),
    /// Print a topic's records
    Consume(consume::ConsumeArgs),
    /// List, describe, reset or delete consumer groups
    Group(group::GroupArgs),
    /// Show a cluster's health, and move replicas between its nodes and shards
    Cluster(cluster::ClusterArgs),
    /// Print or check the files of a stopped node
    Log(log::LogArgs),
    /// Measure any Kafka-compatible broker under load
    Bench(Box<bench::BenchArgs>),
}

impl Cli {
    fn run(self) -> Outcome {
        match self.command {
            Command::Serve(args) => serve::run(*args),
            Command::Topic(args) => topic::run(args),
            Command::Produce(args) => produce::run(args),
            Command::Consume(args) => consume::run(args),
            Command::Group(args) => group::run(args),
            Command::Cluster(args) => cluster::run(args),
            Command::Log(args) => log::run(args),
            Command::Bench(args) => bench::run(*args),
        }
    }
}

pub fn main() -> ExitCode {
    match Cli::try_parse().map_or_else(|error| error.exit(), Cli::run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
