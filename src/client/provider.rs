//! Reads a document from one endpoint of an OIDC provider: its keys for a node, or a token for a command.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST, LOCATION, USER_AGENT};
use hyper::http::request::Builder;
use hyper::{Request, StatusCode, Uri};
use rustls::ClientConfig;

use super::http::{HttpAddress, block_on, read_body, send};
use super::{TlsSettings, TlsSettingsError};
use crate::security::sasl::oauthbearer::{Endpoint, Location};
use crate::util::bounded;
use crate::util::text::printable;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ProviderError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the answer was {0}")]
    Refused(StatusCode),
    /// A redirect is not followed, because it could lead from HTTPS to HTTP, or take a secret to another host.
    #[error("it redirects to {0}; use the final URL")]
    Redirected(String),
}

#[derive(Debug)]
pub struct ProviderClient {
    pub location: Location,
    /// The TLS configuration, if the URL uses HTTPS.
    tls: Option<Arc<ClientConfig>>,
}

impl ProviderClient {
    /// Reads the trusted authorities if the endpoint needs them. It does not contact the provider.
    pub fn new(endpoint: &Endpoint) -> Result<Self, TlsSettingsError> {
        let uses_tls = matches!(&endpoint.location, Location::Http(uri) if uri.scheme_str() == Some("https"));
        let settings = TlsSettings {
            trust_store: endpoint.trust_store.clone(),
            ..TlsSettings::default()
        };
        Ok(Self {
            location: endpoint.location.clone(),
            tls: uses_tls.then(|| settings.client_config()).transpose()?,
        })
    }

    /// Returns the text of the file or the page.
    pub fn get(&self) -> Result<String, ProviderError> {
        self.read(Request::builder(), Bytes::new())
    }

    /// Posts a form with an `Authorization` header, and returns the text of the answer.
    pub fn post_form(&self, authorization: &str, form: String) -> Result<String, ProviderError> {
        let request = Request::builder()
            .method("POST")
            .header(AUTHORIZATION, authorization)
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        self.read(request, form.into())
    }

    fn read(&self, request: Builder, body: Bytes) -> Result<String, ProviderError> {
        let bytes = match &self.location {
            Location::File(path) => bounded::read_file(path, MAX_DOCUMENT_BYTES)?.into(),
            Location::Http(uri) => block_on(TIMEOUT, self.exchange(uri, request, body))??,
        };
        // Decoding removes the byte order mark that an editor may have added.
        Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
    }

    async fn exchange(&self, uri: &Uri, request: Builder, body: Bytes) -> Result<Bytes, ProviderError> {
        let port = uri
            .port_u16()
            .unwrap_or(if self.tls.is_some() { 443 } else { 80 });
        let host_and_port = format!("{}:{port}", uri.host().unwrap_or_default());
        let address = HttpAddress {
            connect_to: host_and_port.clone(),
            certified_as: host_and_port,
        };
        let request = request
            .uri(uri.path_and_query().map_or("/", |target| target.as_str()))
            .header(HOST, uri.authority().map_or("", |authority| authority.as_str()))
            .header(ACCEPT, "application/json, application/jwk-set+json")
            .header(USER_AGENT, concat!("raudal/", env!("CARGO_PKG_VERSION")));
        let response = send(&address, self.tls.as_ref(), request, body).await?;
        if response.status() == StatusCode::OK {
            return Ok(read_body(response, MAX_DOCUMENT_BYTES).await?);
        }
        Err(match response.headers().get(LOCATION) {
            Some(target) => ProviderError::Redirected(printable(String::from_utf8_lossy(target.as_bytes()))),
            None => ProviderError::Refused(response.status()),
        })
    }
}
