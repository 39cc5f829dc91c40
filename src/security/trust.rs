//! Decides whether the other side's certificate is trusted. OpenSSL validates the chain and the host name, because the
//! default of rustls refuses certificates that Java accepts: those of X.509 version 1, those that are trusted
//! themselves, and those that have their host only in the common name.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use openssl::error::ErrorStack;
use openssl::nid::Nid;
use openssl::stack::Stack;
use openssl::x509::store::{X509Store, X509StoreBuilder};
use openssl::x509::verify::{X509VerifyFlags, X509VerifyParam};
use openssl::x509::{X509, X509PurposeId, X509StoreContext, X509VerifyResult};
use openssl_sys as codes;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, ProtocolVersion,
    SignatureScheme,
};

use super::{openssl_calls, signature};

/// The most certificates that a peer may present, as in Java. Parsing them takes a shard's time.
const MAX_CHAIN_LENGTH: usize = 10;
/// The most trusted certificates of one subject that are tried as an issuer.
const MAX_NAMESAKES: usize = 8;
/// The most bytes of trusted subjects that a client is told. Java refuses a handshake message above 32 KiB.
const MAX_HINT_BYTES: usize = 30_000;
/// OpenSSL's security level that refuses signatures with MD5 or SHA-1, and RSA keys below 1,024 bits.
const SECURITY_LEVEL: i32 = 1;

/// A reason to refuse a certificate for which rustls has no variant of its own.
#[derive(thiserror::Error)]
pub enum Refusal {
    #[error("it is self-signed and not trusted")]
    SelfSigned,
    #[error("its chain has more than {MAX_CHAIN_LENGTH} certificates")]
    LongChain,
    #[error("{0}")]
    Other(X509VerifyResult),
}

/// rustls prints the reason with `Debug`.
impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

impl From<Refusal> for CertificateError {
    fn from(refusal: Refusal) -> Self {
        Self::Other(OtherError(Arc::new(refusal)))
    }
}

/// What a certificate is presented as.
#[derive(Clone, Copy)]
enum Role<'a> {
    Client,
    Server {
        /// The name that the server must have, if any.
        name: Option<&'a ServerName<'a>>,
        allows_sha1: bool,
    },
}

impl Role<'_> {
    /// Returns a store that accepts certificates for this role whose chain leads to one of `trusted`.
    fn store(self, trusted: &[X509]) -> Result<X509Store, ErrorStack> {
        let mut rules = X509VerifyParam::new()?;
        // As in Java, a chain may end at any trusted certificate, and not only at a self-signed one.
        rules.set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
        rules.set_auth_level(SECURITY_LEVEL);
        rules.set_purpose(match self {
            Self::Client => X509PurposeId::SSL_CLIENT,
            Self::Server { .. } => X509PurposeId::SSL_SERVER,
        })?;
        match self {
            Self::Client | Self::Server { name: None, .. } => {}
            Self::Server {
                name: Some(ServerName::IpAddress(address)),
                ..
            } => rules.set_ip((*address).into())?,
            Self::Server { name: Some(name), .. } => rules.set_host(name.to_str().trim_end_matches('.'))?,
        }
        let mut store = X509StoreBuilder::new()?;
        store.set_param(&rules)?;
        if matches!(
            self,
            Self::Client
                | Self::Server {
                    allows_sha1: true,
                    ..
                }
        ) {
            openssl_calls::allow_sha1(&mut store);
        }
        for certificate in trusted {
            store.add_cert(certificate.clone())?;
        }
        Ok(store.build())
    }
}

/// The certificates that a peer has presented.
struct Chain {
    own: X509,
    issuers: Stack<X509>,
}

