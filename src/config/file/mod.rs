//! Reads a Kafka `server.properties` file, given with `--config`, into a node's configuration.

mod error;
mod foreign;
mod jaas;
mod listeners;
mod oauthbearer;
mod properties;
mod sasl;
mod security;
mod tls;

use std::path::{Path, PathBuf};

pub use error::ConfigFileError;
pub use jaas::SystemProperties;
pub use listeners::NamedListener;
pub use properties::{Property, parse as parse_properties, read as read_properties};

use super::{SettingError, Settings, spelling};
use crate::protocol::ids::NodeId;

/// A Kafka setting that is a flag in Raudal.
pub struct FlagEquivalent {
    pub setting: &'static str,
    pub flag: &'static str,
}

pub const FLAG_EQUIVALENTS: [FlagEquivalent; 15] = [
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

/// A parsed `server.properties` file.
///
/// Most entries that correspond to a flag are checked only when their accessor is called, so a flag can override a
/// value that would be rejected. The listeners and `authorizer.class.name` are checked when the file is read, so no
/// flag can hide an error in them.
#[derive(Debug, Default)]
pub struct ConfigFile {
    /// The broker settings, with the file's values applied.
    pub settings: Settings,
    /// The names of the Kafka settings in the file that have no effect in Raudal.
    pub ignored: Vec<String>,
    /// The entries that correspond to flags or describe listeners, which the accessors parse on demand.
    for_flags: Vec<Property>,
    /// The arguments of [`Self::read`], unless the file is a pipe and cannot be read again.
    origin: Option<(PathBuf, bool)>,
}

fn names_for_flags() -> impl Iterator<Item = &'static str> {
    FLAG_EQUIVALENTS
        .into_iter()
        .map(|equivalent| equivalent.setting)
        .chain(LISTENER_SETTINGS)
}

impl ConfigFile {
    /// Reads and checks the file. The error has a line for each problem that is found here, so that the operator can
    /// fix them all at once. The accessors may find more problems later.
    pub fn read(path: &Path, is_standalone: bool) -> Result<Self, ConfigFileError> {
        let mut properties = properties::read(path)?;
        properties.sort_by_key(|property| spelling::precedence(&property.name));
        let mut file = Self {
            origin: path.is_file().then(|| (path.to_owned(), is_standalone)),
            ..Self::default()
        };
        let mut errors = Vec::new();
        for property in properties {
            errors.extend(file.add_property(property, is_standalone).err());
        }
        // The listeners and the authorizer are checked now, so that a flag cannot hide an error in them.
        errors.extend(file.listeners().err());
        errors.extend(file.advertised().err());
        errors.extend(file.has_acls().err());
        if errors.is_empty() {
            Ok(file)
        } else {
            Err(ConfigFileError::Several(errors))
        }
    }

    /// Applies one entry as a broker setting, keeps it for the accessors, or notes it as ignored. Fails if its name is
    /// unknown or its value is not acceptable.
    fn add_property(&mut self, property: Property, is_standalone: bool) -> Result<(), ConfigFileError> {
        let Property { name, value, .. } = &property;
        let is_ignorable = foreign::is_ignorable(&property, is_standalone)?;
        if spelling::names().any(|known| known == name) {
            spelling::assign(&mut self.settings, name, value)
                .map_err(|error| ConfigFileError::Entry(property.error(error)))?;
        } else if names_for_flags().any(|known| known == name) || security::is_about_listeners(name) {
            if value.contains(char::REPLACEMENT_CHARACTER) {
                return Err(property.invalid("the value is not UTF-8; save the file as UTF-8"));
            }
            // A properties file has no quoting and no trailing comments. A path or a rack would silently get them as
            // part of its name.
            let looks_quoted =
                value.starts_with(['"', '\'']) || value.contains(" #") || value.contains("\t#");
            if looks_quoted && !tls::is_secret(name) && !name.ends_with(sasl::JAAS_CONFIG) {
                return Err(property.invalid("quotes and a comment would be part of the value; remove them"));
            }
            self.for_flags.push(property);
        } else if is_ignorable {
            self.ignored.push(property.name);
        } else {
            let known = spelling::names().chain(names_for_flags()).chain(foreign::names());
            return Err(ConfigFileError::Entry(
                property.error(SettingError::unknown(name, known)),
            ));
        }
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

    /// Returns the directory in `log.dirs`, or else in `log.dir`. Fails if the entry lists several.
    pub fn data_dir(&self) -> Result<Option<PathBuf>, ConfigFileError> {
        let Some(dirs) = self.get("log.dirs").or(self.get("log.dir")) else {
            return Ok(None);
        };
        match dirs.items().collect::<Vec<_>>()[..] {
            [dir] => Ok(Some(dir.into())),
            _ => Err(dirs.invalid("Raudal keeps its data in one directory; name one, or pass --data-dir")),
        }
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
