//! Decides who may see the metrics and the dashboard.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST, HeaderName, HeaderValue, LOCATION, WWW_AUTHENTICATE};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use rustls::ServerConfig;

use super::HttpClient;
use super::collector::MetricsCollector;
use super::logins::{Logins, Password};
use super::rights::Rights;
use crate::config::NodeConfig;
use crate::security::acl::{CLUSTER_NAME, Operation, ResourceType};
use crate::security::listener::ListenerConfig;
use crate::security::principal::{ANONYMOUS, USER_PREFIX, subject_of};
use crate::security::tls::ClientAuth;

/// The response to a request that is refused.
pub struct HttpError {
    pub status: StatusCode,
    pub reason: Cow<'static, str>,
    /// An additional header, such as a login challenge or the target of a redirect.
    pub header: Option<(HeaderName, HeaderValue)>,
}

impl HttpError {
    pub fn new(status: StatusCode, reason: impl Into<Cow<'static, str>>) -> Self {
        Self {
            status,
            reason: reason.into(),
            header: None,
        }
    }
}

/// A client that is authorized to see the metrics and the dashboard.
#[derive(Default)]
pub struct Viewer {
    /// The viewer's principal. It is `None` if the node has neither authentication nor ACLs.
    pub principal: Option<String>,
    /// The password that the viewer logged in with, so that doctor can connect as the same user.
    pub password: Option<Password>,
    pub rights: Rights,
}

/// Authenticates and authorizes HTTP requests, by the same users, certificates and ACLs as the Kafka listeners.
pub struct Access {
    config: Arc<NodeConfig>,
    /// The host names that are accepted in a `Host` header.
    names: Vec<String>,
    /// Whether the HTTP port is bound to a loopback address.
    is_loopback: bool,
    logins: Logins,
}

pub fn forbidden(reason: impl Into<Cow<'static, str>>) -> HttpError {
    HttpError::new(StatusCode::FORBIDDEN, reason)
}

/// Returns the host and port in the request's `Host` header.
pub fn authority_of(request: &Parts) -> Option<Authority> {
    request.headers.get(HOST)?.as_bytes().try_into().ok()
}

