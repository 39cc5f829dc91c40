//! The arguments that give broker settings: `--set`, `RAUDAL_SET`, and the flag of each setting that declares
//! one.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::problems::Problems;
use crate::cli::variables::SET_VARIABLE;
use crate::config::{Origin, Property, Setting, Settings, is_secret_name, looks_like_setting};

/// The arguments of `serve` as clap has matched them, which say where each value came from. This must be the
/// first field of `ServeArgs`, because each other field takes its value out of the matches.
pub struct SettingArgs(pub ArgMatches);

impl SettingArgs {
    /// Returns the entries of four sources, in rising precedence: `RAUDAL_SET`, the flags' variables, `--set`, and the
    /// flags. `variable` is the value of `RAUDAL_SET`. Clap does not read it, because it would ignore all of it as soon
    /// as one `--set` is given.
    pub fn sources(&self, variable: &str, problems: &mut Problems) -> [Vec<Property>; 4] {
        let mut parse = |text: &str, location| problems.note(parse_assignment(text, location));
        let in_variable = split_variable(variable);
        let set = self.0.get_many::<String>("set").into_iter().flatten();
        [
            in_variable
                .iter()
                .filter_map(|text| parse(text, SET_VARIABLE))
                .collect(),
            self.flag_entries(ValueSource::EnvVariable),
            set.filter_map(|text| parse(text, "--set")).collect(),
            self.flag_entries(ValueSource::CommandLine),
        ]
    }

    /// Returns the settings that have a flag of their own and got their value from `source`.
    fn flag_entries(&self, source: ValueSource) -> Vec<Property> {
        let given = named_flags().filter(|(_, flag)| self.0.value_source(flag) == Some(source));
        let entries = given.filter_map(|(setting, flag)| {
            let location = match source {
                ValueSource::EnvVariable => variable_of(flag),
                _ => format!("--{flag}"),
            };
            let value = self.0.get_one::<String>(flag)?;
            Some(Property::new(setting.name, value, Origin::Flag, &location))
        });
        entries.collect()
    }
}

/// Splits `RAUDAL_SET` at each comma or space that a setting's name and `=` follow. Any other one is part of a value, as
/// in `log.cleanup.policy=compact,delete` or `super.users=User:CN=a,O=b`.
fn split_variable(variable: &str) -> Vec<String> {
    let is_separator = |letter: char| letter == ',' || letter.is_whitespace();
    let mut assignments = Vec::<String>::new();
    for word in variable
        .trim_start_matches(is_separator)
        .split_inclusive(is_separator)
    {
        let starts_assignment = word
            .split_once('=')
            .is_some_and(|(name, _)| looks_like_setting(name));
        match assignments.last_mut() {
            Some(previous) if !starts_assignment => *previous += word,
            _ => assignments.push(word.to_owned()),
        }
    }
    assignments
        .iter()
        .map(|text| text.trim_end_matches(is_separator).to_owned())
        .collect()
}

fn parse_assignment(text: &str, location: &str) -> Result<Property, String> {
    match text.split_once('=') {
        Some((name, value)) => Ok(Property::new(name.trim(), value, Origin::Set, location)),
        None if is_secret_name(text) => Err(format!("{location}: expected KEY=VALUE")),
        None => Err(format!("{location}: expected KEY=VALUE, not '{text}'")),
    }
}

fn variable_of(flag: &str) -> String {
    format!("RAUDAL_{}", flag.to_uppercase().replace('-', "_"))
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
            "Any line of a server.properties, with units such as 1GiB or 7d; may be repeated [env: {SET_VARIABLE}, separated by commas or spaces]"
        );
        let set = Arg::new("set")
            .long("set")
            .value_name("KEY=VALUE")
            .action(ArgAction::Append)
            .help(help);
        let flags = named_flags().map(|(setting, flag)| {
            Arg::new(flag)
                .long(flag)
                .value_name("VALUE")
                .allow_negative_numbers(true)
                .env(variable_of(flag))
                .help(format!(
                    "{} [{}, default: {}]",
                    setting.help,
                    setting.name,
                    setting.default_text()
                ))
        });
        command.args(
            [set]
                .into_iter()
                .chain(flags)
                .map(|flag| flag.help_heading("Settings")),
        )
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SettingArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0 = matches.clone();
        Ok(())
    }
}
