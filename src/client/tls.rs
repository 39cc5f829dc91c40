//! The client's TLS configuration, and the explanations of failed handshakes.

use std::io;
use std::sync::Arc;

use openssl::x509::X509;
use rustls::{AlertDescription, CertificateError, ClientConfig, Error, SupportedCipherSuite};
use rustls_native_certs::{CertificateResult, load_certs_from_paths, load_native_certs};

use crate::security::keys::{KeyError, KeyStore, Source, TrustStore};
use crate::security::tls;
use crate::security::trust::{Refusal, ServerVerifier};

/// The reason that [`TlsSettings`] cannot be turned into a TLS configuration.
#[derive(Debug, thiserror::Error)]
pub enum TlsSettingsError {
    #[error(transparent)]
    Keys(#[from] KeyError),
    #[error("found no valid certificate to trust; {AUTHORITY_HINT}")]
    NothingTrusted,
    #[error("{0}")]
    UnusableCipherSuites(Error),
}

/// The TLS settings of a client, before any file is read.
#[derive(Clone, Default)]
pub struct TlsSettings {
    /// The certificates to trust, which may also be a directory. Without any, the system's authorities are trusted.
    pub trust_store: TrustStore,
    /// The client's own certificate and key, for mutual TLS.
    pub key_store: KeyStore,
    /// Whether a broker's certificate is accepted even if it is for another host name.
    pub ignores_host_name: bool,
    /// The cipher suites to offer. `None` means all that are supported.
    pub cipher_suites: Option<Vec<SupportedCipherSuite>>,
}

impl TlsSettings {
    /// Reads the certificates and the key, and builds the rustls configuration.
    pub fn client_config(&self) -> Result<Arc<ClientConfig>, TlsSettingsError> {
        let mut provider = tls::provider();
        provider.cipher_suites = self.cipher_suites.clone().unwrap_or(provider.cipher_suites);
        let verifier = ServerVerifier {
            trusted: self.trusted_certificates()?,
            ignores_host_name: self.ignores_host_name,
            allows_sha1: self.trust_store.certificates.is_some(),
        };
        if verifier.trusted.is_empty() {
            return Err(TlsSettingsError::NothingTrusted);
        }
        tls::client_config(provider, rustls::ALL_VERSIONS, verifier, self.key_store.load()?)
            .map(Arc::new)
            .map_err(TlsSettingsError::UnusableCipherSuites)
    }

    fn trusted_certificates(&self) -> Result<Vec<X509>, KeyError> {
        Ok(
            match self.trust_store.certificates.as_ref().and_then(Source::path) {
                Some(path) if path.is_dir() => parsable(load_certs_from_paths(None, Some(path))),
                _ => self.trust_store.load()?.unwrap_or_else(system_authorities),
            },
        )
    }
}

/// Returns the certificate authorities that the operating system trusts.
pub fn system_authorities() -> Vec<X509> {
    parsable(load_native_certs())
}

fn parsable(found: CertificateResult) -> Vec<X509> {
    found.certs.iter().flat_map(|der| X509::from_der(der)).collect()
}

const AUTHORITY_HINT: &str = "name the broker's authority with --tls-ca or ssl.truststore.location";

/// Explains `error` if it is a TLS failure that a retry would not fix. The text follows the broker's address
/// in the message.
pub(super) fn explain_failure(error: &io::Error) -> Option<String> {
    use AlertDescription as Alert;
    use CertificateError::*;
    Some(match error.get_ref()?.downcast_ref::<Error>()? {
        Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
            format!("has a certificate that no trusted authority has signed; {AUTHORITY_HINT}")
        }
        Error::InvalidCertificate(wrong @ (NotValidForName | NotValidForNameContext { .. })) => {
            format!("has a certificate for another name: {wrong}")
        }
        Error::InvalidCertificate(Other(other)) if matches!(other.0.downcast_ref(), Some(Refusal::SelfSigned)) => {
            "has a self-signed certificate that is not trusted; name it with --tls-ca or ssl.truststore.location"
                .to_owned()
        }
        Error::InvalidCertificate(Other(other)) => format!("has a certificate that cannot be accepted: {other}"),
        Error::InvalidCertificate(other) => format!("has a certificate that cannot be accepted: {other}"),
        Error::InvalidMessage(_) => "does not speak TLS on this port".to_owned(),
        Error::AlertReceived(Alert::CertificateRequired) => {
            "requires a client certificate that it trusts; pass --tls-cert or set ssl.keystore.location"
                .to_owned()
        }
        Error::AlertReceived(
            alert @ (Alert::UnknownCA
            | Alert::BadCertificate
            | Alert::CertificateUnknown
            | Alert::CertificateExpired
            | Alert::UnsupportedCertificate
            | Alert::DecryptError),
        ) => format!("did not get a client certificate that it trusts (TLS alert {alert:?})"),
        Error::AlertReceived(alert @ (Alert::HandshakeFailure | Alert::ProtocolVersion)) => format!(
            "shares no TLS version or cipher suite with us, or requires a client certificate (TLS alert {alert:?})"
        ),
        Error::PeerIncompatible(reason) => format!("speaks no TLS that we do ({reason:?})"),
        _ => return None,
    })
}