/// Returns the credentials of HTTP Basic authentication, if the request has well-formed ones. The password is not
/// checked here.
fn password_in(request: &Parts) -> Option<Password> {
    let (scheme, encoded) = request
        .headers
        .get(AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    let both = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = both
        .split_once(':')
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some(Password {
        user: user.to_owned(),
        password: password.to_owned(),
    })
}

impl Access {
    pub fn new(config: Arc<NodeConfig>, names: Vec<String>, is_loopback: bool) -> Self {
        Self {
            config,
            names,
            is_loopback,
            logins: Logins::default(),
        }
    }

    /// Returns the listener whose authorities and principal mapping rules apply to an HTTP client's certificate. It is
    /// one that asks for client certificates, preferably without SASL.
    fn certificate_listener(&self) -> Option<&ListenerConfig> {
        let listeners = self
            .config
            .security
            .listeners
            .iter()
            .filter(|listener| listener.tls.is_some());
        listeners
            .filter(|listener| listener.client_auth != ClientAuth::None)
            .min_by_key(|listener| listener.protocol.has_sasl())
    }

    /// Returns the TLS configuration of the HTTP port, or `None` if the node has no certificate. A client certificate
    /// is requested but never required, so that probes work without one.
    pub fn tls(&self) -> Option<Arc<ServerConfig>> {
        match self.certificate_listener() {
            Some(listener) => listener.tls.as_ref()?.server_config(ClientAuth::Requested),
            None => self.config.security.tls.as_ref()?.server_config(ClientAuth::None),
        }
    }

    /// Authenticates the client by its password or its certificate, and checks that it may describe the cluster. If no
    /// listener requires authentication, the `Host` header is checked, and a client without a certificate is
    /// `User:ANONYMOUS`. If ACLs are off too, the `Host` header is the only check.
    pub(super) async fn authorize(
        &self,
        request: &Parts,
        client: &HttpClient,
        collector: &MetricsCollector,
    ) -> Result<Viewer, HttpError> {
        let policy = &self.config.security;
        // Such a node has no listener whose logins could apply, and would show what the brokers show only after one.
        if self.config.is_controller_only && policy.nodes.has_credentials() && !policy.has_acls {
            return Err(forbidden(
                "a controller has no logins, so it serves only probes; ask a broker",
            ));
        }
        let password = password_in(request).filter(|_| self.accepts_password_from(client));
        let claimed_principal = match &password {
            Some(password) => Some(format!("{USER_PREFIX}{}", password.user)),
            None => self.certificate_principal(client),
        };
        let mut rights = Rights::anonymous(request, client);
        let has_logged_in = claimed_principal.is_some();
        let principal = if policy.requires_authentication() {
            self.check_encryption(request, client)?;
            claimed_principal.ok_or_else(|| self.challenge(client))?
        } else {
            self.check_host(request)?;
            if !policy.has_acls {
                return Ok(Viewer {
                    rights,
                    ..Viewer::default()
                });
            }
            claimed_principal.unwrap_or(ANONYMOUS.to_owned())
        };
        let image = collector.image().await;
        if image.nodes.is_empty() {
            return Err(HttpError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the node does not know its users yet",
            ));
        }
        if let Some(password) = &password
            && !self
                .logins
                .check(&self.config, &image.users, password, client.address)
                .await?
        {
            return Err(self.challenge(client));
        }
        let identity = policy.identify(principal, client.address);
        if !identity.is_allowed(
            &image.acls,
            Operation::Describe,
            ResourceType::Cluster,
            CLUSTER_NAME,
        ) {
            return Err(forbidden("this needs an ACL that allows Describe on the cluster"));
        }
        rights.has_logged_in = has_logged_in;
        rights.identity = Some(identity.clone());
        Ok(Viewer {
            rights,
            principal: Some(identity.principal),
            password,
        })
    }

    /// Refuses a request whose `Host` header is not an IP address, `localhost` or one of this node's names. This
    /// prevents DNS rebinding, in which a web page points a name of its own at this address so that its scripts can
    /// read the responses.
    fn check_host(&self, request: &Parts) -> Result<(), HttpError> {
        // Prometheus on another host may know this node by any name, so `/metrics` is exempt unless the port is on
        // loopback.
        let is_remote_scrape = !self.is_loopback && request.uri.path() == "/metrics";
        if !request.headers.contains_key(HOST) || is_remote_scrape {
            return Ok(());
        }
        let is_own = |authority: Authority| {
            let host = authority.host().trim_matches(['[', ']']).trim_end_matches('.');
            let mut names = self.names.iter().map(String::as_str).chain(["localhost"]);
            host.parse::<IpAddr>().is_ok() || names.any(|name| name.eq_ignore_ascii_case(host))
        };
        let reason = "the node does not know itself by this host name; use its address, or add the name to --http-hosts";
        authority_of(request)
            .is_some_and(is_own)
            .then_some(())
            .ok_or(forbidden(reason))
    }

    /// Makes sure that no password is requested over a connection that others could read. Plain HTTP is redirected to
    /// HTTPS if the node has a certificate, and is otherwise accepted only from loopback.
    fn check_encryption(&self, request: &Parts, client: &HttpClient) -> Result<(), HttpError> {
        if client.has_tls {
            Ok(())
        } else if self.tls().is_some() {
            let secure = authority_of(request).map(|host| format!("https://{host}{}", request.uri.path()));
            let header = secure.and_then(|url| Some((LOCATION, url.try_into().ok()?)));
            let status = if header.is_some() {
                StatusCode::TEMPORARY_REDIRECT
            } else {
                StatusCode::FORBIDDEN
            };
            Err(HttpError {
                status,
                reason: "use https:// on this port".into(),
                header,
            })
        } else if client.address.is_loopback() {
            Ok(())
        } else {
            Err(forbidden(
                "a login from another host needs TLS, and the node has no certificate",
            ))
        }
    }

    /// Returns whether the client may log in with a password. It may only if some Kafka listener has SASL, and either
    /// requires no client certificate or would trust the one presented. A listener that offers only OAUTHBEARER counts
    /// too, because a browser cannot send a token.
    fn accepts_password_from(&self, client: &HttpClient) -> bool {
        let checked_by = self
            .certificate_listener()
            .filter(|_| client.certificate.is_some());
        let trusts_certificate = |listener: &ListenerConfig| {
            let both = checked_by
                .and_then(|checker| checker.tls.as_ref())
                .zip(listener.tls.as_ref());
            both.is_some_and(|(used, own)| used.trusted() == own.trusted())
        };
        let mut listeners = self
            .config
            .security
            .listeners
            .iter()
            .filter(|listener| listener.protocol.has_sasl());
        listeners.any(|listener| listener.client_auth != ClientAuth::Required || trusts_certificate(listener))
    }

    /// Returns the principal of the client's certificate. Returns `None` if [`Self::certificate_listener`] has SASL,
    /// because a Kafka client on that listener gets its principal from its login, and not from its certificate.
    fn certificate_principal(&self, client: &HttpClient) -> Option<String> {
        let listener = self
            .certificate_listener()
            .filter(|listener| !listener.protocol.has_sasl())?;
        listener
            .name_rules
            .principal_of(&subject_of(client.certificate.as_ref()?).ok()?)
            .ok()
    }

    /// Returns the response for a client that has not authenticated. It asks for a password if one would be accepted.
    fn challenge(&self, client: &HttpClient) -> HttpError {
        if !self.accepts_password_from(client) {
            return forbidden("this needs a client certificate that the node trusts and can name");
        }
        let header = Some((
            WWW_AUTHENTICATE,
            HeaderValue::from_static(r#"Basic realm="Raudal", charset="UTF-8""#),
        ));
        HttpError {
            status: StatusCode::UNAUTHORIZED,
            reason: "log in as one of the broker's users".into(),
            header,
        }
    }
}
