//! `raudal user quota`: lists, sets and unsets the byte rate quotas of users and client ids.

use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};

use crate::cli::CommandResult;
use crate::cli::flag_values::parse_rate;
use crate::cli::stdout::Stdout;
use crate::cli::text::{cell, write_line, write_table};
use crate::client::Cluster;
use crate::security::quotas::QuotaKind::{self, Fetch, Produce};
use crate::security::quotas::{Entity, Name, Rates};

#[derive(Subcommand)]
pub enum Action {
    /// List the quotas
    List,
    /// Limit how fast a user or a client id may write to or read from each shard
    #[command(group(ArgGroup::new("rates").required(true).multiple(true)))]
    Set {
        #[command(flatten)]
        entity: EntityArgs,
        /// The most to produce in a second, such as 10MiB
        #[arg(long, value_name = "RATE", value_parser = parse_rate, group = "rates")]
        produce: Option<usize>,
        /// The most to fetch in a second
        #[arg(long, value_name = "RATE", value_parser = parse_rate, group = "rates")]
        fetch: Option<usize>,
    },
    /// Remove both rates, or the one that is named
    Unset {
        #[command(flatten)]
        entity: EntityArgs,
        /// Remove the produce rate
        #[arg(long)]
        produce: bool,
        /// Remove the fetch rate
        #[arg(long)]
        fetch: bool,
    },
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct EntityArgs {
    /// A user's name, without "User:"
    user: Option<String>,
    /// Each user that has no quota of its own
    #[arg(long, conflicts_with = "user")]
    default_user: bool,
    /// The clients with this id
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// Each client id that has no quota of its own
    #[arg(long, conflicts_with = "client_id")]
    default_client_id: bool,
}

impl From<EntityArgs> for Entity {
    fn from(args: EntityArgs) -> Self {
        let name = |exact: Option<String>, is_default| {
            exact.map_or(
                if is_default { Name::Default } else { Name::Absent },
                Name::Exactly,
            )
        };
        Self {
            user: name(args.user, args.default_user),
            client_id: name(args.client_id, args.default_client_id),
        }
    }
}

pub fn run(cluster: &mut Cluster, action: Action, json: bool, out: &mut Stdout) -> CommandResult {
    match action {
        Action::List => list(cluster, json, out),
        Action::Set {
            entity,
            produce,
            fetch,
        } => {
            let mut changes = Vec::new();
            changes.extend(produce.map(|rate| (Produce, Some(rate as u64))));
            changes.extend(fetch.map(|rate| (Fetch, Some(rate as u64))));
            alter(cluster, entity.into(), &changes, json, out)
        }
        Action::Unset {
            entity,
            produce,
            fetch,
        } => {
            let unsets_both = !produce && !fetch;
            let mut changes = Vec::new();
            if produce || unsets_both {
                changes.push((Produce, None));
            }
            if fetch || unsets_both {
                changes.push((Fetch, None));
            }
            alter(cluster, entity.into(), &changes, json, out)
        }
    }
}

/// Sets each quota whose rate is `Some`, removes each whose rate is `None`, and prints the changes.
fn alter(
    cluster: &mut Cluster,
    entity: Entity,
    changes: &[(QuotaKind, Option<u64>)],
    json: bool,
    out: &mut Stdout,
) -> CommandResult {
    cluster.alter_quotas(&entity, changes)?;
    if json {
        let mut entry = entity_json(&entity);
        changes
            .iter()
            .for_each(|(kind, rate)| entry[kind.key()] = json!(rate));
        return Ok(write_line(entry, out)?);
    }
    for (kind, rate) in changes {
        let line = match rate {
            Some(rate) => format!("Set {} to {rate} for {}.", kind.key(), describe_entity(&entity)),
            None => format!("Unset {} for {}.", kind.key(), describe_entity(&entity)),
        };
        write_line(line, out)?;
    }
    Ok(())
}

fn list(cluster: &mut Cluster, json: bool, out: &mut Stdout) -> CommandResult {
    let quotas = cluster.list_quotas()?.into_iter();
    if json {
        let entry = |(entity, rates): (Entity, Rates)| {
            let mut entry = entity_json(&entity);
            [Produce, Fetch]
                .into_iter()
                .for_each(|kind| entry[kind.key()] = json!(rates.get(kind)));
            entry
        };
        write_line(quotas.map(entry).collect::<Value>(), out)?;
    } else {
        let name = |name: &Name| {
            cell(if *name == Name::Default {
                Some("(default)")
            } else {
                exact_name(name)
            })
        };
        let rows = quotas.map(|(entity, rates)| {
            [
                name(&entity.user),
                name(&entity.client_id),
                cell(rates.produce),
                cell(rates.fetch),
            ]
        });
        write_table(
            ["USER", "CLIENT-ID", "PRODUCE-BYTES/S", "FETCH-BYTES/S"],
            rows,
            out,
        )?;
    }
    Ok(())
}

/// Returns the name, unless it is the default or absent.
fn exact_name(name: &Name) -> Option<&str> {
    if let Name::Exactly(name) = name {
        Some(name)
    } else {
        None
    }
}

fn entity_json(Entity { user, client_id }: &Entity) -> Value {
    json!({
        "user": exact_name(user),
        "default_user": *user == Name::Default,
        "client_id": exact_name(client_id),
        "default_client_id": *client_id == Name::Default,
    })
}

/// Describes an entity in words, such as "user alice with the default client-id".
fn describe_entity(entity: &Entity) -> String {
    let parts = entity.to_wire().into_iter().map(|part| match part.entity_name {
        Some(name) => format!("{} {name}", part.entity_type),
        None => format!("the default {}", part.entity_type),
    });
    parts.collect::<Vec<_>>().join(" with ")
}
