//! `raudal config`: shows and changes the settings of a topic, a group or a node, and the cluster's defaults.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;

use clap::{Args, Subcommand, value_parser};
use serde::Serialize;
use serde_json::json;

use super::flag_values::parse_group;
use super::stdout::{Stdout, print};
use super::text::{cell, write_json, write_line, write_table};
use super::{ClientArgs, CommandResult};
use crate::client::{self, Cluster, SettingsOwner};
use crate::config::TOPIC_SETTINGS;
use crate::config::spelling::{parse_assignment, with_unit};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{DescribedConfig, config_source};
use crate::util::words::{count, nearest_name};

const MIN_ISR: &str = "min.insync.replicas";

#[derive(Args)]
pub struct ConfigArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Subcommand)]
enum Action {
    /// Show settings, with the source of each value
    #[command(visible_aliases = ["get", "list"])]
    Describe {
        #[command(flatten)]
        owner: OwnerArgs,
        /// Show only these settings
        #[arg(value_name = "KEY")]
        names: Vec<String>,
        /// Leave out the settings that nobody has set
        #[arg(long)]
        changed: bool,
    },
    /// Give settings a value, and leave the others
    Set {
        #[command(flatten)]
        owner: OwnerArgs,
        /// A setting and its value, such as retention.ms=7d
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_assignment)]
        settings: Vec<(String, String)>,
    },
    /// Return settings to their defaults
    Unset {
        #[command(flatten)]
        owner: OwnerArgs,
        #[arg(required = true, value_name = "KEY")]
        names: Vec<String>,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct OwnerArgs {
    /// This topic's settings
    #[arg(long, short, value_name = "NAME")]
    topic: Option<String>,
    /// This group's settings, also before the group exists
    #[arg(long, short, value_name = "NAME", value_parser = parse_group)]
    group: Option<String>,
    /// This node's settings
    #[arg(long, value_name = "ID", value_parser = value_parser!(i32).range(0..))]
    node: Option<i32>,
    /// This node's log levels, such as root=debug. They last until it stops
    #[arg(long, value_name = "ID", value_parser = value_parser!(i32).range(0..))]
    loggers: Option<i32>,
    /// The defaults of all nodes
    #[arg(long)]
    cluster: bool,
}

impl From<OwnerArgs> for SettingsOwner {
    fn from(args: OwnerArgs) -> Self {
        match (args.topic, args.group, args.node) {
            (Some(name), ..) => Self::Topic(name),
            (_, Some(name), _) => Self::Group(name),
            (.., Some(id)) => Self::Node(BrokerId(id)),
            _ if let Some(id) = args.loggers => Self::Loggers(BrokerId(id)),
            _ => Self::Cluster,
        }
    }
}

pub fn run(ConfigArgs { action, client }: ConfigArgs) -> CommandResult {
    let cluster = &mut client.connect()?;
    let json = client.json;
    print(|out| match action {
        Action::Describe {
            owner,
            names,
            changed,
        } => describe(cluster, &owner.into(), &names, changed, json, out),
        Action::Set { owner, settings } => alter(cluster, &owner.into(), &settings, &[], json, out),
        Action::Unset { owner, names } => alter(cluster, &owner.into(), &[], &names, json, out),
    })
}

/// One row of `config describe`. Its fields are the JSON output.
#[derive(Serialize)]
struct Row {
    name: String,
    /// The value is missing for a secret, and for a default that the cluster leaves to each node.
    value: Option<String>,
    source: &'static str,
    alterable: bool,
    note: Option<String>,
}

fn describe(
    cluster: &mut Cluster,
    owner: &SettingsOwner,
    names: &[String],
    only_changed: bool,
    json: bool,
    out: &mut Stdout,
) -> CommandResult {
    let mut settings = all_settings(cluster, owner)?;
    check_names(owner, names, &settings)?;
    settings.retain(|name, setting| {
        (names.is_empty() || names.contains(name))
            && !(only_changed && setting.config_source == config_source::DEFAULT)
    });
    let factor = replication_factor(cluster, owner)?;
    let rows = settings.into_values().map(|setting| Row {
        note: match &setting.value {
            Some(value) => note(&setting.name, value, factor),
            None => setting.is_sensitive.then(|| "secret".to_owned()),
        },
        source: config_source::name(setting.config_source),
        alterable: !setting.read_only,
        name: setting.name,
        value: setting.value,
    });
    if json {
        write_json(&Vec::from_iter(rows), out)?;
    } else {
        let cells = |row: Row| {
            let alterable = if row.alterable { "yes" } else { "no" };
            [
                row.name,
                cell(row.value),
                row.source.to_owned(),
                alterable.to_owned(),
                row.note.unwrap_or_default(),
            ]
        };
        write_table(
            ["SETTING", "VALUE", "SOURCE", "ALTERABLE", ""],
            rows.map(cells),
            out,
        )?;
    }
    Ok(())
}

/// Returns every setting that `owner` has, by name. A broker describes only those of the cluster's defaults that are
/// set, so the others are taken from a node's alterable settings, without their values.
fn all_settings(
    cluster: &mut Cluster,
    owner: &SettingsOwner,
) -> Result<BTreeMap<String, DescribedConfig>, Box<dyn Error>> {
    let mut settings = Vec::new();
    if let SettingsOwner::Cluster = owner {
        let broker = cluster
            .metadata(Some(&[]))?
            .brokers
            .pop()
            .ok_or("no node is live")?;
        let of_node = cluster
            .settings(&SettingsOwner::Node(broker.node_id))?
            .into_iter();
        settings.extend(
            of_node
                .filter(|setting| !setting.read_only)
                .map(|setting| DescribedConfig {
                    name: setting.name,
                    config_source: config_source::DEFAULT,
                    ..Default::default()
                }),
        );
    }
    settings.extend(cluster.settings(owner)?);
    Ok(settings
        .into_iter()
        .map(|setting| (setting.name.clone(), setting))
        .collect())
}

/// Fails if one of `names` is not among the `known` settings, and suggests what may have been meant.
fn check_names(
    owner: &SettingsOwner,
    names: &[String],
    known: &BTreeMap<String, DescribedConfig>,
) -> Result<(), String> {
    let Some(name) = names.iter().find(|&name| !known.contains_key(name)) else {
        return Ok(());
    };
    let meant =
        name_at_this_level(owner, name).or_else(|| nearest_name(name, known.keys().map(String::as_str)));
    Err(no_such_setting(owner, name, meant))
}

/// Returns the name that `owner` has for a topic's or a broker's setting, if `name` is the other of the two.
fn name_at_this_level(owner: &SettingsOwner, name: &str) -> Option<&'static str> {
    TOPIC_SETTINGS.iter().find_map(|setting| {
        let (right, wrong) = match owner {
            SettingsOwner::Topic(_) => (setting.name, setting.broker_name),
            SettingsOwner::Group(_) => return None,
            _ => (setting.broker_name, setting.name),
        };
        (name == wrong && name != right).then_some(right)
    })
}

