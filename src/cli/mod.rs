//! The command line: it parses arguments and prints results. Each command has a file or a folder, and the
//! other files hold what the commands share.

mod acl;
mod audit;
mod backup;
mod bench;
mod cluster;
mod config;
mod connect;
mod consume;
mod doctor;
mod flag_values;
mod group;
mod interrupt;
mod key_flags;
mod log;
mod manual;
mod object_store_flags;
mod partitions;
mod password;
mod produce;
mod quota;
mod retry;
mod serve;
mod stdout;
mod text;
mod topic;
mod unreadable;
mod user;
mod variables;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
pub use connect::{ClientArgs, Target};

/// The result of a command. [`main`] prints an error and exits with status 1.
pub type CommandResult<T = ()> = Result<T, Box<dyn Error>>;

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
    /// Show or change the settings of a topic or a node, or the cluster's defaults
    Config(config::ConfigArgs),
    /// Show a cluster's health, and move replicas between its nodes and shards
    Cluster(cluster::ClusterArgs),
    /// Manage users, their passwords and their quotas
    User(user::UserArgs),
    /// List, set or unset the quotas of users, client ids and IP addresses
    Quota(quota::QuotaArgs),
    /// List, add or remove ACLs
    Acl(acl::AclArgs),
    /// Show who changed topics, settings, groups, users, ACLs or the cluster, and when
    Audit(audit::AuditArgs),
    /// Back up a running cluster, and restore it or single topics
    Backup(Box<backup::BackupArgs>),
    /// Examine a running cluster, or this host, and say what needs attention
    Doctor(doctor::DoctorArgs),
    /// Print or check the files of a stopped node, or import a stopped Kafka's
    Log(log::LogArgs),
    /// Measure any Kafka-compatible broker under load
    Bench(Box<bench::BenchArgs>),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command into a directory
    Man { dir: PathBuf },
}

impl Cli {
    fn run(self) -> Result<ExitCode, Box<dyn Error>> {
        let result = match self.command {
            Command::Serve(args) => serve::run(*args),
            Command::Topic(args) => topic::run(args),
            Command::Produce(args) => produce::run(args),
            Command::Consume(args) => consume::run(args),
            Command::Group(args) => group::run(args),
            Command::Config(args) => config::run(args),
            Command::Cluster(args) => cluster::run(args),
            Command::User(args) => user::run(args),
            Command::Quota(args) => quota::run(args),
            Command::Acl(args) => acl::run(args),
            Command::Audit(args) => audit::run(args),
            Command::Backup(args) => backup::run(*args),
            Command::Doctor(args) => return doctor::run(args),
            Command::Log(args) => log::run(args),
            Command::Bench(args) => return bench::run(*args),
            Command::Completions { shell } => manual::completions(shell),
            Command::Man { dir } => manual::pages(&dir),
        };
        result.map(|()| ExitCode::SUCCESS)
    }
}

/// Parses the command line, runs the command, and returns the process's exit status.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    // The errors of `serve` are printed unchanged, because it lists the mistakes in its configuration file on
    // several lines. Any other error may quote a name that a client chose, so its control characters are
    // escaped.
    let is_serve = matches!(cli.command, Command::Serve(_));
    if !is_serve {
        for unknown in variables::unknown(&variables::read())
            .iter()
            .filter(|unknown| unknown.is_misspelt)
        {
            eprintln!("warning: {}", text::printable(&unknown.message));
        }
    }
    cli.run().unwrap_or_else(|error| {
        eprintln!(
            "error: {}",
            if is_serve {
                error.to_string()
            } else {
                text::printable(error)
            }
        );
        ExitCode::FAILURE
    })
}
