//! `raudal quota`, which is also `raudal user quota`: lists, sets and unsets the quotas of users, client ids and IP addresses.

use std::net::IpAddr;
use std::num::ParseFloatError;

use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};

use crate::cli::flag_values::parse_rate;
use crate::cli::stdout::{Stdout, print};
use crate::cli::text::{cell, write_line, write_table};
use crate::cli::{ClientArgs, CommandResult};
use crate::client::Cluster;
use crate::security::quotas::QuotaKind::{self, Connection, Fetch, Mutation, Produce, RequestTime};
use crate::security::quotas::{Entity, Name, Rates};

#[derive(Args)]
pub struct QuotaArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Subcommand)]
pub enum Action {
    /// List the quotas
    List,
    /// Limit what a user, a client id or an IP address may use of each shard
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
        /// The percentage of a shard's time that requests may take
        #[arg(long, value_name = "PERCENT", value_parser = parse_percentage, group = "rates")]
        request_time: Option<f64>,
        /// The most partitions to create or delete in a second
        #[arg(long, value_name = "RATE", group = "rates")]
        mutations: Option<f64>,
        /// The most connections to open in a second. This is the only quota for an IP address
        #[arg(long, value_name = "RATE", group = "rates")]
        connections: Option<u32>,
    },
    /// Remove the quotas that are named, or else all of them
    Unset {
        #[command(flatten)]
        entity: EntityArgs,
        /// Remove the produce rate
        #[arg(long)]
        produce: bool,
        /// Remove the fetch rate
        #[arg(long)]
        fetch: bool,
        /// Remove the limit on request time
        #[arg(long)]
        request_time: bool,
        /// Remove the mutation rate
        #[arg(long)]
        mutations: bool,
        /// Remove the connection rate
        #[arg(long)]
        connections: bool,
    },
}

fn parse_percentage(text: &str) -> Result<f64, ParseFloatError> {
    text.strip_suffix('%').unwrap_or(text).parse()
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
    /// The connections from this IP address
    #[arg(long, value_name = "ADDRESS")]
    ip: Option<IpAddr>,
    /// Each IP address that has no quota of its own
    #[arg(long, conflicts_with = "ip")]
    default_ip: bool,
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
            ip: name(args.ip.map(|ip| ip.to_canonical().to_string()), args.default_ip),
        }
    }
}

pub fn run(QuotaArgs { action, client }: QuotaArgs) -> CommandResult {
    let cluster = &mut client.connect()?;
    print(|out| run_action(cluster, action, client.json, out))
}

pub fn run_action(cluster: &mut Cluster, action: Action, json: bool, out: &mut Stdout) -> CommandResult {
    match action {
        Action::List => list(cluster, json, out),
        Action::Set {
            entity,
            produce,
            fetch,
            request_time,
            mutations,
            connections,
        } => {
            let rates = [
                (Produce, produce.map(|rate| rate as f64)),
                (Fetch, fetch.map(|rate| rate as f64)),
                (RequestTime, request_time),
                (Mutation, mutations),
                (Connection, connections.map(f64::from)),
            ];
            let changes = Vec::from_iter(rates.into_iter().filter(|(_, rate)| rate.is_some()));
            alter(cluster, entity.into(), &changes, json, out)
        }
        Action::Unset {
            entity,
            produce,
            fetch,
            request_time,
            mutations,
            connections,
        } => {
            let entity = Entity::from(entity);
            let named = [
                (Produce, produce),
                (Fetch, fetch),
                (RequestTime, request_time),
                (Mutation, mutations),
                (Connection, connections),
            ];
            let unsets_all = named.iter().all(|(_, is_named)| !is_named);
            let removed = named
                .into_iter()
                .filter(|&(kind, is_named)| is_named || (unsets_all && entity.takes(kind)));
            let changes = Vec::from_iter(removed.map(|(kind, _)| (kind, None)));
            alter(cluster, entity, &changes, json, out)
        }
    }
}

/// Sets each quota whose rate is `Some`, removes each whose rate is `None`, and prints the changes.
fn alter(
    cluster: &mut Cluster,
    entity: Entity,
    changes: &[(QuotaKind, Option<f64>)],
    json: bool,
    out: &mut Stdout,
) -> CommandResult {
    // A broker reports success for removing any quota, which would hide a misspelt name.
    let has_nothing_to_remove = !json
        && changes.iter().all(|(_, rate)| rate.is_none())
        && cluster.list_quotas()?.iter().all(|(known, _)| *known != entity);
    cluster.alter_quotas(&entity, changes)?;
    if has_nothing_to_remove {
        return Ok(write_line(
            format!("There is no quota for {}.", describe_entity(&entity)),
            out,
        )?);
    }
    if json {
        let mut entry = entity_json(&entity);
        changes
            .iter()
            .for_each(|(kind, rate)| entry[kind.key()] = rate_json(*kind, *rate));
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
            QuotaKind::ALL
                .into_iter()
                .for_each(|kind| entry[kind.key()] = rate_json(kind, rates.get(kind)));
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
                cell(rates.request_time),
                cell(rates.mutation),
                name(&entity.ip),
                cell(rates.connection),
            ]
        });
        write_table(
            [
                "USER",
                "CLIENT-ID",
                "PRODUCE-BYTES/S",
                "FETCH-BYTES/S",
                "REQUEST-%",
                "MUTATIONS/S",
                "IP",
                "CONNECTIONS/S",
            ],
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

fn rate_json(kind: QuotaKind, rate: Option<f64>) -> Value {
    if kind.allows_fraction() {
        json!(rate)
    } else {
        json!(rate.map(|rate| rate as u64))
    }
}

fn entity_json(Entity { user, client_id, ip }: &Entity) -> Value {
    json!({
        "user": exact_name(user),
        "default_user": *user == Name::Default,
        "client_id": exact_name(client_id),
        "default_client_id": *client_id == Name::Default,
        "ip": exact_name(ip),
        "default_ip": *ip == Name::Default,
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
