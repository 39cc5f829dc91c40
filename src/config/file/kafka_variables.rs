//! Turns the `KAFKA_*` variables into entries, by the rules of the `apache/kafka` image.

use std::path::Path;

use super::{Origin, Property, Variables, is_for_flags, names, properties, providers};
use crate::config::spelling;

const PREFIX: &str = "KAFKA_";
const LISTENERS: &str = "listeners";
const ADVERTISED: &str = "advertised.listeners";
const SECRETS_DIR: &str = "/etc/kafka/secrets";
/// For these settings an empty variable counts as none, so that the image's default stays.
const NEVER_EMPTY: [&str; 4] = [LISTENERS, ADVERTISED, "log.dirs", "log.dir"];

/// A variable that names a file in [`SECRETS_DIR`].
struct SecretFile {
    /// The variable's name, as a setting.
    name: &'static str,
    /// The setting that gets the file's path, or its contents if the setting is a password.
    target: &'static str,
}

#[rustfmt::skip]
const SECRET_FILES: [SecretFile; 5] = [
    SecretFile { name: "ssl.keystore.filename", target: "ssl.keystore.location" },
    SecretFile { name: "ssl.keystore.credentials", target: "ssl.keystore.password" },
    SecretFile { name: "ssl.key.credentials", target: "ssl.key.password" },
    SecretFile { name: "ssl.truststore.filename", target: "ssl.truststore.location" },
    SecretFile { name: "ssl.truststore.credentials", target: "ssl.truststore.password" },
];

/// Returns whether the variable is one that Kubernetes sets for each service, such as `KAFKA_PORT=tcp://10.0.0.1:9092`.
pub fn is_service_link(name: &str, value: &str) -> bool {
    let is_url = ["tcp://", "udp://", "sctp://"]
        .iter()
        .any(|scheme| value.starts_with(scheme));
    let names_port =
        |(at, word): (usize, &str)| name[at + word.len()..].starts_with(|next: char| next.is_ascii_digit());
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || name.ends_with("_PORT") && is_url
        || name.match_indices("_PORT_").any(names_port)
}

/// Converts the part of a variable's name after its prefix. `_` becomes `.`, `__` becomes `_` and `___` becomes `-`.
fn to_setting_name(words: &str) -> String {
    words
        .to_lowercase()
        .replace('_', ".")
        .replace("...", "-")
        .replace("..", "_")
}

/// Returns the broker setting that the part of a variable's name after its prefix stands for, if there is one.
pub fn setting_of_variable(words: &str) -> Option<String> {
    let name = to_setting_name(words);
    let is_setting = spelling::setting_of(&name).is_some()
        || is_for_flags(&name)
        || names::known().any(|known| known == name);
    is_setting.then_some(name)
}

/// Kafka's image writes each value into a properties file, so `\\` and a `\` at the end of a line mean what they mean
/// there. Several lines without such a `\` would be cut off there, and are kept whole here.
fn unescape(value: &str) -> String {
    match properties::parse(Path::new(""), &format!("name={value}")).as_deref() {
        Ok([only]) => only.value.clone(),
        _ => value.to_owned(),
    }
}

/// The `KAFKA_*` variables of an environment, as entries.
pub struct KafkaVariables(Vec<Property>);

impl KafkaVariables {
    pub fn of(variables: &Variables) -> Self {
        let entries = variables.iter().filter_map(|(variable, value)| {
            let name = to_setting_name(variable.strip_prefix(PREFIX)?);
            let entry = Property::new(&name, &unescape(value), Origin::KafkaVariable, variable);
            let is_unset = entry.value.is_empty() && NEVER_EMPTY.contains(&name.as_str());
            (!is_unset && !is_service_link(variable, value)).then_some(entry)
        });
        Self(entries.collect())
    }

    /// Returns the variables that name a broker setting.
    pub fn naming_settings(&self) -> Vec<&str> {
        let variables = self.0.iter().map(|entry| entry.location.as_str());
        variables
            .filter(|variable| setting_of_variable(&variable[PREFIX.len()..]).is_some())
            .collect()
    }

    /// Returns the entries together with those that Kafka's image derives from them, and the problems found.
    pub fn into_entries(mut self) -> (Vec<Property>, Vec<String>) {
        self.derive_listeners();
        // The JAAS file that `KAFKA_OPTS` names is read with the listeners, so that variable is not an ignored one.
        self.0
            .retain(|entry| entry.name != "opts" || !entry.value.contains("java.security.auth.login.config"));
        let mut problems = Vec::from_iter(self.check_not_bitnami().err());
        for file in &SECRET_FILES {
            problems.extend(self.apply_secret_file(file).err());
        }
        (self.0, problems)
    }

    fn get(&self, name: &str) -> Option<&Property> {
        self.0
            .iter()
            .find(|entry| entry.name == name && !entry.value.is_empty())
    }

    /// Without `KAFKA_LISTENERS`, the node listens on every interface at each advertised port.
    fn derive_listeners(&mut self) {
        let (None, Some(advertised)) = (self.get(LISTENERS), self.get(ADVERTISED)) else {
            return;
        };
        let on_every_interface = |item: &str| {
            let (name, address) = item.split_once("://")?;
            Some(format!("{name}://0.0.0.0:{}", address.rsplit_once(':')?.1))
        };
        // A malformed item is reported for `advertised.listeners`, where the operator wrote it.
        if let Some(items) = advertised
            .items()
            .map(on_every_interface)
            .collect::<Option<Vec<_>>>()
        {
            let mut listeners = advertised.with_value(items.join(","));
            listeners.name = LISTENERS.to_owned();
            self.0.push(listeners);
        }
    }

    /// Fails if the node is described by the variables of Bitnami's image, with which Kafka's image does not start
    /// either. Ignoring them would give an open broker with the default retention.
    fn check_not_bitnami(&self) -> Result<(), String> {
        match self.0.iter().find(|entry| entry.name.starts_with("cfg.")) {
            Some(entry) if self.get("process.roles").is_none() => Err(entry
                .error("only Bitnami's image reads KAFKA_CFG_*; remove CFG_ from these variables' names")),
            _ => Ok(()),
        }
    }

    /// Replaces a variable that names a file with the setting that it stands for.
    ///
    /// Kafka's image reads these variables only if an advertised listener's name ends in `SSL`, and those of the trust
    /// store only if clients are asked for certificates. Otherwise they must neither beat the setting itself nor stop
    /// the start.
    fn apply_secret_file(&mut self, SecretFile { name, target }: &SecretFile) -> Result<(), String> {
        let contains = |name, part| self.get(name).is_some_and(|entry| entry.value.contains(part));
        let is_required = contains(ADVERTISED, "SSL://")
            && (!name.contains("truststore") || contains("ssl.client.auth", "requ"));
        let Some(entry) = self
            .get(name)
            .filter(|_| is_required || self.get(target).is_none())
        else {
            return Ok(());
        };
        let path = Path::new(SECRETS_DIR).join(&entry.value);
        let value = if target.ends_with(".password") {
            providers::read_value(&path).map(|password| unescape(&password))
        } else {
            Ok(path.display().to_string())
        };
        let replacement = match value {
            Ok(value) => Property::new(target, &value, Origin::KafkaVariable, &entry.location),
            Err(reason) if is_required => return Err(entry.error(reason)),
            Err(_) => return Ok(()),
        };
        self.0
            .retain(|entry| entry.name != *name && entry.name != *target);
        self.0.push(replacement);
        Ok(())
    }
}
