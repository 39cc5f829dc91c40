//! `raudal backup`: creates, lists, verifies, prunes and restores backups.

use std::error::Error;
use std::time::Duration;

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::object_store_flags::ObjectStoreFlags;
use super::retry::RetryArgs;
use super::stdout::{self, Stdout};
use super::text::{joined, printable, write_json, write_line, write_table};
use super::{ClientArgs, CommandResult};
use crate::config::spelling::parse_assignment;
use crate::runtime::object_store::{StoreClient, StoreUrl};
use crate::tools::backup::{self, Problem, Repository, RestoreOptions, Totals};
use crate::util::words::{count, format_size};

/// How often progress is printed if standard error is not a terminal.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct BackupArgs {
    #[command(subcommand)]
    command: BackupCommand,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Subcommand)]
enum BackupCommand {
    /// Back up a running cluster, or resume an interrupted backup
    Create(CreateArgs),
    /// List the backups at a URL
    List(Source),
    /// Read a backup, and name every object that is missing or damaged
    Verify(VerifyArgs),
    /// Delete all but the newest backups
    Prune(PruneArgs),
    /// Fill a cluster that has no topics, or bring single topics into any cluster
    Restore(RestoreArgs),
}

#[derive(Args)]
struct Source {
    /// Where the backups are: s3://BUCKET/PREFIX or file:///DIRECTORY
    #[arg(long, value_name = "URL")]
    from: StoreUrl,
    #[command(flatten)]
    access: ObjectStoreFlags,
}

#[derive(Args)]
struct CreateArgs {
    /// Where the backups go: s3://BUCKET/PREFIX or file:///DIRECTORY
    #[arg(long, value_name = "URL")]
    to: StoreUrl,
    /// Upload everything again, as is needed after verify has found a damaged object
    #[arg(long)]
    full: bool,
    #[command(flatten)]
    retry: RetryArgs,
    #[command(flatten)]
    access: ObjectStoreFlags,
}

#[derive(Args)]
struct VerifyArgs {
    /// The backup's id [default: the newest]
    #[arg(long, value_name = "ID")]
    backup: Option<String>,
    /// Verify every backup
    #[arg(long, conflicts_with = "backup")]
    all: bool,
    #[command(flatten)]
    source: Source,
}

#[derive(Args)]
struct PruneArgs {
    /// How many of the newest backups to keep
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    keep: u32,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    source: Source,
}

#[derive(Args)]
struct RestoreArgs {
    /// The backup's id [default: the newest]
    #[arg(long, value_name = "ID")]
    backup: Option<String>,
    /// Restore only this topic and its group offsets; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    topic: Vec<String>,
    /// Give that one topic another name, and change no group
    #[arg(long = "as", value_name = "NAME", requires = "topic")]
    new_name: Option<String>,
    /// Restore no group offsets
    #[arg(long)]
    no_offsets: bool,
    /// The number of replicas, at most one for each node [default: as in the backup]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A setting for the restored topics, in place of the backup's; may be repeated
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    config: Vec<(String, String)>,
    #[command(flatten)]
    retry: RetryArgs,
    #[command(flatten)]
    source: Source,
}

pub fn run(BackupArgs { command, client }: BackupArgs) -> CommandResult {
    stdout::print(|out| match command {
        BackupCommand::Create(args) => create(args, &client, out),
        BackupCommand::List(source) => list(&source.open()?, client.json, out),
        BackupCommand::Verify(args) => verify(args, client.json, out),
        BackupCommand::Prune(args) => prune(args, client.json, out),
        BackupCommand::Restore(args) => restore(args, &client, out),
    })
}

impl Source {
    fn open(&self) -> Result<Repository, Box<dyn Error>> {
        open(&self.from, &self.access)
    }
}

fn open(url: &StoreUrl, access: &ObjectStoreFlags) -> Result<Repository, Box<dyn Error>> {
    let store = StoreClient::start(&access.config(url.clone())?)?;
    Ok(Repository::new(store, url.clone()))
}

fn create(args: CreateArgs, client: &ClientArgs, out: &mut Stdout) -> CommandResult {
    let mut cluster = args.retry.connect(client)?;
    args.to.create_directory()?;
    let repository = open(&args.to, &args.access)?;
    let created = with_progress(|progress| backup::create(&mut cluster, &repository, args.full, progress))?;
    warn(&created.warnings);
    if client.json {
        let fields =
            json!({ "id": created.id, "totals": created.totals, "uploaded_bytes": created.uploaded_bytes });
        return Ok(write_json(&fields, out)?);
    }
    let (totals, uploaded) = (
        describe(created.totals),
        format_size(created.uploaded_bytes as f64),
    );
    Ok(write_line(
        format!("Created backup {} of {totals}. Uploaded {uploaded}.", created.id),
        out,
    )?)
}

