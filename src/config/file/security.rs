//! Reads Kafka's settings for TLS, SASL and ACLs. Those for a listener count only if it has that protocol.

use std::path::PathBuf;

use super::{ConfigFile, Property};
use crate::config::{Settings, spelling};
use crate::security::listener::SaslMechanism;
use crate::security::principal::{NameRules, USER_PREFIX};
use crate::security::tls::ClientAuth;

const SESSION_LIFETIME: &str = "connections.max.reauth.ms";
/// One listener may have its own, with `listener.name.NAME.` in front.
const FOR_A_LISTENER: [&str; 9] = [
    SESSION_LIFETIME,
    "sasl.enabled.mechanisms",
    "ssl.client.auth",
    "ssl.enabled.protocols",
    "ssl.keystore.location",
    "ssl.keystore.type",
    "ssl.principal.mapping.rules",
    "ssl.truststore.location",
    "ssl.truststore.type",
];
/// Java code that would decide who a client is.
const PLUGINS: [&str; 3] =
    ["principal.builder.class", "sasl.server.callback.handler.class", "ssl.engine.factory.class"];
const AUTHORIZERS: [&str; 2] =
    ["org.apache.kafka.metadata.authorizer.StandardAuthorizer", "kafka.security.authorizer.AclAuthorizer"];

fn is_one_of(names: &[&str], name: &str) -> bool {
    let is_own = |known: &str| {
        name.starts_with("listener.name.") && name.strip_suffix(known).is_some_and(|it| it.ends_with('.'))
    };
    names.iter().any(|known| name == *known || is_own(known))
}

pub(super) fn is_about_listeners(name: &str) -> bool {
    is_one_of(&FOR_A_LISTENER, name) || is_one_of(&PLUGINS, name)
}

impl ConfigFile {
    fn own(&self, listener: &str, name: &str) -> Option<&Property> {
        self.get(&format!("listener.name.{}.{name}", listener.to_ascii_lowercase()))
    }

    fn parsed<T>(
        &self,
        listener: &str,
        name: &str,
        parse: impl Fn(&Property) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let property = self.own(listener, name).or(self.get(name));
        property.map(|it| parse(it).map_err(|reason| it.refusal(reason))).transpose()
    }

    /// `store` is `keystore` or `truststore`.
    pub fn pem_file(&self, listener: &str, store: &str) -> Result<Option<PathBuf>, String> {
        self.parsed(listener, &format!("ssl.{store}.location"), |it| Ok(it.value.clone().into()))
    }

    /// As in Kafka, a listener with SASL asks for certificates only if it is told to by name.
    pub fn client_auth(&self, listener: &str, has_sasl: bool) -> Result<Option<ClientAuth>, String> {
        if has_sasl && self.own(listener, "ssl.client.auth").is_none() {
            return Ok(None);
        }
        self.parsed(listener, "ssl.client.auth", |it| {
            clap::ValueEnum::from_str(&it.value, true)
                .map_err(|_| "expected none, requested or required".to_owned())
        })
    }

    pub fn forbids_tls_1_2(&self, listener: &str) -> Result<bool, String> {
        let forbids = self.parsed(listener, "ssl.enabled.protocols", |it| {
            let [old, new] = ["TLSv1.2", "TLSv1.3"].map(|version| it.items().any(|item| item == version));
            if old || new { Ok(!old) } else { Err("Raudal speaks only TLSv1.2 and TLSv1.3".to_owned()) }
        });
        Ok(forbids? == Some(true))
    }

    pub fn name_rules(&self, listener: &str) -> Result<Option<NameRules>, String> {
        self.parsed(listener, "ssl.principal.mapping.rules", |it| it.value.parse())
    }

    pub fn mechanisms(&self, listener: &str) -> Result<Option<Vec<SaslMechanism>>, String> {
        let listed =
            self.parsed(listener, "sasl.enabled.mechanisms", |it| it.items().map(str::parse).collect())?;
        Ok(listed.filter(|listed: &Vec<_>| !listed.is_empty()))
    }

    /// The value for this listener and mechanism, or else for this listener. That of the whole node is a setting.
    pub fn session_lifetime_ms(
        &self,
        listener: &str,
        mechanism: SaslMechanism,
    ) -> Result<Option<u64>, String> {
        let for_mechanism = format!("{}.{SESSION_LIFETIME}", mechanism.name().to_ascii_lowercase());
        let Some(own) = self.own(listener, &for_mechanism).or(self.own(listener, SESSION_LIFETIME)) else {
            return Ok(None);
        };
        let mut settings = Settings::default();
        spelling::assign(&mut settings, SESSION_LIFETIME, &own.value).map_err(|error| own.error(error))?;
        Ok(Some(settings.session_lifetime_ms))
    }

    /// For a node that authenticates its clients.
    pub fn check_no_plugins(&self) -> Result<(), String> {
        let is_custom =
            |it: &&Property| !it.value.is_empty() && !it.value.ends_with(".DefaultKafkaPrincipalBuilder");
        let plugin = self.for_flags.iter().filter(|it| is_one_of(&PLUGINS, &it.name)).find(is_custom);
        plugin.map_or(Ok(()), |it| {
            Err(it.refusal("Raudal cannot run Java code; remove the line to start without it"))
        })
    }

    pub fn has_acls(&self) -> Result<bool, String> {
        match self.get("authorizer.class.name") {
            Some(class) if !AUTHORIZERS.contains(&class.value.as_str()) => Err(class.refusal(format_args!(
                "Raudal cannot run a Java authorizer, and has the ACLs of {}",
                AUTHORIZERS[0]
            ))),
            class => Ok(class.is_some()),
        }
    }

    pub fn allows_without_acl(&self) -> Result<bool, String> {
        let Some(allows) = self.get("allow.everyone.if.no.acl.found") else { return Ok(false) };
        allows.value.to_ascii_lowercase().parse().map_err(|_| allows.refusal("expected true or false"))
    }

    pub fn superusers(&self) -> Result<Vec<String>, String> {
        let Some(users) = self.get("super.users") else { return Ok(Vec::new()) };
        let principals = users.value.split(';').map(str::trim).filter(|it| !it.is_empty());
        let checked = principals.map(|it| match it.starts_with(USER_PREFIX) && !it.contains(",User:") {
            true => Ok(it.to_owned()),
            false => {
                Err(users.refusal(format_args!("expected User:NAME, separated by semicolons, not '{it}'")))
            }
        });
        checked.collect()
    }

    pub fn protects_cluster(&self) -> bool {
        self.get("security.inter.broker.protocol")
            .is_some_and(|it| !it.value.eq_ignore_ascii_case("PLAINTEXT"))
    }
}
