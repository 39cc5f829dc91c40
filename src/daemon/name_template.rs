//! An advertised host such as `b{broker}.example.com`, which gives each shard a name of its own. All shards of its
//! listener then share one port, and `broker/server/shared_port.rs` tells their clients apart by that name.

use rustls::pki_types::DnsName;

use crate::protocol::ids::BrokerId;
use crate::security::listener::Protocol;

const PLACEHOLDER: &str = "{broker}";
const EXAMPLE: &str = "b{broker}.example.com";

/// The reason that a template cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TemplateError {
    #[error("the only placeholder is {PLACEHOLDER}, as in {EXAMPLE}")]
    UnknownPlaceholder,
    #[error(
        "{PLACEHOLDER} needs an SSL or SASL_SSL listener, and this one is {}. Only a TLS handshake tells a shared port \
         which broker the client wants",
        .0.name()
    )]
    NeedsTls(Protocol),
    #[error(
        "it must give host names with a dot and no underscore, as {EXAMPLE} does. Java clients leave any other name \
         out of the TLS handshake"
    )]
    NotSentByClients,
}

/// A host name in which `{broker}` stands for a shard's broker id.
#[derive(Clone, Copy)]
pub struct NameTemplate<'a>(&'a str);

impl<'a> NameTemplate<'a> {
    /// Returns `None` for a plain host. A misspelt placeholder counts as a template, so that [`Self::check`] names it.
    pub fn of(host: &'a str) -> Option<Self> {
        host.contains(['{', '}']).then_some(Self(host))
    }

    /// Returns a broker's host name. A final dot is dropped, because Java 17 sends no name that ends in one.
    pub fn name_of(self, broker: BrokerId) -> String {
        self.0
            .trim_end_matches('.')
            .replace(PLACEHOLDER, &broker.to_string())
    }

    /// Fails unless the clients of a listener with this protocol would send the names in their handshakes.
    pub fn check(self, protocol: Protocol) -> Result<(), TemplateError> {
        let name = self.name_of(BrokerId(1));
        if name.contains(['{', '}']) {
            Err(TemplateError::UnknownPlaceholder)
        } else if !protocol.has_tls() {
            Err(TemplateError::NeedsTls(protocol))
        } else if !name.contains('.') || name.contains('_') || DnsName::try_from(name.as_str()).is_err() {
            Err(TemplateError::NotSentByClients)
        } else {
            Ok(())
        }
    }
}
