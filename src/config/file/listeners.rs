//! Reads `listeners` and `advertised.listeners` from a configuration file.

use super::{ConfigFile, ConfigFileError, Property};
use crate::security::listener::Protocol;

/// One `NAME://HOST:PORT` item of a list of listeners.
pub struct NamedListener {
    /// The listener's name, in upper case.
    pub name: String,
    pub protocol: Protocol,
    /// The file's entry, with just this listener's `HOST:PORT` as its value, so that an error can name the line.
    pub address: Property,
}

impl ConfigFile {
    /// Returns the listeners to bind. A host stays empty if it is, which means every interface.
    pub fn listeners(&self) -> Result<Vec<NamedListener>, ConfigFileError> {
        self.client_listeners("listeners", "")
    }

    /// Returns the addresses to advertise to clients. An empty host means this machine's host name.
    pub fn advertised(&self) -> Result<Vec<NamedListener>, ConfigFileError> {
        self.client_listeners(
            "advertised.listeners",
            &rustix::system::uname().nodename().to_string_lossy(),
        )
    }

    /// Returns what `listener.security.protocol.map` gives for a listener. One that is not in the map must be named after
    /// its protocol.
    pub(super) fn protocol_name<'a>(&'a self, listener: &'a str) -> &'a str {
        let map = self
            .get("listener.security.protocol.map")
            .into_iter()
            .flat_map(Property::items);
        map.filter_map(|entry| entry.split_once(':'))
            .find(|(mapped, _)| mapped.trim().eq_ignore_ascii_case(listener))
            .map_or(listener, |(_, protocol)| protocol)
    }

    /// Parses the list of listeners in the setting `name`, without those in `controller.listener.names`. `empty_host`
    /// stands in for a host that is left out.
    fn client_listeners(&self, name: &str, empty_host: &str) -> Result<Vec<NamedListener>, ConfigFileError> {
        let Some(listeners) = self.get(name) else {
            return Ok(Vec::new());
        };
        let items = |name| self.get(name).into_iter().flat_map(Property::items);
        let mut found = Vec::new();
        for listener in listeners.items() {
            let (name, address) = listener.split_once("://").ok_or_else(|| {
                listeners.invalid(format_args!("expected NAME://HOST:PORT, not '{listener}'"))
            })?;
            if items("controller.listener.names").any(|controller| controller.eq_ignore_ascii_case(name)) {
                continue;
            }
            let protocol = self.protocol_name(name).parse().map_err(|_| {
                listeners.invalid(format_args!(
                    "listener.security.protocol.map gives {name} no known protocol"
                ))
            })?;
            let lacks_host = address.starts_with(':') && !address.starts_with("::");
            let host = if lacks_host { empty_host } else { "" };
            let address = listeners.with_value(format!("{host}{address}"));
            found.push(NamedListener {
                name: name.to_ascii_uppercase(),
                protocol,
                address,
            });
        }
        Ok(found)
    }
}
