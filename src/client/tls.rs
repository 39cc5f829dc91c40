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

/// The reason that [`TlsSettings`] cannot be turned into a TLS configuration. An `origin` is the flag or the
/// property at fault.
#[derive(Debug, thiserror::Error)]
pub enum TlsSettingsError {
    #[error("{origin}: {cause}")]
    InvalidText { origin: String, cause: PemError },
    #[error("{origin}: it takes the name of a file, not PEM itself")]
    PemInPlaceOfPath { origin: String },
    #[error("{origin}: cannot use {}: {cause}", path.display())]
    UnreadableFile {
        origin: String,
        path: PathBuf,
        cause: io::Error,
    },
    #[error("{origin}: cannot use {}: {cause}", path.display())]
    InvalidFile {
        origin: String,
        path: PathBuf,
        cause: PemError,
    },
    #[error("{origin}: a key needs its certificate too")]
    KeyWithoutCertificate { origin: String },
    #[error("the client's key does not belong to its certificate")]
    KeyMismatch,
    #[error("cannot use the client's certificate and key: {0}")]
    UnusableCertificate(Error),
    #[error("found no valid certificate to trust; {AUTHORITY_HINT}")]
    NothingTrusted,
    #[error("{0}")]
    UnusableCipherSuites(Error),
}

/// Certificates or a private key in PEM. `origin` names the flag or the property that gave them, for errors.
#[derive(Clone)]
pub enum Pem {
    File { origin: String, path: PathBuf },
    Text { origin: String, text: String },
    Bytes { origin: String, bytes: Vec<u8> },
}

impl Pem {
    /// Reads the PEM, and decodes it with `parse`.
    fn parse<T>(&self, parse: fn(&[u8]) -> Result<T, PemError>) -> Result<T, TlsSettingsError> {
        match self {
            Self::Text { origin, text } => {
                parse(text.as_bytes()).map_err(|cause| TlsSettingsError::InvalidText {
                    origin: origin.clone(),
                    cause,
                })
            }
            Self::Bytes { origin, bytes } => parse(bytes).map_err(|cause| TlsSettingsError::InvalidText {
                origin: origin.clone(),
                cause,
            }),
            // The user gave PEM text in place of a file name. It may be a private key, so this case gets an error that,
            // unlike those below, does not quote the path.
            Self::File { origin, path } if path.to_string_lossy().contains("-----BEGIN") => {
                Err(TlsSettingsError::PemInPlaceOfPath {
                    origin: origin.clone(),
                })
            }
            Self::File { origin, path } => {
                let origin = origin.clone();
                let path = path.clone();
                match std::fs::read(&path) {
                    Ok(bytes) => {
                        parse(&bytes).map_err(|cause| TlsSettingsError::InvalidFile { origin, path, cause })
                    }
                    Err(cause) => Err(TlsSettingsError::UnreadableFile { origin, path, cause }),
                }
            }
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
    /// Reads the certificates and the key, and builds the rustls configuration.
    pub fn client_config(&self) -> Result<Arc<ClientConfig>, TlsSettingsError> {
        let mut provider = crate::security::tls::provider();
        provider.cipher_suites = self.cipher_suites.clone().unwrap_or(provider.cipher_suites);
        let provider = Arc::new(provider);
        let verifier = Verifier::new(self.trusted_certificates()?, self.ignores_host_name, &provider)?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(TlsSettingsError::UnusableCipherSuites)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let config = match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (None, Some(Pem::File { origin, .. } | Pem::Text { origin, .. } | Pem::Bytes { origin, .. })) => {
                return Err(TlsSettingsError::KeyWithoutCertificate {
                    origin: origin.clone(),
                });
            }
            (Some(certificate), key) => {
                let chain = certificate.parse(pem::certificates)?;
                let key = key.as_ref().unwrap_or(certificate).parse(pem::private_key)?;
                builder
                    .with_client_auth_cert(chain, key)
                    .map_err(|error| match error {
                        Error::InconsistentKeys(_) => TlsSettingsError::KeyMismatch,
                        other => TlsSettingsError::UnusableCertificate(other),
                    })?
            }
        };
        Ok(config.into())
    }

    fn trusted_certificates(&self) -> Result<Vec<CertificateDer<'static>>, TlsSettingsError> {
        match &self.authorities {
            None => Ok(rustls_native_certs::load_native_certs().certs),
            Some(Pem::File { path, .. }) if path.is_dir() => {
                Ok(rustls_native_certs::load_certs_from_paths(None, Some(path)).certs)
            }
            Some(pem) if self.trusts_the_system_too => Ok([
                pem.parse(pem::certificates)?,
                rustls_native_certs::load_native_certs().certs,
            ]
            .concat()),
            Some(pem) => pem.parse(pem::certificates),
        }
    }
}

/// Verifies a broker's certificate with the standard WebPKI checks, and two exceptions that Kafka's clients
/// also allow. The broker's own certificate, which is often self-signed, may be trusted directly. And the
/// check of the host name may be turned off.
#[derive(Debug)]
struct Verifier {
    webpki: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
    ignores_host_name: bool,
}

impl Verifier {
    fn new(
        trusted: Vec<CertificateDer<'static>>,
        ignores_host_name: bool,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self, TlsSettingsError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let webpki = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
        let webpki = webpki.map_err(|_| TlsSettingsError::NothingTrusted)?;
        Ok(Self {
            webpki,
            trusted,
            ignores_host_name,
        })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::*;
        // WebPKI checks the dates first, then the issuers, and the name last. So an error about the issuer
        // means that the dates are valid and the name is still unchecked, and an error about the name means
        // that all else is valid.
        let checked = match self.webpki.verify_server_cert(end_entity, chain, name, ocsp, now) {
            Err(Error::InvalidCertificate(UnknownIssuer | Other(_))) if self.trusted.contains(end_entity) => {
                verify_server_name(&ParsedCertificate::try_from(end_entity)?, name)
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
        end_entity: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls12_signature(message, end_entity, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        end_entity: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls13_signature(message, end_entity, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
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
