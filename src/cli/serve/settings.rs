//! The arguments that give broker settings: `--set`, `RAUDAL_SET`, and the flag of each setting that declares
//! one.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::config::{FLAG_EQUIVALENTS, Setting, Settings, spelling};

const SET_VARIABLE: &str = "RAUDAL_SET";

/// The settings from the environment and the command line, in rising precedence: `RAUDAL_SET`, the flags' variables,
/// `--set`, and the flags. They are applied in that order, so the last assignment to a setting wins.
pub struct SettingArgs(Vec<Assignment>);

/// One `KEY=VALUE`.
#[derive(Clone)]
struct Assignment {
    name: String,
    value: String,
}

impl SettingArgs {
    /// Applies the assignments to `settings`. Fails for an invalid assignment, and for a Kafka setting that has a flag
    /// in its place ([`FLAG_EQUIVALENTS`]).
    pub fn apply(&self, settings: &mut Settings) -> Result<(), String> {
        for Assignment { name, value } in &self.0 {
            if let Some(equivalent) = FLAG_EQUIVALENTS
                .iter()
                .find(|equivalent| equivalent.setting == name)
            {
                return Err(format!("use {} in place of the setting {name}", equivalent.flag));
            }
            spelling::assign(settings, name, value)?;
        }
        Ok(())
    }
}

/// Parses `RAUDAL_SET`, whose assignments are separated by commas or spaces. A word without `=` continues the
/// previous value, as in `log.cleanup.policy=compact,delete`.
fn parse_variable(variable: &str) -> Result<Vec<Assignment>, String> {
    let mut assignments = Vec::<Assignment>::new();
    for word in variable.replace(',', " ").split_whitespace() {
        match assignments.last_mut() {
            Some(previous) if !word.contains('=') => previous.value.extend([",", word]),
            _ => assignments.push(parse_assignment(word)?),
        }
    }
    Ok(assignments)
}

/// Sorts the assignments so that, of several names for one setting, the one that Kafka prefers comes last and so wins.
/// For example, `log.retention.ms` comes after `log.retention.hours`.
fn by_precedence(mut assignments: Vec<Assignment>) -> Vec<Assignment> {
    assignments.sort_by_key(|assignment| spelling::precedence(&assignment.name));
    assignments
}

fn parse_assignment(text: &str) -> Result<Assignment, String> {
    let (name, value) = text
        .split_once('=')
        .ok_or_else(|| format!("expected KEY=VALUE, not '{text}'"))?;
    Ok(Assignment {
        name: name.trim().to_owned(),
        value: value.to_owned(),
    })
}

/// Returns the settings that have a flag of their own and got their value from `source`.
fn flag_assignments(matches: &ArgMatches, source: ValueSource) -> impl Iterator<Item = Assignment> {
    let given = named_flags().filter(move |(_, flag)| matches.value_source(flag) == Some(source));
    given.filter_map(|(setting, flag)| {
        let value = matches.get_one::<String>(flag)?.clone();
        Some(Assignment {
            name: setting.name.to_owned(),
            value,
        })
    })
}

/// Returns each setting that has a flag of its own, with that flag.
fn named_flags() -> impl Iterator<Item = (&'static Setting, &'static str)> {
    Settings::ALL
        .iter()
        .filter_map(|setting| Some((setting, setting.flag?)))
}

impl Args for SettingArgs {
    fn augment_args(command: Command) -> Command {
        let help = format!(
            "A broker setting by Kafka's name, with units such as 1GiB or 7d; may be repeated [env: {SET_VARIABLE}, separated by commas or spaces]"
        );
        let set = Arg::new("set")
            .long("set")
            .value_name("KEY=VALUE")
            .action(ArgAction::Append)
            .value_parser(parse_assignment)
            .help(help);
        let flags = named_flags().map(|(setting, flag)| {
            Arg::new(flag)
                .long(flag)
                .value_name("VALUE")
                .allow_negative_numbers(true)
                .env(format!("RAUDAL_{}", flag.to_uppercase().replace('-', "_")))
                .help(format!(
                    "{} [{}, default: {}]",
                    setting.help,
                    setting.name,
                    setting.format_value(setting.default)
                ))
        });
        command.next_help_heading("Settings").arg(set).args(flags)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SettingArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let invalid = |reason: &str| {
            clap::Error::raw(
                clap::error::ErrorKind::InvalidValue,
                format!("{SET_VARIABLE}: {reason}"),
            )
        };
        // The variable is read here and not by clap, which would ignore all of it as soon as one `--set` is given.
        let variable = std::env::var_os(SET_VARIABLE).unwrap_or_default();
        let variable = variable.to_str().ok_or_else(|| invalid("it is not UTF-8"))?;
        let mut assignments = by_precedence(parse_variable(variable).map_err(|reason| invalid(&reason))?);
        assignments.extend(flag_assignments(matches, ValueSource::EnvVariable));
        assignments.extend(by_precedence(
            matches.get_many("set").into_iter().flatten().cloned().collect(),
        ));
        assignments.extend(flag_assignments(matches, ValueSource::CommandLine));
        Ok(Self(assignments))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| self.0.extend(updated.0))
    }
}
