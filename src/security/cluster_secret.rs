//! Mutual TLS between nodes that share a secret and have no certificates.
//!
//! Every node derives the same Ed25519 key from the secret, and presents the public key as a raw key (RFC 7250). So the
//! secret is never sent, and the TLS handshake alone proves that both sides know it.

use std::fmt;
use std::sync::Arc;

use ring::hmac;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, SignatureScheme,
};

use super::tls::provider;
use crate::protocol::wire::Secret;

/// The shortest secret that is accepted. Anyone who reaches the cluster port sees the public key and can test guesses
/// against it offline, so a secret as short as a password is not safe.
const MIN_CHARACTERS: usize = 32;
/// The label from which the key is derived together with the secret. Changing it changes every cluster's key.
const KEY_LABEL: &[u8] = b"raudal cluster key 1";
/// The bytes that precede the seed of an Ed25519 key in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];

/// The reasons why a file's contents cannot be the cluster's secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SecretError {
    #[error("it is not text")]
    NotText,
    #[error("it has {0} characters, and needs {MIN_CHARACTERS} or more")]
    TooShort(usize),
}

/// Returns the secret in a file's contents. White space is left out, because editors and `base64` add their own.
pub fn parse(contents: &[u8]) -> Result<Secret, SecretError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(contents);
    if is_malformed {
        return Err(SecretError::NotText);
    }
    let secret: String = text.split_whitespace().collect();
    match secret.chars().count() {
        count @ ..MIN_CHARACTERS => Err(SecretError::TooShort(count)),
        _ => Ok(Secret(secret.into())),
    }
}

/// The TLS configurations with which a node proves and checks the secret, as a client and as a server.
#[derive(Clone)]
pub struct ClusterSecret {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

impl fmt::Debug for ClusterSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

impl ClusterSecret {
    /// Builds configurations that prove knowledge of `own`. A peer is also accepted if it proves one of `others`, which
    /// allows the secret to be changed in a running cluster.
    pub fn new(own: &Secret, others: &[Secret]) -> Result<Self, Error> {
        let provider = Arc::new(provider());
        let key = Arc::new(derive_key(own, &provider)?);
        let mut public_keys = key.cert.clone();
        for other in others {
            public_keys.extend(derive_key(other, &provider)?.cert);
        }
        let verifier = Arc::new(KnownKeys {
            public_keys,
            provider: provider.clone(),
        });
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.clone())));
        client.resumption = Resumption::disabled();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        Ok(Self {
            client: client.into(),
            server: server.into(),
        })
    }
}

/// Returns whether a handshake failed because the two nodes have different secrets. This works on either side.
pub fn is_mismatch(error: &Error) -> bool {
    matches!(
        error,
        Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure)
            | Error::AlertReceived(AlertDescription::AccessDenied)
    )
}

fn derive_key(secret: &Secret, provider: &CryptoProvider) -> Result<CertifiedKey, Error> {
    let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, KEY_LABEL), &secret.0);
    let der = PrivateKeyDer::Pkcs8([&PKCS8_PREFIX[..], seed.as_ref()].concat().into());
    let key = provider.key_provider.load_private_key(der)?;
    let public_key = key
        .public_key()
        .ok_or(rustls::InconsistentKeys::Unknown)?
        .to_vec();
    Ok(CertifiedKey::new(vec![public_key.into()], key))
}

/// A verifier that accepts a server or a client which presents one of these keys and signs the handshake with it.
#[derive(Debug)]
struct KnownKeys {
    public_keys: Vec<CertificateDer<'static>>,
    provider: Arc<CryptoProvider>,
}

impl KnownKeys {
    fn check_key(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        let is_known = self.public_keys.iter().any(|key| key[..] == presented[..]);
        is_known
            .then_some(())
            .ok_or(CertificateError::ApplicationVerificationFailure.into())
    }

    fn check_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &key[..].into(), signature, algorithms)
    }
}

/// Expands to the methods that rustls requires of both the server verifier and the client verifier.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.check_signature(message, key, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for KnownKeys {
    signature_methods!();

    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check_key(key).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for KnownKeys {
    signature_methods!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check_key(key).map(|()| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConnection, Connection, ServerConnection};

    use super::*;

    fn secret(letter: &str) -> Secret {
        parse(letter.repeat(MIN_CHARACTERS).as_bytes()).unwrap()
    }

    fn node(own: &str, others: &[&str]) -> ClusterSecret {
        ClusterSecret::new(
            &secret(own),
            &others.iter().map(|other| secret(other)).collect::<Vec<_>>(),
        )
        .unwrap()
    }

    fn handshake(client: &ClusterSecret, server: &ClusterSecret) -> Result<(), Error> {
        let client = ClientConnection::new(client.client.clone(), "node".try_into().unwrap())?;
        let mut sides = [
            Connection::from(client),
            ServerConnection::new(server.server.clone())?.into(),
        ];
        while sides.iter().any(|side| side.is_handshaking()) {
            let mut bytes = Vec::new();
            assert!(sides[0].write_tls(&mut bytes).unwrap() > 0);
            sides[1].read_tls(&mut &bytes[..]).unwrap();
            sides[1].process_new_packets()?;
            sides.reverse();
        }
        Ok(())
    }

    #[test]
    fn each_side_checks_that_the_other_knows_one_of_its_secrets() {
        assert_eq!(handshake(&node("a", &[]), &node("a", &[])), Ok(()));
        assert_eq!(handshake(&node("a", &["b"]), &node("b", &["a"])), Ok(()));
        let strict = node("a", &[]);
        let tolerant = node("b", &["a"]);
        assert!(is_mismatch(&handshake(&strict, &tolerant).unwrap_err()));
        assert!(is_mismatch(&handshake(&tolerant, &strict).unwrap_err()));
    }

    #[test]
    fn the_public_key_without_the_secret_proves_nothing() {
        let [real, other] = ["a", "b"].map(|letter| derive_key(&secret(letter), &provider()).unwrap());
        let key = Arc::new(CertifiedKey::new(real.cert, other.key));
        let mut impostor = node("a", &[]);
        Arc::make_mut(&mut impostor.client).client_auth_cert_resolver =
            Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.clone()));
        Arc::make_mut(&mut impostor.server).cert_resolver =
            Arc::new(AlwaysResolvesServerRawPublicKeys::new(key));
        let refused = Err(CertificateError::BadSignature.into());
        assert_eq!(handshake(&impostor, &node("a", &[])), refused);
        assert_eq!(handshake(&node("a", &[]), &impostor), refused);
    }

    #[test]
    fn a_secret_is_the_same_however_its_file_was_saved() {
        let clean = "a".repeat(32);
        let expected = Ok(secret("a"));
        let utf16: Vec<_> = format!("\u{feff}{clean}\r\n")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        assert_eq!(parse(&utf16), expected);
        assert_eq!(parse(format!("\u{feff} {clean} \r\n\r\n").as_bytes()), expected);
        assert_eq!(
            parse(format!("{}\n{}\n", &clean[..20], &clean[20..]).as_bytes()),
            expected
        );
        assert_eq!(parse(&[0x80; 64]).unwrap_err().to_string(), "it is not text");
        assert_eq!(
            parse(b"password\n").unwrap_err().to_string(),
            "it has 8 characters, and needs 32 or more"
        );
    }
}