fn no_such_setting(owner: &SettingsOwner, name: &str, meant: Option<&str>) -> String {
    let advice = meant.map(|meant| format!("; did you mean {meant}?"));
    format!("{owner} has no setting {name}{}", advice.unwrap_or_default())
}

/// Sets and unsets settings atomically, and prints the values that were sent.
pub fn alter(
    cluster: &mut Cluster,
    owner: &SettingsOwner,
    set: &[(String, String)],
    unset: &[String],
    json: bool,
    out: &mut Stdout,
) -> CommandResult {
    for (name, _) in set {
        if let Some(meant) = name_at_this_level(owner, name) {
            return Err(no_such_setting(owner, name, Some(meant)).into());
        }
    }
    // A broker reports success for unsetting any name, so a misspelt one would leave the setting in force.
    if !unset.is_empty() {
        check_names(owner, unset, &all_settings(cluster, owner)?)?;
    }
    cluster.alter_settings(owner, set, unset)?;
    let set: BTreeMap<_, _> = set.iter().cloned().collect();
    if json {
        let mut summary = json!({ "set": set, "unset": unset });
        match owner {
            SettingsOwner::Topic(name) => summary["name"] = json!(name),
            SettingsOwner::Group(name) => summary["group"] = json!(name),
            SettingsOwner::Node(id) | SettingsOwner::Loggers(id) => summary["node"] = json!(id.0),
            SettingsOwner::Cluster => summary["cluster"] = json!(true),
        }
        return Ok(write_json(&summary, out)?);
    }
    write_line(
        format!(
            "Changed {} of {owner}.",
            count(set.len() + unset.len(), "setting")
        ),
        out,
    )?;
    let factor = if set.contains_key(MIN_ISR) {
        replication_factor(cluster, owner)?
    } else {
        None
    };
    Ok(write_settings(&set, factor, out)?)
}

/// Returns the replication factor, if `owner` is a topic.
fn replication_factor(cluster: &mut Cluster, owner: &SettingsOwner) -> client::Result<Option<usize>> {
    match owner {
        SettingsOwner::Topic(name) => cluster.replication_factor(name).map(Some),
        _ => Ok(None),
    }
}

/// Writes an indented `KEY=VALUE` line for each setting, with its note. `factor` is a topic's replication factor.
pub fn write_settings(
    settings: &BTreeMap<String, String>,
    factor: Option<usize>,
    out: &mut Stdout,
) -> io::Result<()> {
    settings.iter().try_for_each(|(name, value)| {
        let note = note(name, value, factor).map(|note| format!(" ({note})"));
        write_line(format!("  {name}={value}{}", note.unwrap_or_default()), out)
    })
}

/// Says what a value comes to: a time or a size in a larger unit, or the copies that a write really waits for.
fn note(name: &str, value: &str, factor: Option<usize>) -> Option<String> {
    if name != MIN_ISR {
        return with_unit(name, value);
    }
    let factor = factor.filter(|&factor| value.parse().is_ok_and(|minimum: usize| minimum > factor))?;
    Some(format!(
        "only {factor} in effect, since the replication factor is {factor}"
    ))
}
