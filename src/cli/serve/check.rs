//! `raudal serve --check`, and the list of the settings in force that it shares with DescribeConfigs.

use std::io::Write;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command};

use super::problems::Problems;
use super::{ServeArgs, cluster_id};
use crate::cli::{CommandResult, stdout};
use crate::config::{ConfigFile, NodeConfig, Settings, StartupSetting, is_secret_name};
use crate::daemon::{self, HostConfig, Listen};
use crate::metadata::check_data_dirs;
use crate::storage::dirs;
use crate::util::text::printable;

const DEFAULT: &str = "default";
const COMMAND_LINE: &str = "command line";
const COLUMN_WIDTH: usize = 70;

/// Returns the flags that have a value, named as in `--data-dir`. Those that give broker settings are left out, since
/// they are listed under the settings' names.
pub fn given_flags(matches: &ArgMatches) -> Vec<StartupSetting> {
    let command = ServeArgs::augment_args(Command::new("serve"));
    let flags = command.get_arguments().filter_map(|flag| {
        let (id, long) = (flag.get_id().as_str(), flag.get_long()?);
        let source = match matches.value_source(id)? {
            ValueSource::CommandLine => COMMAND_LINE.to_owned(),
            ValueSource::EnvVariable => flag.get_env()?.to_string_lossy().into_owned(),
            _ => DEFAULT.to_owned(),
        };
        let values: Vec<_> = matches
            .get_raw(id)?
            .map(|value| value.to_string_lossy())
            .collect();
        let is_off = matches!(matches.try_get_one::<bool>(id), Ok(Some(false)));
        let is_setting = Settings::ALL.iter().any(|setting| setting.flag == Some(long));
        let is_path = flag.get_value_names().is_some_and(|names| names == ["FILE"]);
        (!is_off && !is_setting && !["set", "check"].contains(&long)).then(|| StartupSetting {
            name: format!("--{long}"),
            value: (is_path || !is_secret_name(long)).then(|| values.join(",")),
            source,
        })
    });
    flags.collect()
}

/// Returns the settings in force that are not in the table of broker settings. `listeners` is always among them.
/// `names` are the listeners whose own settings the node uses.
pub fn startup_settings(
    file: &ConfigFile,
    flags: &[StartupSetting],
    listens: &[Listen],
    names: &[&str],
) -> Vec<StartupSetting> {
    let given = flags.iter().filter(|flag| flag.source != DEFAULT);
    let given: Vec<_> = given.map(|flag| flag.name.as_str()).collect();
    let mut settings = file.startup_settings(&given, names);
    let listeners: Vec<_> = listens
        .iter()
        .map(|listen| format!("{}://{}", listen.name, listen.address))
        .collect();
    let flag = ["--listener", "--listen"]
        .into_iter()
        .find(|flag| given.contains(flag));
    add_if_absent(&mut settings, "listeners", listeners.join(","), flag);
    settings
}

/// Adds a setting that no entry gave, and that so comes from `flag` or is a default.
fn add_if_absent(settings: &mut Vec<StartupSetting>, name: &str, value: String, flag: Option<&str>) {
    if settings.iter().all(|setting| setting.name != name) {
        settings.push(StartupSetting {
            name: name.to_owned(),
            value: Some(value),
            source: flag.unwrap_or(DEFAULT).to_owned(),
        });
    }
}

/// Makes the remaining checks that change nothing, prints the settings in force, and fails if there are problems.
pub fn run(
    node: &NodeConfig,
    host: &HostConfig,
    file: &ConfigFile,
    flags: &[StartupSetting],
    mut problems: Problems,
) -> CommandResult {
    problems.add_all(daemon::check(node, host));
    let mut surveyed = node.clone();
    // Without any directory, the flags or the file have a problem that is noted already.
    if !node.log_dirs.is_empty() && problems.note(dirs::survey(&mut surveyed)).is_some() {
        problems.note(check_data_dirs(&surveyed));
    }
    let settings = in_force(node, file, flags);
    stdout::print(|out| {
        for StartupSetting { name, value, source } in flags.iter().chain(&settings) {
            let assignment = printable(format_args!("{name}={}", value.as_deref().unwrap_or("[hidden]")));
            writeln!(out, "{assignment:COLUMN_WIDTH$} ({source})")?;
        }
        Ok(())
    })?;
    Ok(problems.into_result()?)
}

/// Returns every setting in force. Those that the operator gave come first, and each part is sorted by name.
fn in_force(node: &NodeConfig, file: &ConfigFile, flags: &[StartupSetting]) -> Vec<StartupSetting> {
    let given = |name| flags.iter().any(|flag| flag.name == name).then_some(name);
    let mut settings = node.startup_settings.clone();
    let has = |settings: &[StartupSetting], name| settings.iter().any(|setting| setting.name == name);
    if !has(&settings, "broker.id") {
        add_if_absent(
            &mut settings,
            "node.id",
            node.node_id.to_string(),
            given("--node-id"),
        );
    }
    if !has(&settings, "log.dir") {
        add_if_absent(
            &mut settings,
            "log.dirs",
            node.log_dirs_text(),
            given("--data-dir"),
        );
    }
    if given("--cluster-id").is_none() {
        settings.extend(node.cluster_id.map(cluster_id::as_setting));
    }
    settings.extend(file.broker_settings(&node.settings));
    settings.sort_by_cached_key(|setting| (setting.source == DEFAULT, setting.name.clone()));
    settings
}
