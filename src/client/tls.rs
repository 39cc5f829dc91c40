//! The client's TLS configuration, its check of a broker's certificate, and the explanations of failed
//! handshakes.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore,
    SignatureScheme, SupportedCipherSuite,
};

use crate::security::pem::{self, PemError};

/// Certificates or a key, with the flag or the property that gave them.
#[derive(Clone)]
pub enum Pem {
    File { origin: String, path: PathBuf },
    Text { origin: String, text: String },
}

impl Pem {
    fn parse<T>(&self, parse: fn(&[u8]) -> Result<T, PemError>) -> Result<T, String> {
        match self {
            Self::Text { origin, text } => {
                parse(text.as_bytes()).map_err(|error| format!("{origin}: {error}"))
            }
            Self::File { origin, path } if path.to_string_lossy().contains("-----BEGIN") => {
                Err(format!("{origin}: it takes the name of a file, not PEM itself"))
            }
            Self::File { origin, path } => std::fs::read(path)
                .map_err(|error| error.to_string())
                .and_then(|bytes| parse(&bytes).map_err(|error| error.to_string()))
                .map_err(|error| format!("{origin}: cannot use {}: {error}", path.display())),
        }
    }
}

/// The TLS settings of a client, before any file is read.
#[derive(Clone, Default)]
pub struct TlsSettings {
    /// The certificate authorities to trust, which may be a directory. `None` means the system's authorities.
    pub authorities: Option<Pem>,
    /// Whether the system's authorities are trusted in addition to `authorities`, unless that is a directory.
    pub trusts_the_system_too: bool,
    /// The client's own certificate chain, for mutual TLS.
    pub certificate: Option<Pem>,
    /// The certificate's private key. `None` means that the key is in the same PEM as the certificate.
    pub key: Option<Pem>,
    /// Whether a broker's certificate is accepted even if it is for another host name.
    pub ignores_host_name: bool,
    /// The cipher suites to offer. `None` means all that are supported.
    pub cipher_suites: Option<Vec<SupportedCipherSuite>>,
}

impl TlsSettings {
    pub fn load(&self) -> Result<Arc<ClientConfig>, String> {
        let mut provider = crate::security::tls::provider();
        provider.cipher_suites = self.cipher_suites.clone().unwrap_or(provider.cipher_suites);
        let provider = Arc::new(provider);
        let verifier = Verifier::new(self.trusted()?, self.ignores_host_name, &provider)?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let config = match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (None, Some(Pem::File { origin, .. } | Pem::Text { origin, .. })) => {
                return Err(format!("{origin}: a key needs its certificate too"));
            }
            (Some(certificate), key) => builder
                .with_client_auth_cert(
                    certificate.parse(pem::certificates)?,
                    key.as_ref().unwrap_or(certificate).parse(pem::private_key)?,
                )
                .map_err(|error| match error {
                    Error::InconsistentKeys(_) => {
                        "the client's key does not belong to its certificate".to_owned()
                    }
                    other => format!("cannot use the client's certificate and key: {other}"),
                })?,
        };
        Ok(config.into())
    }

    fn trusted(&self) -> Result<Vec<CertificateDer<'static>>, String> {
        match &self.authorities {
            None => Ok(rustls_native_certs::load_native_certs().certs),
            Some(Pem::File { path, .. }) if path.is_dir() => {
                Ok(rustls_native_certs::load_certs_from_paths(None, Some(path)).certs)
            }
            Some(pem) if self.trusts_the_system_too => {
                Ok([pem.parse(pem::certificates)?, rustls_native_certs::load_native_certs().certs].concat())
            }
            Some(pem) => pem.parse(pem::certificates),
        }
    }
}

/// Verifies a broker's certificate with the standard WebPKI checks, and two exceptions that Kafka's clients
/// also allow. The broker's own certificate, which is often self-signed, may be trusted directly. And the
/// check of the host name may be turned off.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
    ignores_host_name: bool,
}

impl Verifier {
    fn new(
        trusted: Vec<CertificateDer<'static>>,
        ignores_host_name: bool,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self, String> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
        let usual = usual.map_err(|_| format!("found no valid certificate to trust; {NAME_AUTHORITY}"))?;
        Ok(Self { usual, trusted, ignores_host_name })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::*;
        // WebPKI checks the dates first, then the issuers, and the name last. So an error about the issuer
        // means that the dates are valid and the name is still unchecked, and an error about the name means
        // that all else is valid.
        let checked = match self.usual.verify_server_cert(own, chain, name, ocsp, now) {
            Err(Error::InvalidCertificate(UnknownIssuer | Other(_))) if self.trusted.contains(own) => {
                verify_server_name(&ParsedCertificate::try_from(own)?, name)
            }
            other => other.map(drop),
        };
        match checked {
            Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if self.ignores_host_name => {}
            other => other?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, own, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, own, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

const NAME_AUTHORITY: &str = "name the broker's authority with --tls-ca or ssl.truststore.location";

/// Explains `error` if it is a TLS failure that a retry would not fix. The text follows the broker's address
/// in the message.
pub(super) fn problem_in(error: &io::Error) -> Option<String> {
    use AlertDescription as Alert;
    use CertificateError::*;
    Some(match error.get_ref()?.downcast_ref::<Error>()? {
        Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
            format!("has a certificate that no trusted authority has signed; {NAME_AUTHORITY}")
        }
        Error::InvalidCertificate(wrong @ (NotValidForName | NotValidForNameContext { .. })) => {
            format!("has a certificate for another name: {wrong}")
        }
        Error::InvalidCertificate(Other(other)) if other.to_string() == "CaUsedAsEndEntity" => {
            "has a self-signed certificate that is not trusted; name it with --tls-ca or ssl.truststore.location"
                .to_owned()
        }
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
