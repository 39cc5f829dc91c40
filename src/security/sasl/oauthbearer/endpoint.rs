//! The address of an OIDC provider's keys or tokens.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::str::FromStr;

use hyper::Uri;
use percent_encoding::percent_decode_str;

use crate::security::keys::{Source, TrustStore};

/// A URL, with the authorities that are trusted if it uses HTTPS.
#[derive(Clone)]
pub struct Endpoint {
    pub location: Location,
    /// The trusted authorities. Without any, the system's are trusted.
    pub trust_store: TrustStore,
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.location)
    }
}

/// Returns the trust store that the options of an `OAuthBearerLoginModule` name.
pub fn trust_store_in(options: &BTreeMap<String, String>) -> TrustStore {
    let origin = |name: &str| format!("the JAAS option {name}");
    let file = |name: &str| Some(Source::file(origin(name), options.get(name)?));
    let text = |name: &str| Some(Source::fixed(origin(name), options.get(name)?.as_str()));
    TrustStore {
        certificates: file("ssl.truststore.location").or(text("ssl.truststore.certificates")),
        password: text("ssl.truststore.password"),
    }
}

/// A `file:`, `http:` or `https:` URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    File(PathBuf),
    Http(Uri),
}

impl FromStr for Location {
    type Err = &'static str;

    fn from_str(url: &str) -> Result<Self, &'static str> {
        const EXPECTED: &str = "expected a URL that starts with https://, http:// or file:";
        if let Some(path) = url.strip_prefix("file:") {
            let path = match path.strip_prefix("//") {
                Some(after) => Some(after.strip_prefix("localhost").unwrap_or(after))
                    .filter(|path| path.starts_with('/'))
                    .ok_or("expected file:///PATH, with three slashes")?,
                None => path,
            };
            return Ok(Self::File(
                OsString::from_vec(percent_decode_str(path).collect()).into(),
            ));
        }
        let uri: Uri = url.parse().map_err(|_| EXPECTED)?;
        match (uri.scheme_str(), uri.authority()) {
            // The URL is shown in logs and errors.
            (_, Some(authority)) if authority.as_str().contains('@') => {
                Err("the URL must not hold a password")
            }
            (Some("http" | "https"), Some(authority))
                if authority.port_u16().is_some() || authority.as_str() == authority.host() =>
            {
                Ok(Self::Http(uri))
            }
            _ => Err(EXPECTED),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Http(uri) => uri.fmt(f),
        }
    }
}
