//! Reads Kafka's broker settings into a node's configuration. They come from a `server.properties` file, from the
//! variables of Kafka's image and from `--set`, and every source takes the same names.

mod error;
mod foreign;
mod in_force;
mod jaas;
mod kafka_settings;
mod kafka_variables;
mod listeners;
mod log_dirs;
mod merge;
mod names;
mod oauthbearer;
mod properties;
mod providers;
mod quorum;
mod remote_storage;
mod reread;
mod sasl;
mod secrets;
mod security;
mod tls;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use error::ConfigFileError;
pub use in_force::StartupSetting;
pub use jaas::SystemProperties;
pub use kafka_variables::{KafkaVariables, is_service_link, setting_of_variable};
pub use listeners::NamedListener;
pub use names::looks_like_setting;
pub use properties::{Origin, Property, parse as parse_properties, read as read_properties};
pub use providers::resolve_placeholders;
pub use quorum::{NodeListener, Roles};
pub use secrets::is_secret_name;

use self::kafka_settings::Substitute;
use self::providers::Providers;
use self::reread::Inputs;
use super::{Setting, Settings, spelling};
use crate::protocol::ids::NodeId;

/// The largest properties file, JAAS file, or file that a value is read from.
const MAX_FILE_BYTES: usize = 16 << 20;

/// The process's environment variables, by name.
pub type Variables = BTreeMap<String, String>;

/// A Kafka setting that is a flag in Raudal.
pub struct FlagEquivalent {
    pub setting: &'static str,
    pub flag: &'static str,
}

pub const FLAG_EQUIVALENTS: [FlagEquivalent; 16] = [
    FlagEquivalent {
        setting: "advertised.listeners",
        flag: "--advertise",
    },
    FlagEquivalent {
        setting: "allow.everyone.if.no.acl.found",
        flag: "--allow-without-acl",
    },
    FlagEquivalent {
        setting: "authorizer.class.name",
        flag: "--acls",
    },
    FlagEquivalent {
        setting: "broker.id",
        flag: "--node-id",
    },
    FlagEquivalent {
        setting: "broker.rack",
        flag: "--rack",
    },
    FlagEquivalent {
        setting: "listeners",
        flag: "--listener",
    },
    FlagEquivalent {
        setting: "log.dir",
        flag: "--data-dir",
    },
    FlagEquivalent {
        setting: "log.dirs",
        flag: "--data-dir",
    },
    FlagEquivalent {
        setting: "node.id",
        flag: "--node-id",
    },
    FlagEquivalent {
        setting: remote_storage::SETTING,
        flag: "--object-store",
    },
    FlagEquivalent {
        setting: "sasl.enabled.mechanisms",
        flag: "--sasl-mechanisms",
    },
    FlagEquivalent {
        setting: "ssl.client.auth",
        flag: "--tls-client-auth",
    },
    FlagEquivalent {
        setting: "ssl.keystore.location",
        flag: "--tls-cert",
    },
    FlagEquivalent {
        setting: "ssl.principal.mapping.rules",
        flag: "--tls-name-rules",
    },
    FlagEquivalent {
        setting: "ssl.truststore.location",
        flag: "--tls-ca",
    },
    FlagEquivalent {
        setting: "super.users",
        flag: "--superuser",
    },
];
/// The Kafka settings that have no flag, but are needed to interpret the listeners.
const LISTENER_SETTINGS: [&str; 3] = [
    "controller.listener.names",
    "listener.security.protocol.map",
    "security.inter.broker.protocol",
];

/// The entries of a `server.properties` file, merged with those of the variables and of `--set`.
///
/// Most entries that correspond to a flag are checked only when their accessor is called, so a flag can override a
/// value that would be rejected. The listeners and `authorizer.class.name` are checked at once, so no flag can hide an
/// error in them.
#[derive(Debug, Default)]
pub struct ConfigFile {
    /// The broker settings, with the entries' values applied.
    pub settings: Settings,
    /// A message for each value that Kafka allows and that Raudal has replaced.
    pub warnings: Vec<String>,
    /// The entries that have no effect in Raudal.
    ignored: Vec<Property>,
    /// The entry that gave each broker setting its value, by the setting's name.
    assigned: BTreeMap<&'static str, Property>,
    /// The entries that correspond to flags or describe listeners, which the accessors parse on demand.
    for_flags: Vec<Property>,
    inputs: Arc<Inputs>,
}

fn names_for_flags() -> impl Iterator<Item = &'static str> {
    FLAG_EQUIVALENTS
        .into_iter()
        .map(|equivalent| equivalent.setting)
        .chain(LISTENER_SETTINGS)
        .chain(log_dirs::SETTINGS)
        .chain(quorum::SETTINGS)
}

/// Returns whether an entry with this name is kept for the accessors.
fn is_for_flags(name: &str) -> bool {
    names_for_flags().any(|known| known == name) || security::is_about_listeners(name)
}

