//! Finds the clients' address among Kafka's named listeners.

use super::{ConfigFile, Property};

impl ConfigFile {
    /// `HOST:PORT` to listen on.
    pub fn listen(&self) -> Result<Option<Property>, String> {
        self.only_address("listeners", "--listen", "0.0.0.0")
    }

    /// `HOST:PORT` to tell clients.
    pub fn advertise(&self) -> Result<Option<Property>, String> {
        let system = rustix::system::uname();
        self.only_address("advertised.listeners", "--advertise", &system.nodename().to_string_lossy())
    }

    fn only_address(&self, name: &str, flag: &str, empty_host: &str) -> Result<Option<Property>, String> {
        let Some(property) = self.get(name) else { return Ok(None) };
        match self.client_addresses(property)?[..] {
            [] => Ok(None),
            [address] if address.starts_with(':') && !address.starts_with("::") => {
                Ok(Some(property.with_value(format!("{empty_host}{address}"))))
            }
            [address] => Ok(Some(property.with_value(address))),
            _ => Err(property
                .refusal(format_args!("Raudal has one listener for clients; keep one, or pass {flag}"))),
        }
    }

    /// The addresses of all listeners but the controller's. Any that is not plaintext is an error.
    pub(super) fn client_addresses<'a>(&self, listeners: &'a Property) -> Result<Vec<&'a str>, String> {
        let items = |name| self.get(name).into_iter().flat_map(Property::items);
        let mut addresses = Vec::new();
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
                .map_or(name, |(_, protocol)| protocol.trim());
            let reason = match &*protocol.to_ascii_uppercase() {
                "PLAINTEXT" => {
                    addresses.push(address);
                    continue;
                }
                "SSL" | "SASL_SSL" | "SASL_PLAINTEXT" => {
                    format!("{listener} uses {protocol}, and Raudal has neither TLS nor SASL")
                }
                _ => format!("listener.security.protocol.map gives {name} no known protocol"),
            };
            return Err(listeners.refusal(reason));
        }
        Ok(addresses)
    }
}
