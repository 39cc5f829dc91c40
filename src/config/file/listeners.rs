//! Reads Kafka's named listeners.

use super::{ConfigFile, Property};
use crate::security::listener::Protocol;

pub struct NamedListener {
    /// In capitals.
    pub name: String,
    pub protocol: Protocol,
    /// Its value is `HOST:PORT`.
    pub address: Property,
}

impl ConfigFile {
    /// Those to listen on.
    pub fn listeners(&self) -> Result<Vec<NamedListener>, String> {
        self.for_clients("listeners", "0.0.0.0")
    }

    /// Those to tell clients of.
    pub fn advertised(&self) -> Result<Vec<NamedListener>, String> {
        self.for_clients("advertised.listeners", &rustix::system::uname().nodename().to_string_lossy())
    }

    /// All but the controller's.
    fn for_clients(&self, name: &str, empty_host: &str) -> Result<Vec<NamedListener>, String> {
        let Some(listeners) = self.get(name) else { return Ok(Vec::new()) };
        let items = |name| self.get(name).into_iter().flat_map(Property::items);
        let mut found = Vec::new();
        for listener in listeners.items() {
            let (name, address) = listener.split_once("://").ok_or_else(|| {
                listeners.refusal(format_args!("expected NAME://HOST:PORT, not '{listener}'"))
            })?;
            if items("controller.listener.names").any(|controller| controller.eq_ignore_ascii_case(name)) {
                continue;
            }
            let protocol = items("listener.security.protocol.map")
                .filter_map(|entry| entry.split_once(':'))
                .find(|(mapped, _)| mapped.trim().eq_ignore_ascii_case(name))
                .map_or(name, |(_, protocol)| protocol);
            let protocol = protocol.parse().map_err(|_| {
                listeners
                    .refusal(format_args!("listener.security.protocol.map gives {name} no known protocol"))
            })?;
            let host = if address.starts_with(':') && !address.starts_with("::") { empty_host } else { "" };
            let address = listeners.with_value(format!("{host}{address}"));
            found.push(NamedListener { name: name.to_ascii_uppercase(), protocol, address });
        }
        Ok(found)
    }
}
