//! `--config`: what a Kafka `server.properties` means to a node.

mod foreign;
mod listeners;
mod properties;
mod security;

use std::path::{Path, PathBuf};

pub use listeners::NamedListener;
pub use properties::{Property, read as read_properties};

use super::{SettingError, Settings, spelling};
use crate::protocol::ids::NodeId;

/// Kafka's names for what our flags say.
pub const SAID_BY_FLAG: [(&str, &str); 15] = [
    ("advertised.listeners", "--advertise"),
    ("allow.everyone.if.no.acl.found", "--allow-without-acl"),
    ("authorizer.class.name", "--acls"),
    ("broker.id", "--node-id"),
    ("broker.rack", "--rack"),
    ("listeners", "--listener"),
    ("log.dir", "--data-dir"),
    ("log.dirs", "--data-dir"),
    ("node.id", "--node-id"),
    ("sasl.enabled.mechanisms", "--sasl-mechanisms"),
    ("ssl.client.auth", "--tls-client-auth"),
    ("ssl.keystore.location", "--tls-cert"),
    ("ssl.principal.mapping.rules", "--tls-name-rules"),
    ("ssl.truststore.location", "--tls-ca"),
    ("super.users", "--superuser"),
];
const ABOUT_LISTENERS: [&str; 3] =
    ["controller.listener.names", "listener.security.protocol.map", "security.inter.broker.protocol"];

/// What stands for a flag is checked only when it is asked for, so a flag can replace a value that would
/// be refused. No flag lifts a refusal about security.
#[derive(Debug, Default)]
pub struct ConfigFile {
    pub settings: Settings,
    /// The names of Kafka's settings that have no effect here.
    pub ignored: Vec<String>,
    for_flags: Vec<Property>,
}

fn names_for_flags() -> impl Iterator<Item = &'static str> {
    SAID_BY_FLAG.into_iter().map(|(name, _)| name).chain(ABOUT_LISTENERS)
}

impl ConfigFile {
    /// The error has a line for each fault, so that one round of edits can mend the file.
    pub fn read(path: &Path, is_standalone: bool) -> Result<Self, String> {
        let mut properties = properties::read(path)?;
        properties.sort_by_key(|property| spelling::precedence(&property.name));
        let mut file = Self::default();
        let mut faults: Vec<_> =
            properties.into_iter().filter_map(|entry| file.take(entry, is_standalone).err()).collect();
        faults.extend(
            [file.listeners().err(), file.advertised().err(), file.has_acls().err()].into_iter().flatten(),
        );
        if faults.is_empty() { Ok(file) } else { Err(faults.join("\n")) }
    }

    fn take(&mut self, property: Property, is_standalone: bool) -> Result<(), String> {
        let Property { name, value, .. } = &property;
        let is_ignorable = foreign::is_ignorable(&property, is_standalone)?;
        if spelling::names().any(|known| known == name) {
            spelling::assign(&mut self.settings, name, value).map_err(|error| property.error(error))?;
        } else if names_for_flags().any(|known| known == name) || security::is_about_listeners(name) {
            if value.contains(char::REPLACEMENT_CHARACTER) {
                return Err(property.refusal("the value is not UTF-8; save the file as UTF-8"));
            }
            // A path or a rack would take these as part of its name, and nobody would notice.
            if value.starts_with(['"', '\'']) || value.contains(" #") || value.contains("\t#") {
                return Err(property.refusal("quotes and a comment would be part of the value; remove them"));
            }
            self.for_flags.push(property);
        } else if is_ignorable {
            self.ignored.push(property.name);
        } else {
            let known = spelling::names().chain(names_for_flags()).chain(foreign::names());
            return Err(property.error(SettingError::unknown(name, known)));
        }
        Ok(())
    }

    fn get(&self, name: &str) -> Option<&Property> {
        self.for_flags.iter().find(|property| property.name == name && !property.value.is_empty())
    }

    pub fn rack(&self) -> Option<String> {
        self.get("broker.rack").map(|rack| rack.value.clone())
    }

    pub fn data_dir(&self) -> Result<Option<PathBuf>, String> {
        let Some(dirs) = self.get("log.dirs").or(self.get("log.dir")) else { return Ok(None) };
        match dirs.items().collect::<Vec<_>>()[..] {
            [dir] => Ok(Some(dir.into())),
            _ => Err(dirs.refusal("Raudal keeps its data in one directory; name one, or pass --data-dir")),
        }
    }

    pub fn node_id(&self) -> Result<Option<NodeId>, String> {
        let mut found = None;
        // -1 is Kafka's way to leave an id unset.
        let ids = ["node.id", "broker.id"].into_iter().filter_map(|name| self.get(name));
        for property in ids.filter(|id| id.value != "-1") {
            let text = &property.value;
            let max = NodeId::MAX.0;
            let id = text.parse().ok().filter(|id| *id <= max).map(NodeId).ok_or_else(|| {
                property.refusal(format_args!("expected a whole number from 0 to {max}, not '{text}'"))
            })?;
            if found.replace(id).is_some_and(|other| other != id) {
                return Err(property.refusal("it differs from node.id; keep one of them"));
            }
        }
        Ok(found)
    }
}