impl ConfigFile {
    /// Merges and checks the entries of `sources`, which are in rising precedence. Also returns every problem that is
    /// found here, so that the operator can fix them all at once. The accessors may find more. `path` is the file
    /// that the first source was read from.
    pub fn from_sources(
        path: Option<&Path>,
        sources: Vec<Vec<Property>>,
        variables: &Variables,
    ) -> (Self, Vec<ConfigFileError>) {
        let properties = merge::merge(sources);
        let providers = Providers::new(&properties, variables);
        let mut file = Self::default();
        let mut errors = Vec::new();
        for property in &properties {
            errors.extend(file.add_property(property, &providers).err());
        }
        errors.extend(file.check_guarded());
        errors.extend(file.listeners().err());
        errors.extend(file.advertised().err());
        errors.extend(file.has_acls().err());
        errors.extend(file.roles().err());
        errors.extend(file.check_controller_protocols().err());
        errors.extend(file.check_controller_listener_is_named().err());
        file.inputs = Arc::new(Inputs {
            path: path.filter(|path| path.is_file()).map(Path::to_owned),
            entries: properties,
            variables: variables.clone(),
        });
        (file, errors)
    }

    /// Applies one entry as a broker setting, keeps it for the accessors, or notes it as ignored. Fails if its name is
    /// misspelt or its value is not acceptable.
    fn add_property(&mut self, property: &Property, providers: &Providers) -> Result<(), ConfigFileError> {
        let name = &property.name;
        if let Some(setting) = spelling::setting_of(name) {
            self.assign(setting, providers.resolve(property)?)
        } else if is_for_flags(name) {
            self.keep(providers.resolve(property)?)
        } else if providers::is_about_providers(name) {
            Ok(())
        } else {
            names::check_not_misspelt(property)?;
            // A vendor's line may use a provider that only its vendor has, so a failure here is no error.
            let resolved = providers.resolve(property).unwrap_or_else(|_| property.clone());
            self.ignored.push(resolved);
            Ok(())
        }
    }

    /// Gives `setting` the entry's value. If only Kafka allows that value, a substitute is used.
    fn assign(&mut self, setting: &'static Setting, property: Property) -> Result<(), ConfigFileError> {
        if let Err(error) = spelling::assign(&mut self.settings, &property.name, &property.value) {
            let substitute = kafka_settings::substitute(setting, &property)
                .ok_or_else(|| ConfigFileError::Entry(property.error(error)))?;
            let Substitute::Value(value) = substitute else {
                self.ignored.push(property);
                return Ok(());
            };
            let value = setting.format_value(value);
            self.settings
                .set(setting.name, &value)
                .expect("a substitute is in range");
            self.warnings.push(property.error_with_name(format_args!(
                "using {value}, since Raudal takes {}",
                setting.expected()
            )));
        }
        self.assigned.insert(setting.name, property);
        Ok(())
    }

    /// Keeps an entry for the accessors.
    fn keep(&mut self, property: Property) -> Result<(), ConfigFileError> {
        let value = &property.value;
        if value.contains(char::REPLACEMENT_CHARACTER) {
            return Err(property.invalid("the value is not UTF-8; save the file as UTF-8"));
        }
        // A properties file has no quoting and no trailing comments. A path or a rack would silently get them as part
        // of its name. A password may really contain them.
        let has_extras = value.starts_with(['"', '\'']) || value.contains(" #") || value.contains("\t#");
        if has_extras && !is_secret_name(&property.name) {
            return Err(property.invalid("quotes and a comment would be part of the value; remove them"));
        }
        self.for_flags.push(property);
        Ok(())
    }

    /// Returns the kept entry with this name. An empty value counts as no entry.
    fn get(&self, name: &str) -> Option<&Property> {
        self.for_flags
            .iter()
            .find(|property| property.name == name && !property.value.is_empty())
    }

    pub fn rack(&self) -> Option<String> {
        self.get("broker.rack").map(|rack| rack.value.clone())
    }

    /// Returns the id in `node.id` or `broker.id`. Fails if both are set and differ.
    pub fn node_id(&self) -> Result<Option<NodeId>, ConfigFileError> {
        let mut found = None;
        // In Kafka, -1 means that the id is not set.
        let ids = ["node.id", "broker.id"]
            .into_iter()
            .filter_map(|name| self.get(name));
        for property in ids.filter(|id| id.value != "-1") {
            let text = &property.value;
            let max = NodeId::MAX.0;
            let id = text
                .parse()
                .ok()
                .filter(|id| *id <= max)
                .map(NodeId)
                .ok_or_else(|| {
                    property.invalid(format_args!(
                        "expected a whole number from 0 to {max}, not '{text}'"
                    ))
                })?;
            if found.replace(id).is_some_and(|other| other != id) {
                return Err(property.invalid("it differs from node.id; keep one of them"));
            }
        }
        Ok(found)
    }
}
