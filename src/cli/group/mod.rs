//! `raudal group`: its subcommands, and the implementation of `list`, `save-offsets` and `delete`.

mod describe;
mod describe_share;
mod offsets_file;
mod reset;
mod stored_offsets;

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use self::offsets_file::SavedOffsets;
use self::stored_offsets::StoredOffsets;
use super::flag_values::parse_group;
use super::retry::{RetryArgs, with_retries};
use super::stdout::{Stdout, print};
use super::text::{cell, write_line, write_table};
use super::{ClientArgs, CommandResult};
use crate::client::{self, Cluster, PartitionName};
use crate::protocol::wire::{ErrorCode, ListedGroup};
use crate::util::words::count;

const STATES: [&str; 8] = [
    "Empty",
    "Stable",
    "PreparingRebalance",
    "CompletingRebalance",
    "Assigning",
    "Reconciling",
    "NotReady",
    "Dead",
];
const TYPES: [&str; 4] = ["classic", "consumer", "share", "streams"];

#[derive(Args)]
pub struct GroupArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    retry: RetryArgs,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Subcommand)]
enum Action {
    /// List the groups
    List(ListArgs),
    /// Show a group's members, and each partition's committed offset and lag, or a share group's backlog
    Describe {
        #[arg(value_parser = parse_group)]
        group: String,
    },
    /// Move the offsets of a group that has no members
    ResetOffsets(reset::ResetArgs),
    /// Write a group's offsets to a new file, for `reset-offsets --from-file`
    SaveOffsets {
        #[arg(value_parser = parse_group)]
        group: String,
        file: PathBuf,
    },
    /// Delete groups, or their offsets of one topic
    Delete(DeleteArgs),
}

#[derive(Args)]
struct ListArgs {
    /// Only groups in these states, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = STATES, ignore_case = true)]
    state: Vec<String>,
    /// Only groups of these types, separated by commas
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',', value_parser = TYPES, ignore_case = true)]
    kind: Vec<String>,
}

#[derive(Args)]
struct DeleteArgs {
    #[arg(required = true, value_name = "GROUP", value_parser = parse_group)]
    groups: Vec<String>,
    /// Delete only the offsets of this topic
    #[arg(long, short, value_name = "NAME")]
    topic: Option<String>,
    /// Succeed if there is nothing to delete
    #[arg(long)]
    if_exists: bool,
}

pub fn run(
    GroupArgs {
        action,
        retry,
        client,
    }: GroupArgs,
) -> CommandResult {
    let cluster = &mut retry.connect(&client)?;
    print(|out| match action {
        Action::List(args) => list(cluster, &args, client.json, out),
        Action::Describe { group } => describe::run(cluster, &group, client.json, out),
        Action::ResetOffsets(args) => reset::run(cluster, &args, client.json, out),
        Action::SaveOffsets { group, file } => save_offsets(cluster, &group, &file, client.json, out),
        Action::Delete(args) => delete(cluster, &args, client.json, out),
    })
}

fn list(cluster: &mut Cluster, args: &ListArgs, json: bool, out: &mut Stdout) -> CommandResult {
    let matches_filter = |filter: &[String], value: &str| {
        filter.is_empty() || filter.iter().any(|wanted| wanted.eq_ignore_ascii_case(value))
    };
    let mut groups = with_retries(cluster, Cluster::list_groups)?;
    groups.retain(|group| {
        matches_filter(&args.state, &group.group_state) && matches_filter(&args.kind, &group.group_type)
    });
    let rows = groups.into_iter().map(
        |ListedGroup {
             group_id,
             protocol_type,
             group_state,
             group_type,
         }| { [group_id, group_type, protocol_type, group_state] },
    );
    if json {
        let entry = |[group, kind, protocol_type, state]: [String; 4]| json!({ "group": group, "type": kind, "protocol_type": protocol_type, "state": state });
        write_line(rows.map(entry).collect::<Value>(), out)?;
    } else {
        write_table(
            ["GROUP", "TYPE", "PROTOCOL", "STATE"],
            rows.map(|row| row.map(Some).map(cell)),
            out,
        )?;
    }
    Ok(())
}

fn save_offsets(
    cluster: &mut Cluster,
    group: &str,
    file: &Path,
    json: bool,
    out: &mut Stdout,
) -> CommandResult {
    let mut saved = SavedOffsets::new();
    for (topic, offsets) in StoredOffsets::of(cluster, group)?.read(cluster)? {
        for (partition, offset) in offsets {
            saved.insert(PartitionName::new(&topic, partition), Some(offset));
        }
    }
    if saved.is_empty() {
        return Err(format!("group {group} has no offsets").into());
    }
    offsets_file::write(file, &saved)?;
    let file = file.display().to_string();
    let line = if json {
        json!({ "group": group, "file": file, "offsets": saved.len() }).to_string()
    } else {
        format!(
            "Saved {} of group {group} in {file}.",
            count(saved.len(), "offset")
        )
    };
    Ok(write_line(line, out)?)
}

/// Deletes each of the groups, or its offsets of one topic. A failure for one group does not stop the others.
fn delete(cluster: &mut Cluster, args: &DeleteArgs, json: bool, out: &mut Stdout) -> CommandResult {
    let topic = args.topic.as_deref();
    // Print only after all the deletions. `stdout::print` treats a closed pipe as success, so printing earlier could
    // end the command successfully with groups left to delete.
    let mut lines = Vec::new();
    let mut failures = Vec::new();
    for group in &args.groups {
        let (done, missing) = match topic {
            Some(topic) => (
                format!("Deleted the offsets of topic {topic} from group {group}."),
                format!("offset of topic {topic} in group {group}"),
            ),
            None => (format!("Deleted group {group}."), format!("group {group}")),
        };
        match delete_one(cluster, group, topic) {
            Err(error) => failures.push(error.to_string()),
            Ok(false) if !args.if_exists => failures.push(format!("there is no {missing}")),
            Ok(deleted) if json => {
                lines.push(json!({ "group": group, "topic": topic, "deleted": deleted }).to_string())
            }
            Ok(true) => lines.push(done),
            Ok(false) => lines.push(format!("There is no {missing}.")),
        }
    }
    let printed = lines.iter().try_for_each(|line| write_line(line, out));
    if failures.is_empty() {
        Ok(printed?)
    } else {
        Err(failures.join("; ").into())
    }
}

/// Deletes a group, or only its offsets of `topic`. Returns whether there was anything to delete.
fn delete_one(cluster: &mut Cluster, group: &str, topic: Option<&str>) -> client::Result<bool> {
    if let Some(topic) = topic {
        return StoredOffsets::of(cluster, group)?.delete_topic(cluster, topic);
    }
    let deleted = with_retries(cluster, |cluster| cluster.delete_group(group));
    client::was_changed(deleted, true, ErrorCode::GROUP_ID_NOT_FOUND)
}
