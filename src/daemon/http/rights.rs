//! Decides what a viewer of the dashboard may see of one topic or group. It applies the ACLs that Kafka's APIs apply to
//! the same data. `access.rs` has already authenticated the viewer.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use hyper::header::FORWARDED;
use hyper::http::request::Parts;

use super::HttpClient;
use super::access::{HttpError, authority_of, forbidden};
use crate::config::NodeConfig;
use crate::config::loggers::AUTHORIZER;
use crate::metadata::Image;
use crate::security::acl::{Operation, ResourceType};
use crate::security::policy::Identity;

/// An open page repeats its requests, so the same denial is logged only once in this time.
const DENIAL_PAUSE: Duration = Duration::from_secs(60);
/// The most denials that are logged within [`DENIAL_PAUSE`].
const MAX_LOGGED_DENIALS: usize = 64;
const MAX_LOGGED_NAME_BYTES: usize = 255;

/// Who a viewer is, and where their request comes from.
#[derive(Default)]
pub struct Rights {
    /// It is `None` if the node has neither authentication nor ACLs.
    pub identity: Option<Identity>,
    /// Whether the viewer has shown a password or a certificate.
    pub has_logged_in: bool,
    is_from_this_host: bool,
    is_from_other_site: bool,
}

/// The denials that were logged lately, with their times.
#[derive(Default)]
pub struct DenialLog(RefCell<BTreeMap<String, Instant>>);

impl DenialLog {
    fn log(&self, line: String) {
        let mut logged = self.0.borrow_mut();
        logged.retain(|_, time| time.elapsed() < DENIAL_PAUSE);
        if logged.len() < MAX_LOGGED_DENIALS && !logged.contains_key(&line) {
            tracing::warn!(target: AUTHORIZER, "{line}");
            logged.insert(line, Instant::now());
        }
    }
}

/// Returns whether a request was made on this host, for this host. Its address alone would not show that, since a proxy
/// on this host passes on the requests of others, and DNS can point any name at the loopback address.
fn is_from_this_host(request: &Parts, client: &HttpClient) -> bool {
    let names_loopback = authority_of(request).is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    });
    let is_forwarded = (request.headers.keys())
        .any(|name| name == FORWARDED || name == "x-real-ip" || name.as_str().starts_with("x-forwarded-"));
    client.is_on_loopback && names_loopback && !is_forwarded
}

impl Rights {
    /// Returns the rights of a viewer who has not logged in, on a node without ACLs.
    pub(super) fn anonymous(request: &Parts, client: &HttpClient) -> Self {
        let site = request.headers.get("sec-fetch-site");
        Self {
            identity: None,
            has_logged_in: false,
            is_from_this_host: is_from_this_host(request, client),
            is_from_other_site: site.is_some_and(|site| site != "same-origin" && site != "none"),
        }
    }

    /// Refuses a request that another site's page has made with the viewer's browser. That page cannot read the
    /// response, but it could learn from its timing whether a key exists.
    pub fn check_site(&self) -> Result<(), HttpError> {
        if self.is_from_other_site {
            return Err(forbidden("a page of another site may not ask for this"));
        }
        Ok(())
    }

    pub fn allows(&self, image: &Image, operation: Operation, kind: ResourceType, name: &str) -> bool {
        (self.identity.as_ref())
            .is_none_or(|identity| identity.is_allowed(&image.acls, operation, kind, name))
    }

    /// Works like [`Self::allows`], and logs a denial.
    pub fn require(
        &self,
        image: &Image,
        (operation, kind, name): (Operation, ResourceType, &str),
        denials: &DenialLog,
    ) -> Result<(), HttpError> {
        let denied = self
            .identity
            .as_ref()
            .filter(|_| !self.allows(image, operation, kind, name));
        let Some(Identity {
            principal, address, ..
        }) = denied
        else {
            return Ok(());
        };
        let name = &name[..name.floor_char_boundary(MAX_LOGGED_NAME_BYTES)];
        denials.log(format!(
            "denied {operation} on {kind} {name:?} to {principal:?} at {address}, on the dashboard"
        ));
        Err(forbidden(format!(
            "{principal} needs an ACL that allows {operation} on this {kind}"
        )))
    }

    /// Refuses records to a viewer who could not get at them as a Kafka client either, whatever the ACLs say.
    pub fn check_records_are_shown(&self, config: &NodeConfig) -> Result<(), HttpError> {
        if config.is_controller_only {
            // Such a node has no listeners, so it does not know whether the brokers require a login.
            Err(forbidden(
                "a controller has no logins, so it shows no records; ask a broker",
            ))
        } else if self.has_logged_in || self.is_from_this_host {
            Ok(())
        } else {
            Err(forbidden(
                "without a login, records are shown only on the node's own host, at localhost or 127.0.0.1",
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use hyper::Request;

    use super::*;

    #[test]
    fn a_client_on_another_host_gets_no_records_without_a_login_whatever_host_it_names() {
        let (request, ()) = Request::get("/")
            .header("host", "localhost")
            .body(())
            .unwrap()
            .into_parts();
        let is_shown = |address: &str, has_logged_in| {
            let address: IpAddr = address.parse().unwrap();
            let client = HttpClient {
                address,
                is_on_loopback: address.is_loopback(),
                has_tls: false,
                certificate: None,
            };
            let rights = Rights {
                has_logged_in,
                ..Rights::anonymous(&request, &client)
            };
            rights.check_records_are_shown(&NodeConfig::default()).is_ok()
        };
        assert!(is_shown("127.0.0.1", false));
        assert!(!is_shown("192.0.2.1", false));
        assert!(is_shown("192.0.2.1", true));
    }
}