fn list(repository: &Repository, json: bool, out: &mut Stdout) -> CommandResult {
    let mut backups = Vec::new();
    let mut failure = None;
    for id in repository.backup_ids()? {
        match repository.manifest(&id) {
            Ok(manifest) => backups.push((id, manifest.cut_ms, manifest.totals())),
            // The other backups are still listed, because the user may be looking for one to restore.
            Err(error) => failure = Some(error),
        }
    }
    if json {
        for (id, time_ms, totals) in backups {
            write_json(&json!({ "id": id, "time_ms": time_ms, "totals": totals }), out)?;
        }
    } else {
        let rows = backups.into_iter().map(|(id, time_ms, totals)| {
            let time = jiff::Timestamp::from_millisecond(time_ms).unwrap_or_default();
            [
                id,
                format!("{time:.0}"),
                totals.topics.to_string(),
                totals.partitions.to_string(),
                totals.groups.to_string(),
                format_size(totals.bytes as f64),
            ]
        });
        write_table(
            ["ID", "TIME", "TOPICS", "PARTITIONS", "GROUPS", "SIZE"],
            rows,
            out,
        )?;
    }
    failure.map_or(Ok(()), |error| Err(error.into()))
}

fn verify(args: VerifyArgs, json: bool, out: &mut Stdout) -> CommandResult {
    let repository = args.source.open()?;
    let chosen = repository.find_backup(args.backup.as_deref())?;
    let ids = if args.all {
        repository.backup_ids()?
    } else {
        vec![chosen]
    };
    let verified = with_progress(|progress| backup::verify(&repository, &ids, progress))?;
    // A closed pipe counts as success, which must not hide that the backup is damaged.
    let _ = (verified.problems.iter()).try_for_each(|problem| write_problem(problem, json, out));
    if !verified.problems.is_empty() {
        return Err(format!(
            "found {}",
            count(verified.problems.len(), "missing or damaged object")
        )
        .into());
    }
    if json {
        return Ok(write_json(
            &json!({ "intact": ids, "bytes": verified.bytes }),
            out,
        )?);
    }
    let subject = match &ids[..] {
        [id] => format!("Backup {id} is"),
        ids => format!("All {} backups are", ids.len()),
    };
    Ok(write_line(
        format!("{subject} intact. Read {}.", format_size(verified.bytes as f64)),
        out,
    )?)
}

fn write_problem(problem: &Problem, json: bool, out: &mut Stdout) -> std::io::Result<()> {
    if json {
        return write_json(problem, out);
    }
    let partition = (problem.partition.as_ref()).map_or(String::new(), |name| format!("{name} in "));
    let backups = joined(&problem.backups, ", ");
    write_line(format!("{} ({partition}{backups})", problem.problem), out)
}

fn prune(args: PruneArgs, json: bool, out: &mut Stdout) -> CommandResult {
    let pruned = backup::prune(&args.source.open()?, args.keep as usize, args.dry_run)?;
    if json {
        let fields = json!({ "removed": pruned.removed_ids, "kept": pruned.kept_count, "freed_bytes": pruned.freed_bytes });
        return Ok(write_json(&fields, out)?);
    }
    let (delete, free) = if args.dry_run {
        ("Would delete", "Would free")
    } else {
        ("Deleted", "Freed")
    };
    for id in &pruned.removed_ids {
        write_line(format!("{delete} backup {id}."), out)?;
    }
    let (freed, kept) = (
        format_size(pruned.freed_bytes as f64),
        count(pruned.kept_count, "backup"),
    );
    Ok(write_line(format!("{free} {freed}, leaving {kept}."), out)?)
}

fn restore(args: RestoreArgs, client: &ClientArgs, out: &mut Stdout) -> CommandResult {
    if args.new_name.is_some() && args.topic.len() > 1 {
        return Err("--as names one topic, so it goes with a single --topic".into());
    }
    let options = RestoreOptions {
        topics: args.topic.into_iter().collect(),
        restores_offsets: !args.no_offsets && args.new_name.is_none(),
        new_name: args.new_name,
        replication_factor: args.replication_factor,
        settings: args.config,
    };
    let repository = args.source.open()?;
    let manifest = repository.manifest(&repository.find_backup(args.backup.as_deref())?)?;
    let mut cluster = args.retry.connect(client)?;
    let restored =
        with_progress(|progress| backup::restore(&mut cluster, &repository, &manifest, &options, progress))?;
    warn(&restored.warnings);
    if client.json {
        return Ok(write_json(
            &json!({ "id": manifest.id, "totals": restored.totals }),
            out,
        )?);
    }
    Ok(write_line(
        format!(
            "Restored {} from backup {}.",
            describe(restored.totals),
            manifest.id
        ),
        out,
    )?)
}

fn describe(totals: Totals) -> String {
    let (topics, groups) = (count(totals.topics, "topic"), count(totals.groups, "group"));
    format!("{topics} ({}) and {groups}", format_size(totals.bytes as f64))
}

fn warn(warnings: &[String]) {
    for warning in warnings {
        eprintln!("warning: {}", printable(warning));
    }
}

/// Runs `work` with a progress bar on standard error. If that is not a terminal, a line is printed now and then.
fn with_progress<T>(work: impl FnOnce(&ProgressBar) -> T) -> T {
    let style =
        ProgressStyle::with_template("{wide_bar} {percent}%, {eta} left").expect("the template is valid");
    let progress = ProgressBar::no_length()
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let print_line = || {
        if let Some(length) = progress
            .length()
            .filter(|&length| length > 0 && progress.is_hidden())
        {
            eprintln!("{:.0}% done", 100.0 * progress.position() as f64 / length as f64);
        }
    };
    backup::repeating(PROGRESS_INTERVAL, print_line, || work(&progress))
}
