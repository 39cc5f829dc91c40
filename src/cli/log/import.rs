//! `raudal log import`: parses the arguments of an import, and prints its report.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::progress_bar;
use crate::cli::CommandResult;
use crate::cli::flag_values::DEFAULT_DATA_DIR;
use crate::cli::stdout::Stdout;
use crate::cli::text::{cell, joined, write_line, write_table};
use crate::protocol::ids::NodeId;
use crate::tools::import::{Import, Options, Report, TopicReport, Totals};
use crate::util::text::printable;
use crate::util::words::count;

#[derive(Args)]
pub struct ImportArgs {
    /// Kafka's log.dirs, of one broker or of several in one cluster
    #[arg(value_name = "KAFKA_DIR", required = true, value_delimiter = ',')]
    log_dirs: Vec<PathBuf>,
    /// Kafka's server.properties, for its retention [default: topics without a retention.ms keep all their records]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The new data directory, which must be missing or empty
    #[arg(
        long,
        value_name = "DIR",
        env = "RAUDAL_DATA_DIR",
        default_value = DEFAULT_DATA_DIR
    )]
    data_dir: PathBuf,
    /// Kafka's metadata.log.dir [default: the newest metadata in the log directories]
    #[arg(long, value_name = "DIR")]
    metadata_dir: Option<PathBuf>,
    /// The id of the node that will serve the data directory
    #[arg(long, value_name = "N", env = "RAUDAL_NODE_ID", default_value_t = 1, value_parser = clap::value_parser!(u16).range(..=i64::from(NodeId::MAX.0)))]
    node_id: u16,
    /// Leave a topic out; may be repeated
    #[arg(long, value_name = "TOPIC", value_delimiter = ',')]
    exclude: Vec<String>,
    /// Go on although partitions are missing, out of sync or partly in remote storage
    #[arg(long)]
    partial: bool,
    /// Read and check everything, and write nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: ImportArgs, json: bool, out: &mut Stdout) -> CommandResult {
    let ImportArgs {
        log_dirs,
        config,
        data_dir,
        metadata_dir,
        node_id,
        exclude,
        partial,
        dry_run,
    } = args;
    let destination = data_dir.display().to_string();
    let import = Import::prepare(Options {
        log_dirs,
        metadata_dir,
        config,
        data_dir,
        node_id: NodeId(node_id),
        excluded: exclude,
        is_partial: partial,
        is_dry_run: dry_run,
    })?;
    let progress = progress_bar(import.work_bytes());
    let report = import.run(progress.clone());
    progress.finish_and_clear();
    let report = report?;
    if json {
        write_json(&report, out)
    } else {
        write_text(&report, &destination, dry_run, out)
    }
}

/// Prints the warnings, a table of the topics, and the totals. `destination` is the new data directory.
fn write_text(report: &Report, destination: &str, dry_run: bool, out: &mut Stdout) -> CommandResult {
    // The warnings come first. If standard output is a closed pipe, a write to it ends the command, and later warnings
    // would be lost.
    report
        .warnings()
        .for_each(|warning| eprintln!("warning: {}", printable(warning)));
    let rows = report.topics.iter().map(
        |TopicReport {
             name,
             partitions,
             records,
             bytes,
             settings,
             ..
         }| {
            let settings = joined(
                settings.iter().map(|(name, value)| format!("{name}={value}")),
                " ",
            );
            [
                name.clone(),
                partitions.to_string(),
                records.to_string(),
                bytes.to_string(),
                cell(Some(settings)),
            ]
        },
    );
    write_table(["TOPIC", "PARTITIONS", "RECORDS", "BYTES", "SETTINGS"], rows, out)?;
    let Totals {
        topics,
        records,
        groups,
        offsets,
        users,
        acls,
        quotas,
        ..
    } = report.totals;
    let summary = format!(
        "{} {} with {}, and {} with {}, into {destination}.",
        if dry_run { "Would import" } else { "Imported" },
        count(topics, "topic"),
        count(records, "record"),
        count(groups, "group"),
        count(offsets, "offset"),
    );
    write_line(summary, out)?;
    if users + acls + quotas > 0 {
        let access = format!(
            "With them come {}, {} and {}.{}",
            count(users, "user"),
            count(acls, "ACL"),
            count(quotas, "quota"),
            if acls > 0 {
                " Start the node with --acls, or with Kafka's authorizer.class.name."
            } else {
                ""
            },
        );
        write_line(access, out)?;
    }
    Ok(())
}

/// Prints one line of JSON for each warning and each topic, and one for the totals.
fn write_json(report: &Report, out: &mut Stdout) -> CommandResult {
    report
        .warnings()
        .try_for_each(|warning| write_line(json!({ "warning": warning }), out))?;
    report
        .topics
        .iter()
        .try_for_each(|topic| write_line(json!({ "topic": topic }), out))?;
    Ok(writeln!(out, "{}", json!({ "totals": report.totals }))?)
}
