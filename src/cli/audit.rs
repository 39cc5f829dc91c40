//! `raudal audit`: shows who changed what.

use std::io;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use serde_json::{Value, json};

use super::stdout::{Stdout, print};
use super::text::{write_json, write_line};
use super::{ClientArgs, CommandResult};
use crate::config::time::Time;
use crate::metadata::audit::{Action, AuditEntry, Filter, Kind};
use crate::security::principal::USER_PREFIX;
use crate::util::words::count_with_plural;

#[derive(Args)]
pub struct AuditArgs {
    /// Only changes from this time on, such as 2h or '2026-01-31 09:00'
    #[arg(long, value_name = "TIME")]
    since: Option<Time>,
    /// Only changes before this time
    #[arg(long, value_name = "TIME")]
    until: Option<Time>,
    /// Only changes by this user or principal, such as ann or User:ann
    #[arg(long, value_name = "USER")]
    by: Vec<String>,
    /// Only changes to this kind of resource
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = kinds())]
    kind: Vec<Kind>,
    /// Only changes to the resource of this name, such as a topic, a group or a node's id
    #[arg(long)]
    name: Vec<String>,
    /// Only this action
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = actions())]
    action: Vec<Action>,
    /// Only the newest N changes that match
    #[arg(long, short = 'n', value_name = "N", value_parser = value_parser!(u32).range(1..))]
    limit: Option<u32>,
    #[command(flatten)]
    client: ClientArgs,
}

fn kinds() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(Kind::ALL.iter().map(|kind| kind.name()))
        .map(|name| Kind::from_name(&name.to_lowercase()).expect("the name is one of the list"))
}

fn actions() -> impl TypedValueParser<Value = Action> {
    PossibleValuesParser::new(Action::ALL.iter().map(|action| action.name()))
        .map(|name| Action::from_name(&name.to_lowercase()).expect("the name is one of the list"))
}

pub fn run(args: AuditArgs) -> CommandResult {
    // A user's name may have a colon too, so each value is tried both as a principal and as a name.
    let principals = (args.by.iter()).flat_map(|name| [name.clone(), format!("{USER_PREFIX}{name}")]);
    let filter = Filter {
        since_ms: args.since.as_ref().map(Time::as_ms),
        until_ms: args.until.as_ref().map(Time::as_ms),
        principals: principals.collect(),
        kinds: args.kind,
        names: args.name,
        actions: args.action,
    };
    let limit = args.limit.unwrap_or(u32::MAX);
    let found = args.client.connect()?.audit_entries(filter, limit)?;
    print(|out| {
        for entry in &found.entries {
            match args.client.json {
                true => write_json(&to_json(entry), out)?,
                false => write_entry(entry, out)?,
            }
        }
        if found.entries.is_empty() && !args.client.json {
            write_line("No changes.", out)?;
        }
        Ok(())
    })?;
    if found.dropped_count > 0 && !found.has_more {
        let dropped = count_with_plural(found.dropped_count, "earlier entry", "earlier entries");
        eprintln!("note: the trail is full and has dropped {dropped}, which only the nodes' logs still have");
    }
    Ok(())
}

/// Writes a line that says who did what, and an indented line for each value.
fn write_entry(entry: &AuditEntry, out: &mut Stdout) -> io::Result<()> {
    let AuditEntry { origin, change, .. } = entry;
    let time = entry.time_to_the_second();
    let mut line = format!("{time}  {change}  by {}", origin.principal);
    if !origin.address.is_empty() {
        line += &format!(" at {}", origin.address);
    }
    if let Some(failure) = &change.failure {
        line += &format!("  FAILED: {failure}");
    }
    write_line(line, out)?;
    (change.field_lines(usize::MAX).iter()).try_for_each(|line| write_line(format!("    {line}"), out))
}

fn to_json(entry: &AuditEntry) -> Value {
    let AuditEntry { origin, change, .. } = entry;
    let fields = (change.fields.iter()).map(|it| json!({ "name": it.name, "old": it.old, "new": it.new }));
    json!({
        "id": entry.id,
        "time": entry.time().to_string(),
        "principal": origin.principal,
        "address": origin.address,
        "client_id": origin.client_id,
        "request": origin.request,
        "action": change.action.name(),
        "kind": change.kind.name(),
        "name": change.name,
        "changes": Vec::from_iter(fields),
        "omitted_changes": change.omitted_fields,
        "failure": change.failure,
    })
}
