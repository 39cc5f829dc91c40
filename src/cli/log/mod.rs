//! `raudal log`: prints or checks the segments of a stopped node, or imports those of a stopped Kafka.

mod dump;
mod dump_metadata;
mod dump_share_state;
mod import;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::json;

use super::CommandResult;
use super::stdout::{Stdout, print};
use crate::tools::inspect::{
    Damage, Event, FoundPartitions, SegmentFile, find_partitions, locked_data_dir, walk,
};
use crate::util::words::{count, count_with_plural};

/// The least input that gets a progress bar. Anything smaller is read too quickly for one to be useful.
const MIN_PROGRESS_BAR_BYTES: u64 = 64 << 20;

#[derive(Args)]
pub struct LogArgs {
    #[command(subcommand)]
    action: Action,
    /// Print JSON lines instead of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Print each batch's header, or the records of the metadata
    Dump {
        /// A data directory, a partition's directory or one .log file; or the directory `metadata`, its `snapshot` or its `log`
        path: PathBuf,
        /// Print the records too
        #[arg(long, short)]
        records: bool,
    },
    /// Check every batch, record, index entry and checksum, and name any damage
    Verify {
        /// A data directory, a partition's directory or one .log file
        path: PathBuf,
    },
    /// Copy the topics, settings and committed offsets of a stopped Kafka into a new data directory
    Import(import::ImportArgs),
}

/// The counts of what has been read. Its fields are the JSON output of `verify`.
#[derive(Default, Serialize)]
struct Totals {
    partitions: u64,
    segments: u64,
    batches: u64,
    records: u64,
    bytes: u64,
    damaged: u64,
}

pub fn run(LogArgs { action, json }: LogArgs) -> CommandResult {
    let mut totals = Totals::default();
    print(|out| match action {
        Action::Dump { path, records } => dump(&path, dump::Format { json, records }, &mut totals, out),
        Action::Verify { path } => verify(&path, json, &mut totals, out),
        Action::Import(args) => import::run(args, json, out),
    })?;
    match totals.damaged {
        0 => Ok(()),
        places => Err(format!("found damage in {}", count(places, "place")).into()),
    }
}

/// Prints the batches and the share states under `path`. If a node is running there, this warns and goes on, unlike [`verify`].
fn dump(path: &Path, format: dump::Format, totals: &mut Totals, out: &mut Stdout) -> CommandResult {
    if let Some(dir) = locked_data_dir(path) {
        let dir = dir.display();
        eprintln!("warning: a node is running in {dir}, so a file that it is changing may look damaged");
    }
    if let files @ [_, ..] = &dump_metadata::files_at(path)[..] {
        return dump_metadata(files, format.json, totals, out);
    }
    let mut found = find_partitions(path)?;
    let share_states = std::mem::take(&mut found.share_states);
    // On a terminal the output itself shows the progress, and a bar would be mixed into it.
    let progress = if io::stdout().is_terminal() {
        ProgressBar::hidden()
    } else {
        progress_bar(size_bytes(&found.partitions))
    };
    read(found, &progress, totals, |event| match event {
        Event::Segment(segment) => format.write_segment(segment, out),
        Event::Batch {
            byte,
            header,
            records,
        } => format.write_batch(byte, header, records, out),
        Event::Damage(damage) => write_damage(&damage, format.json, out),
    })?;
    for state in &share_states {
        dump_share_state::write_share_state(state, format.json, out)?;
    }
    Ok(())
}

/// Prints the metadata's files, and then any damage in them.
fn dump_metadata(files: &[PathBuf], json: bool, totals: &mut Totals, out: &mut Stdout) -> CommandResult {
    let mut printer = dump_metadata::MetadataPrinter::new(json, out);
    let mut damage = Vec::new();
    for file in files {
        damage.extend(printer.write_file(file)?);
    }
    totals.damaged += damage.len() as u64;
    Ok(damage
        .iter()
        .try_for_each(|damage| write_damage(damage, json, out))?)
}

/// Checks the files under `path`, and prints any damage and the totals. It refuses the files of a running
/// node, which may look damaged while they change.
fn verify(path: &Path, json: bool, totals: &mut Totals, out: &mut Stdout) -> CommandResult {
    if let Some(dir) = locked_data_dir(path) {
        let dir = dir.display();
        return Err(format!("a node is running in {dir}; stop it, or verify a copy of its files").into());
    }
    let found = find_partitions(path)?;
    let progress = progress_bar(size_bytes(&found.partitions));
    read(found, &progress, totals, |event| match event {
        Event::Damage(damage) => {
            progress.suspend(|| write_damage(&damage, json, out).and_then(|()| out.flush()))
        }
        _ => Ok(()),
    })?;
    progress.finish_and_clear();
    if json {
        writeln!(out, "{}", json!({ "totals": totals }))?;
    } else {
        writeln!(
            out,
            "Checked {}, {}, {} and {}: {}.",
            count(totals.partitions, "partition"),
            count(totals.segments, "segment"),
            count_with_plural(totals.batches, "batch", "batches"),
            count(totals.records, "record"),
            if totals.damaged == 0 {
                "no damage"
            } else {
                "damaged"
            },
        )?;
    }
    Ok(())
}

/// Reads every partition, passes each event to `visit`, and keeps `progress` and `totals` up to date.
fn read(
    FoundPartitions {
        partitions,
        other_damage,
        ..
    }: FoundPartitions,
    progress: &ProgressBar,
    totals: &mut Totals,
    mut visit: impl FnMut(Event<'_>) -> io::Result<()>,
) -> io::Result<()> {
    totals.damaged += other_damage.len() as u64;
    other_damage
        .into_iter()
        .try_for_each(|damage| visit(Event::Damage(damage)))?;
    let mut earlier_bytes = 0;
    partitions.iter().try_for_each(|segments| {
        totals.partitions += 1;
        walk(segments, |event| {
            match &event {
                Event::Segment(segment) => {
                    earlier_bytes = totals.bytes;
                    totals.segments += 1;
                    totals.bytes += segment.size_bytes;
                }
                Event::Batch { byte, header, .. } => {
                    progress.set_position(earlier_bytes + byte);
                    totals.batches += 1;
                    totals.records += header.record_count as u64;
                }
                Event::Damage(_) => totals.damaged += 1,
            }
            visit(event)
        })
    })
}

fn size_bytes(partitions: &[Vec<SegmentFile>]) -> u64 {
    partitions
        .iter()
        .flatten()
        .map(|segment| segment.size_bytes)
        .sum()
}

/// Returns a progress bar on standard error. The bar is hidden if standard error is not a terminal, or if the input is
/// small.
fn progress_bar(total_bytes: u64) -> ProgressBar {
    if total_bytes < MIN_PROGRESS_BAR_BYTES {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left");
    ProgressBar::new(total_bytes)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

fn write_damage(damage: &Damage, json: bool, out: &mut Stdout) -> io::Result<()> {
    if !json {
        return writeln!(out, "{damage}");
    }
    let Damage {
        path,
        byte,
        offset,
        problem,
    } = damage;
    let fields =
        json!({ "file": path.to_string_lossy(), "byte": byte, "offset": offset.0, "problem": problem });
    writeln!(out, "{}", json!({ "damage": fields }))
}
