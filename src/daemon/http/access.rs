//! Decides who may see the metrics and the dashboard.

use std::net::IpAddr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST, HeaderName, HeaderValue, LOCATION, WWW_AUTHENTICATE};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use rustls::ServerConfig;

use super::Visitor;
use super::logins::{Logins, Password};
use super::observer::Observer;
use crate::config::NodeConfig;
use crate::security::acl::{CLUSTER_NAME, Operation, ResourceType};
use crate::security::listener::ListenerConfig;
use crate::security::principal::subject_of;
use crate::security::principal::{ANONYMOUS, USER_PREFIX};
use crate::security::tls::ClientAuth;

pub struct Refusal {
    pub status: StatusCode,
    pub reason: &'static str,
    pub header: Option<(HeaderName, HeaderValue)>,
}

impl Refusal {
    pub fn new(status: StatusCode, reason: &'static str) -> Self {
        Self { status, reason, header: None }
    }
}

/// Somebody who has been let in.
#[derive(Default)]
pub struct Viewer {
    /// `None` if the node has neither logins nor ACLs.
    pub principal: Option<String>,
    /// Whether ACLs apply to them.
    pub is_limited: bool,
    pub password: Option<Password>,
}

pub struct Access {
    config: Arc<NodeConfig>,
    names: Vec<String>,
    is_local: bool,
    logins: Logins,
}

fn forbidden(reason: &'static str) -> Refusal {
    Refusal::new(StatusCode::FORBIDDEN, reason)
}

fn authority_of(request: &Parts) -> Option<Authority> {
    request.headers.get(HOST)?.as_bytes().try_into().ok()
}

fn password_in(request: &Parts) -> Option<Password> {
    let (scheme, encoded) = request.headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let both = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = both.split_once(':').filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some(Password { user: user.to_owned(), password: password.to_owned() })
}

impl Access {
    pub fn new(config: Arc<NodeConfig>, names: Vec<String>, is_local: bool) -> Self {
        Self { config, names, is_local, logins: Logins::default() }
    }

    /// The listener whose authorities and rules apply to a visitor's certificate.
    fn certificate_door(&self) -> Option<&ListenerConfig> {
        let doors = self.config.security.listeners.iter().filter(|door| door.tls.is_some());
        doors.filter(|door| door.client_auth != ClientAuth::None).min_by_key(|door| door.protocol.has_sasl())
    }

    pub fn tls(&self) -> Option<Arc<ServerConfig>> {
        match self.certificate_door() {
            Some(door) => door.tls.as_ref()?.server_config(ClientAuth::Requested),
            None => self.config.security.tls.as_ref()?.server_config(ClientAuth::None),
        }
    }

    pub(super) async fn admit(
        &self,
        request: &Parts,
        visitor: &Visitor,
        observer: &Observer,
    ) -> Result<Viewer, Refusal> {
        let policy = &self.config.security;
        let password = password_in(request).filter(|_| self.takes_password_from(visitor));
        let named = match &password {
            Some(password) => Some(format!("{USER_PREFIX}{}", password.user)),
            None => self.named_by_certificate(visitor),
        };
        let principal = if policy.requires_authentication() {
            self.check_privacy(request, visitor)?;
            named.ok_or_else(|| self.challenge(visitor))?
        } else {
            self.check_host(request)?;
            if !policy.has_acls {
                return Ok(Viewer::default());
            }
            named.unwrap_or(ANONYMOUS.to_owned())
        };
        let image = observer.image().await;
        if image.nodes.is_empty() {
            return Err(Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the node does not know its users yet",
            ));
        }
        if let Some(password) = &password
            && !self.logins.check(&self.config, &image.users, password, visitor.address).await?
        {
            return Err(self.challenge(visitor));
        }
        let who = policy.identify(principal, visitor.address);
        if !who.is_allowed(&image.acls, Operation::Describe, ResourceType::Cluster, CLUSTER_NAME) {
            return Err(forbidden("this needs an ACL that allows Describe on the cluster"));
        }
        Ok(Viewer { principal: Some(who.principal), is_limited: who.is_subject_to_acls, password })
    }

    /// Any web page can point a name of its own at this address, and its scripts could then read the answers.
    fn check_host(&self, request: &Parts) -> Result<(), Refusal> {
        // A scraper on another host may have any name for this one.
        if !request.headers.contains_key(HOST) || !self.is_local && request.uri.path() == "/metrics" {
            return Ok(());
        }
        let is_own = |authority: Authority| {
            let host = authority.host().trim_matches(['[', ']']).trim_end_matches('.');
            let mut names = self.names.iter().map(String::as_str).chain(["localhost"]);
            host.parse::<IpAddr>().is_ok() || names.any(|name| name.eq_ignore_ascii_case(host))
        };
        let reason = "the node does not know itself by this host name; use its address, or add the name to --http-hosts";
        authority_of(request).is_some_and(is_own).then_some(()).ok_or(forbidden(reason))
    }

    /// No password is asked for where others could read it.
    fn check_privacy(&self, request: &Parts, visitor: &Visitor) -> Result<(), Refusal> {
        if visitor.has_tls {
            Ok(())
        } else if self.tls().is_some() {
            let secure = authority_of(request).map(|host| format!("https://{host}{}", request.uri.path()));
            let header = secure.and_then(|url| Some((LOCATION, url.try_into().ok()?)));
            let status =
                if header.is_some() { StatusCode::TEMPORARY_REDIRECT } else { StatusCode::FORBIDDEN };
            Err(Refusal { status, reason: "use https:// on this port", header })
        } else if visitor.address.is_loopback() {
            Ok(())
        } else {
            Err(forbidden("a login from another host needs TLS, and the node has no certificate"))
        }
    }

    /// Only where a listener would: one with SASL, whose wish for a certificate is met.
    fn takes_password_from(&self, visitor: &Visitor) -> bool {
        let checked_by = self.certificate_door().filter(|_| visitor.certificate.is_some());
        let is_vouched_for = |door: &ListenerConfig| {
            let both = checked_by.and_then(|it| it.tls.as_ref()).zip(door.tls.as_ref());
            both.is_some_and(|(used, own)| used.files.authorities == own.files.authorities)
        };
        let mut doors = self.config.security.listeners.iter().filter(|door| door.protocol.has_sasl());
        doors.any(|door| door.client_auth != ClientAuth::Required || is_vouched_for(door))
    }

    fn named_by_certificate(&self, visitor: &Visitor) -> Option<String> {
        let door = self.certificate_door().filter(|door| !door.protocol.has_sasl())?;
        door.name_rules.principal_of(&subject_of(visitor.certificate.as_ref()?).ok()?).ok()
    }

    fn challenge(&self, visitor: &Visitor) -> Refusal {
        if !self.takes_password_from(visitor) {
            return forbidden("this needs a client certificate that the node trusts and can name");
        }
        let header =
            Some((WWW_AUTHENTICATE, HeaderValue::from_static(r#"Basic realm="Raudal", charset="UTF-8""#)));
        Refusal { status: StatusCode::UNAUTHORIZED, reason: "log in as one of the broker's users", header }
    }
}
