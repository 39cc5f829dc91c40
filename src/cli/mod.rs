//! The command line: one file per command, and the arguments that the client commands share.

mod bench;
mod cluster;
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

use clap::{Args, Parser, Subcommand};

use crate::client::{self, Cluster};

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

/// The arguments of every command that talks to a broker.
#[derive(Args, Clone, Debug)]
pub struct ClientArgs {
    /// A broker to start from, or several separated by commas
    #[arg(
        long,
        global = true,
        value_name = "HOST:PORT",
        env = "RAUDAL_BOOTSTRAP",
        default_value = "127.0.0.1:9092"
    )]
    pub bootstrap: String,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    pub json: bool,
}

impl ClientArgs {
    pub fn connect(&self) -> client::Result<Cluster> {
        Cluster::connect(&self.bootstrap, client::Options::default())
    }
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