impl Chain {
    fn parse(own: &CertificateDer<'_>, issuers: &[CertificateDer<'_>]) -> Result<Self, Error> {
        if issuers.len() >= MAX_CHAIN_LENGTH {
            return Err(CertificateError::from(Refusal::LongChain).into());
        }
        let parse = |der: &[u8]| X509::from_der(der).map_err(|_| CertificateError::BadEncoding);
        let mut chain = Self {
            own: parse(own)?,
            issuers: Stack::new().map_err(internal_error)?,
        };
        for issuer in issuers {
            chain.issuers.push(parse(issuer)?).map_err(internal_error)?;
        }
        Ok(chain)
    }

    /// Checks the chain against `store`, which must be the result of `role.store(trusted)`.
    fn verify(&self, role: Role<'_>, trusted: &[X509], store: &X509Store) -> Result<(), Error> {
        let Some(fault) = self.find_fault(store).map_err(internal_error)? else {
            return Ok(());
        };
        // A new authority often has the subject of the one that it replaces. Unless a certificate names its issuer's
        // key, which version 1 cannot, OpenSSL tries only the first of them.
        if fault.as_raw() == codes::X509_V_ERR_CERT_SIGNATURE_FAILURE {
            let namesakes = trusted.iter().filter(|authority| self.names_as_issuer(authority));
            for authority in namesakes.take(MAX_NAMESAKES) {
                let store = role.store(std::slice::from_ref(authority));
                if let Ok(None) = store.and_then(|store| self.find_fault(&store)) {
                    return Ok(());
                }
            }
        }
        Err(self.explain(fault, role).into())
    }

    fn find_fault(&self, store: &X509Store) -> Result<Option<X509VerifyResult>, ErrorStack> {
        let fault = X509StoreContext::new()?.init(store, &self.own, &self.issuers, |context| {
            Ok((!context.verify_cert()?).then(|| context.error()))
        });
        // A refusal can leave entries in the thread's queue of errors, which would be blamed on a later call.
        drop(ErrorStack::get());
        fault
    }

    fn names_as_issuer(&self, authority: &X509) -> bool {
        let mut presented = self.issuers.iter().chain([&*self.own]);
        presented.any(|certificate| authority.issued(certificate) == X509VerifyResult::OK)
    }

    /// Translates OpenSSL's reason, so that rustls sends the matching alert.
    fn explain(&self, fault: X509VerifyResult, role: Role<'_>) -> CertificateError {
        match (fault.as_raw(), role) {
            (
                codes::X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT
                | codes::X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY
                | codes::X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN,
                _,
            ) => CertificateError::UnknownIssuer,
            (codes::X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT, _) => Refusal::SelfSigned.into(),
            (codes::X509_V_ERR_CERT_SIGNATURE_FAILURE, _) => CertificateError::BadSignature,
            (codes::X509_V_ERR_CERT_HAS_EXPIRED, _) => CertificateError::Expired,
            (codes::X509_V_ERR_CERT_NOT_YET_VALID, _) => CertificateError::NotValidYet,
            (codes::X509_V_ERR_INVALID_PURPOSE, _) => CertificateError::InvalidPurpose,
            (
                codes::X509_V_ERR_HOSTNAME_MISMATCH | codes::X509_V_ERR_IP_ADDRESS_MISMATCH,
                Role::Server { name: Some(name), .. },
            ) => CertificateError::NotValidForNameContext {
                expected: name.to_owned(),
                presented: self.host_names(),
            },
            _ => Refusal::Other(fault).into(),
        }
    }

    /// Returns the hosts that the peer's certificate is for, to show in an error.
    fn host_names(&self) -> Vec<String> {
        let alternatives = self.own.subject_alt_names().into_iter().flatten();
        let mut names: Vec<_> = alternatives
            .filter_map(|name| match name.ipaddress() {
                Some(bytes) => ip_address(bytes).map(|address| address.to_string()),
                None => name.dnsname().map(str::to_owned),
            })
            .collect();
        if names.is_empty() {
            let common_names = self.own.subject_name().entries_by_nid(Nid::COMMONNAME);
            names.extend(common_names.map(|name| format!("CN={}", name.data().as_slice().escape_ascii())));
        }
        names.iter().map(crate::util::text::printable).collect()
    }
}

fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn internal_error(error: ErrorStack) -> Error {
    Error::General(error.to_string())
}

/// Verifies the certificate of a broker, or of a node that this node has dialled.
#[derive(Debug)]
pub struct ServerVerifier {
    pub trusted: Vec<X509>,
    /// Whether a certificate is accepted even if it is for another host name.
    pub ignores_host_name: bool,
    /// Whether a certificate may be signed with SHA-1. As in Java, only the operator's own authorities may do that, and
    /// the system's may not.
    pub allows_sha1: bool,
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let role = Role::Server {
            name: Some(name).filter(|_| !self.ignores_host_name),
            allows_sha1: self.allows_sha1,
        };
        // The host name is a part of the store, so each connection needs its own.
        let store = role.store(&self.trusted).map_err(internal_error)?;
        Chain::parse(own, issuers)?.verify(role, &self.trusted, &store)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signature::verify(ProtocolVersion::TLSv1_2, message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signature::verify(ProtocolVersion::TLSv1_3, message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        signature::supported_schemes()
    }
}

/// Verifies the certificate of a client, or of a node that has dialled this node.
pub(super) struct ClientVerifier {
    trusted: Vec<X509>,
    store: X509Store,
    /// The trusted subjects, by which a client with several certificates chooses one.
    hints: Vec<DistinguishedName>,
    is_required: bool,
}

impl ClientVerifier {
    pub(super) fn new(trusted: &[X509], is_required: bool) -> Result<Self, Error> {
        let subjects = trusted
            .iter()
            .map(|certificate| certificate.subject_name().to_der());
        let mut subjects: Vec<_> = subjects.collect::<Result<_, _>>().map_err(internal_error)?;
        // An empty list lets the client present any certificate.
        if subjects.iter().map(|subject| 2 + subject.len()).sum::<usize>() > MAX_HINT_BYTES {
            subjects.clear();
        }
        Ok(Self {
            trusted: trusted.to_vec(),
            store: Role::Client.store(trusted).map_err(internal_error)?,
            hints: subjects.into_iter().map(DistinguishedName::from).collect(),
            is_required,
        })
    }
}

impl fmt::Debug for ClientVerifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.trusted.fmt(f)
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.is_required
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Chain::parse(own, issuers)?.verify(Role::Client, &self.trusted, &self.store)?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signature::verify(ProtocolVersion::TLSv1_2, message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signature::verify(ProtocolVersion::TLSv1_3, message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        signature::supported_schemes()
    }
}
