//! Reads the environment, and finds the `RAUDAL_*` variables in it that no command reads.

use clap::{Command, CommandFactory};

use super::Cli;
use super::connect::PASSWORD_VARIABLE;
use crate::config::{Variables, is_service_link, setting_of_variable};
use crate::util::words::nearest_name;

pub const SET_VARIABLE: &str = "RAUDAL_SET";
const PREFIX: &str = "RAUDAL_";

/// Returns the process's variables. Bytes that are not UTF-8 become U+FFFD, which no setting accepts.
pub fn read() -> Variables {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os()
        .map(|(name, value)| (text(name), text(value)))
        .collect()
}

/// A `RAUDAL_*` variable that no command reads.
pub struct Unknown {
    pub message: String,
    /// Whether it is clear what the variable was meant to set.
    pub is_misspelt: bool,
}

/// Returns the variables of the flags of `command` and of its subcommands.
fn of_flags(command: &Command) -> Vec<String> {
    let own = command.get_arguments().filter_map(|flag| flag.get_env());
    own.map(|name| name.to_string_lossy().into_owned())
        .chain(command.get_subcommands().flat_map(of_flags))
        .collect()
}

/// Returns whether the project's tests and scripts use the variable. `words` is its name without the prefix.
fn is_for_tests(words: &str) -> bool {
    words == "BIN" || words.ends_with("_BIN") || words.starts_with("TEST_") || words.starts_with("FUZZ")
}

pub fn unknown(variables: &Variables) -> Vec<Unknown> {
    let mut names = variables
        .iter()
        .filter(|(name, value)| !is_service_link(name, value))
        .filter_map(|(name, _)| name.strip_prefix(PREFIX))
        .filter(|words| !is_for_tests(words))
        .peekable();
    if names.peek().is_none() {
        return Vec::new();
    }
    let mut known = of_flags(&Cli::command());
    known.extend([SET_VARIABLE, PASSWORD_VARIABLE].map(String::from));
    let known: Vec<_> = known
        .iter()
        .filter_map(|name| name.strip_prefix(PREFIX))
        .collect();
    names
        .filter(|words| !known.contains(words))
        .map(|words| explain(words, &known))
        .collect()
}

fn explain(words: &str, known: &[&str]) -> Unknown {
    let upper = words.to_ascii_uppercase();
    let nearest = nearest_name(&upper, known.iter().copied());
    let setting = setting_of_variable(words).filter(|setting| setting != "port");
    let related = known
        .iter()
        .filter(|known| known.starts_with(&upper) || upper.starts_with(**known))
        .min_by_key(|known| known.len().abs_diff(upper.len()));
    let advice = match (nearest, &setting, related) {
        (Some(name), ..) | (None, None, Some(&name)) => format!("; did you mean {PREFIX}{name}?"),
        (None, Some(setting), _) => format!("; did you mean {SET_VARIABLE}={setting}=...?"),
        (None, None, None) => String::new(),
    };
    Unknown {
        message: format!("{PREFIX}{words} is not a variable that Raudal reads{advice}"),
        is_misspelt: nearest.is_some() || setting.is_some(),
    }
}
