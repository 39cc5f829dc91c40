//! Reads the node's settings from the file, the variables and the flags, and warns of those that have no effect.

use std::path::Path;

use super::ServeArgs;
use super::problems::Problems;
use crate::cli::variables::{self, SET_VARIABLE};
use crate::config::{ConfigFile, ConfigFileError, KafkaVariables, Origin, Variables, read_properties};

/// Returns the merged settings. Only a file that cannot be read at all is an error, since any further check would then
/// be about a configuration that the operator did not write.
pub fn read(
    args: &ServeArgs,
    variables: &Variables,
    problems: &mut Problems,
) -> Result<ConfigFile, ConfigFileError> {
    let in_file = args.config.as_deref().map(read_properties).transpose()?;
    let mut sources = Vec::from_iter(in_file);
    let of_kafka = KafkaVariables::of(variables);
    if args.kafka_env {
        let (entries, errors) = of_kafka.into_entries();
        sources.push(entries);
        problems.add_all(errors);
    } else if let unread @ [_, ..] = &of_kafka.naming_settings()[..] {
        tracing::warn!("ignoring {}, since --kafka-env is not set", unread.join(", "));
    }
    for unknown in variables::unknown(variables) {
        if unknown.is_misspelt {
            problems.add(unknown.message);
        } else {
            tracing::warn!("{}", unknown.message);
        }
    }
    let set = variables.get(SET_VARIABLE).map_or("", String::as_str);
    sources.extend(args.settings.sources(set, problems));
    let (file, errors) = ConfigFile::from_sources(args.config.as_deref(), sources, variables);
    problems.add_all(errors);
    Ok(file)
}

/// Logs each value that was replaced, and one line for each source that has ignored entries. `path` is the file's.
pub fn warn_of_ignored(file: &ConfigFile, path: Option<&Path>, listeners: &[&str]) {
    for warning in &file.warnings {
        tracing::warn!("{warning}");
    }
    let path = path.unwrap_or(Path::new("")).display().to_string();
    for (origin, source) in [
        (Origin::File, path.as_str()),
        (Origin::KafkaVariable, "the environment"),
        (Origin::Set, "--set"),
    ] {
        let ignored = file.ignored(origin, listeners);
        if !ignored.is_empty() {
            tracing::warn!("{source}: ignoring what only Kafka uses: {}", ignored.join(", "));
        }
    }
}
