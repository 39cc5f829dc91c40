//! Says which entries are in force and where they come from, and which are ignored.

use super::quorum::{BOOTSTRAP_SERVERS, VOTERS};
use super::{ConfigFile, FLAG_EQUIVALENTS, Origin, Property, kafka_settings, looks_like_setting};
use crate::config::Settings;

/// A setting that the node starts with. It never holds a secret, so it is safe to print.
#[derive(Clone, Debug)]
pub struct StartupSetting {
    pub name: String,
    /// The value, or `None` if it is secret.
    pub value: Option<String>,
    /// Where the value comes from: `FILE:LINE`, a variable, a flag or a default.
    pub source: String,
}

impl StartupSetting {
    /// Returns the code of the setting's type in DescribeConfigs.
    pub fn type_code(name: &str) -> i8 {
        kafka_settings::type_code(name)
    }
}

impl From<&Property> for StartupSetting {
    fn from(entry: &Property) -> Self {
        Self {
            name: entry.name.clone(),
            value: (!entry.is_secret()).then(|| entry.value.clone()),
            source: entry.location.clone(),
        }
    }
}

/// Returns whether one of `flags` takes the place of the entry `name`.
fn is_replaced(name: &str, flags: &[&str]) -> bool {
    let is_equivalent = FLAG_EQUIVALENTS.iter().any(|equivalent| {
        // A SASL listener's own `ssl.client.auth` is not what the flag sets.
        let is_for_listener = name.starts_with("listener.name.")
            && name.ends_with(equivalent.setting)
            && equivalent.setting != "ssl.client.auth";
        flags.contains(&equivalent.flag) && (name == equivalent.setting || is_for_listener)
    });
    is_equivalent
        || name == super::log_dirs::METADATA && flags.contains(&"--data-dir")
        || name == "listeners" && flags.contains(&"--listen")
        || [VOTERS, BOOTSTRAP_SERVERS].contains(&name) && flags.contains(&"--peers")
}

/// Returns whether the entry has the prefix of a listener that is not among `listeners`.
fn is_for_absent_listener(entry: &Property, listeners: &[&str]) -> bool {
    entry.name.strip_prefix("listener.name.").is_some_and(|rest| {
        let has_prefix = |listener: &&str| rest.starts_with(&format!("{}.", listener.to_ascii_lowercase()));
        !listeners.iter().any(has_prefix)
    })
}

/// Returns how a warning names an ignored entry. A line that does not look like a setting may be the rest of a key or a
/// password, so only its place is given.
fn label(entry: &Property) -> &str {
    if entry.origin != Origin::KafkaVariable && looks_like_setting(&entry.name) {
        &entry.name
    } else {
        &entry.location
    }
}

impl ConfigFile {
    /// Returns the entries in force that are not in the table of broker settings. `flags` are the flags that were given
    /// a value, and `listeners` are the names of the node's listeners.
    pub fn startup_settings(&self, flags: &[&str], listeners: &[&str]) -> Vec<StartupSetting> {
        let kept = self.for_flags.iter().filter(|entry| {
            let is_shadowed = entry.name == "log.dir" && self.get("log.dirs").is_some();
            !entry.value.is_empty()
                && !is_shadowed
                && !is_replaced(&entry.name, flags)
                && !is_for_absent_listener(entry, listeners)
        });
        let aliases = self
            .assigned
            .iter()
            .filter(|(setting, entry)| entry.name != **setting);
        kept.chain(aliases.map(|(_, entry)| entry))
            .map(StartupSetting::from)
            .collect()
    }

    /// Returns every broker setting with its value in `settings`, which may have had the cluster's defaults applied.
    pub fn broker_settings(&self, settings: &Settings) -> Vec<StartupSetting> {
        let described = Settings::ALL.iter().map(|setting| {
            let entry = self.assigned.get(setting.name);
            let source = match entry {
                Some(entry) => &entry.location,
                None if settings.is_given(setting.name) => "default for this cluster",
                None => "default",
            };
            let value = setting.text_in(settings);
            StartupSetting {
                name: setting.name.to_owned(),
                value: (!entry.is_some_and(Property::is_secret)).then_some(value),
                source: source.to_owned(),
            }
        });
        described.collect()
    }

    /// Returns the names of the entries from `origin` that have no effect on a node with these `listeners`.
    pub fn ignored(&self, origin: Origin, listeners: &[&str]) -> Vec<&str> {
        let unused = self
            .for_flags
            .iter()
            .filter(|entry| is_for_absent_listener(entry, listeners));
        let ignored = self.ignored.iter().chain(unused);
        ignored
            .filter(|entry| entry.origin == origin)
            .map(label)
            .collect()
    }
}
