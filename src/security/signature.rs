//! Makes and verifies the signature with which a TLS handshake proves that a certificate's key is held. This uses
//! OpenSSL, because the default of rustls refuses certificates of X.509 version 1 and several kinds of key that Java
//! accepts.

use std::fmt;

use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{HasPublic, Id, PKey, PKeyRef, Private};
use openssl::rsa::Padding;
use openssl::sign::{RsaPssSaltlen, Signer, Verifier};
use openssl::x509::X509;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::sign::SigningKey;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, PeerMisbehaved, ProtocolVersion, SignatureAlgorithm,
    SignatureScheme,
};

/// The smallest RSA key with which Java signs a handshake.
const MIN_RSA_BITS: u32 = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    /// ECDSA on this curve.
    Ecdsa(Nid),
    Ed25519,
    RsaPss,
    RsaPkcs1,
}

/// How to compute one of TLS's signature schemes.
#[derive(Clone, Copy)]
struct Scheme {
    name: SignatureScheme,
    method: Method,
    /// The hash of the message, which Ed25519 does not need.
    digest: Option<fn() -> MessageDigest>,
}

/// The supported schemes, the preferred ones first.
const SCHEMES: [Scheme; 10] = {
    use Method::*;
    use SignatureScheme::*;
    const fn hashed(name: SignatureScheme, method: Method, digest: fn() -> MessageDigest) -> Scheme {
        let digest = Some(digest);
        Scheme { name, method, digest }
    }
    [
        hashed(
            ECDSA_NISTP256_SHA256,
            Ecdsa(Nid::X9_62_PRIME256V1),
            MessageDigest::sha256,
        ),
        hashed(
            ECDSA_NISTP384_SHA384,
            Ecdsa(Nid::SECP384R1),
            MessageDigest::sha384,
        ),
        hashed(
            ECDSA_NISTP521_SHA512,
            Ecdsa(Nid::SECP521R1),
            MessageDigest::sha512,
        ),
        Scheme {
            name: ED25519,
            method: Ed25519,
            digest: None,
        },
        hashed(RSA_PSS_SHA256, RsaPss, MessageDigest::sha256),
        hashed(RSA_PSS_SHA384, RsaPss, MessageDigest::sha384),
        hashed(RSA_PSS_SHA512, RsaPss, MessageDigest::sha512),
        hashed(RSA_PKCS1_SHA256, RsaPkcs1, MessageDigest::sha256),
        hashed(RSA_PKCS1_SHA384, RsaPkcs1, MessageDigest::sha384),
        hashed(RSA_PKCS1_SHA512, RsaPkcs1, MessageDigest::sha512),
    ]
};

impl Scheme {
    /// Returns whether this scheme is meant for `key`.
    fn fits(&self, key: &PKeyRef<impl HasPublic>) -> bool {
        match self.method {
            Method::Ecdsa(curve) => key
                .ec_key()
                .is_ok_and(|key| key.group().curve_name() == Some(curve)),
            Method::Ed25519 => key.id() == Id::ED25519,
            Method::RsaPss | Method::RsaPkcs1 => key.id() == Id::RSA && key.bits() >= MIN_RSA_BITS,
        }
    }

    /// Returns whether a peer may sign with this scheme and `key` in this version of TLS.
    fn is_allowed(&self, key: &PKeyRef<impl HasPublic>, version: ProtocolVersion) -> bool {
        match (self.method, version) {
            // In TLS 1.2, an ECDSA scheme names only the hash, and not the curve.
            (Method::Ecdsa(_), ProtocolVersion::TLSv1_2) => key.id() == Id::EC,
            (Method::RsaPkcs1, ProtocolVersion::TLSv1_3) => false,
            _ => self.fits(key),
        }
    }

    fn sign(&self, key: &PKey<Private>, message: &[u8]) -> Result<Vec<u8>, ErrorStack> {
        let mut signer = match self.digest {
            Some(digest) => Signer::new(digest(), key)?,
            None => Signer::new_without_digest(key)?,
        };
        if self.method == Method::RsaPss {
            signer.set_rsa_padding(Padding::PKCS1_PSS)?;
            signer.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)?;
        }
        signer.sign_oneshot_to_vec(message)
    }

    fn verify(
        &self,
        key: &PKeyRef<impl HasPublic>,
        message: &[u8],
        signature: &[u8],
    ) -> Result<bool, ErrorStack> {
        let mut verifier = match self.digest {
            Some(digest) => Verifier::new(digest(), key)?,
            None => Verifier::new_without_digest(key)?,
        };
        if self.method == Method::RsaPss {
            verifier.set_rsa_padding(Padding::PKCS1_PSS)?;
            verifier.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)?;
        }
        verifier.verify_oneshot(signature, message)
    }
}

/// Returns the schemes that [`verify`] accepts.
pub(super) fn supported_schemes() -> Vec<SignatureScheme> {
    SCHEMES.iter().map(|scheme| scheme.name).collect()
}

/// Checks that the key of `certificate` has signed `message`.
pub(super) fn verify(
    version: ProtocolVersion,
    message: &[u8],
    certificate: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let key = X509::from_der(certificate).and_then(|certificate| certificate.public_key());
    let key = key.map_err(|_| CertificateError::BadEncoding)?;
    let scheme = SCHEMES
        .iter()
        .find(|scheme| scheme.name == signed.scheme && scheme.is_allowed(&key, version))
        .ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
    match scheme.verify(&key, message, signed.signature()) {
        Ok(true) => Ok(HandshakeSignatureValid::assertion()),
        Ok(false) | Err(_) => Err(CertificateError::BadSignature.into()),
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "its kind of key is not supported; use RSA of at least {MIN_RSA_BITS} bits, EC on P-256, P-384 or P-521, or Ed25519"
)]
pub(super) struct UnsupportedKey;

/// A private key that signs handshakes.
pub(super) struct HandshakeKey {
    key: PKey<Private>,
    /// The schemes that fit the key. There is at least one.
    schemes: Vec<Scheme>,
}

impl HandshakeKey {
    pub(super) fn new(key: PKey<Private>) -> Result<Self, UnsupportedKey> {
        let schemes: Vec<_> = SCHEMES.into_iter().filter(|scheme| scheme.fits(&key)).collect();
        if schemes.is_empty() {
            return Err(UnsupportedKey);
        }
        Ok(Self { key, schemes })
    }
}

impl SigningKey for HandshakeKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn rustls::sign::Signer>> {
        let scheme = *self
            .schemes
            .iter()
            .find(|scheme| offered.contains(&scheme.name))?;
        let key = self.key.clone();
        Some(Box::new(HandshakeSigner { key, scheme }))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        match self.schemes[0].method {
            Method::Ecdsa(_) => SignatureAlgorithm::ECDSA,
            Method::Ed25519 => SignatureAlgorithm::ED25519,
            Method::RsaPss | Method::RsaPkcs1 => SignatureAlgorithm::RSA,
        }
    }
}

impl fmt::Debug for HandshakeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.algorithm().fmt(f)
    }
}

/// A private key with the scheme that was chosen for one handshake.
struct HandshakeSigner {
    key: PKey<Private>,
    scheme: Scheme,
}

impl rustls::sign::Signer for HandshakeSigner {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let signature = self.scheme.sign(&self.key, message);
        signature.map_err(|error| Error::General(error.to_string()))
    }

    fn scheme(&self) -> SignatureScheme {
        self.scheme.name
    }
}

impl fmt::Debug for HandshakeSigner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scheme.name.fmt(f)
    }
}
