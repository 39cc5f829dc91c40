//! The arguments that give broker settings: `--set`, `RAUDAL_SET`, and the flag of each setting that declares
//! one.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::config::{SAID_BY_FLAG, Setting, Settings, spelling};

const SET_VARIABLE: &str = "RAUDAL_SET";

/// Names and values, in rising precedence.
pub struct SettingArgs(Vec<(String, String)>);

impl SettingArgs {
    pub fn apply(&self, settings: &mut Settings) -> Result<(), String> {
        for (name, value) in &self.0 {
            if let Some((_, flag)) = SAID_BY_FLAG.iter().find(|(kafka_name, _)| kafka_name == name) {
                return Err(format!("use {flag} in place of the setting {name}"));
            }
            spelling::assign(settings, name, value)?;
        }
        Ok(())
    }
}

/// A word without `=` continues a list, as in `log.cleanup.policy=compact,delete`.
fn pairs_in(variable: &str) -> Result<Vec<(String, String)>, String> {
    let mut pairs = Vec::<(String, String)>::new();
    for word in variable.replace(',', " ").split_whitespace() {
        match pairs.last_mut() {
            Some((_, list)) if !word.contains('=') => list.extend([",", word]),
            _ => pairs.push(pair(word)?),
        }
    }
    Ok(pairs)
}

fn by_precedence(mut pairs: Vec<(String, String)>) -> Vec<(String, String)> {
    pairs.sort_by_key(|(name, _)| spelling::precedence(name));
    pairs
}

fn pair(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or_else(|| format!("expected KEY=VALUE, not '{text}'"))?;
    Ok((name.trim().to_owned(), value.to_owned()))
}

fn named_flags() -> impl Iterator<Item = (&'static Setting, &'static str)> {
    Settings::ALL.iter().filter_map(|setting| Some((setting, setting.flag?)))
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
            .value_parser(pair)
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
                    setting.show(setting.default)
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
        let named = |source| {
            named_flags().filter(move |(_, flag)| matches.value_source(flag) == Some(source)).filter_map(
                |(setting, flag)| Some((setting.name.to_owned(), matches.get_one::<String>(flag)?.clone())),
            )
        };
        // clap would drop the whole variable as soon as one `--set` is given.
        let variable = std::env::var_os(SET_VARIABLE).unwrap_or_default();
        let invalid = |reason| {
            clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{SET_VARIABLE}: {reason}"))
        };
        let mut pairs = by_precedence(pairs_in(&variable.to_string_lossy()).map_err(invalid)?);
        pairs.extend(named(ValueSource::EnvVariable));
        pairs.extend(by_precedence(matches.get_many("set").into_iter().flatten().cloned().collect()));
        pairs.extend(named(ValueSource::CommandLine));
        Ok(Self(pairs))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| self.0.extend(updated.0))
    }
}
