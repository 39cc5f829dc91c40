//! Makes and verifies the signature with which a TLS handshake proves that a certificate's key is held. This uses
//! OpenSSL, because the default of rustls refuses certificates of X.509 version 1 and several kinds of key that Java
//! accepts. Access tokens are verified with the same schemes.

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

// rustls has no names for the schemes of RSASSA-PSS keys (RFC 8446, section 4.2.3), and uses them only in TLS 1.3.
const RSA_PSS_PSS_SHA256: SignatureScheme = SignatureScheme::Unknown(0x0809);
const RSA_PSS_PSS_SHA384: SignatureScheme = SignatureScheme::Unknown(0x080a);
const RSA_PSS_PSS_SHA512: SignatureScheme = SignatureScheme::Unknown(0x080b);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    /// ECDSA on this curve.
    Ecdsa(Nid),
    /// EdDSA with this kind of key.
    EdDsa(Id),
    /// PSS padding with this kind of key, which is plain RSA or RSASSA-PSS.
    RsaPss(Id),
    RsaPkcs1,
}

/// How to compute one of TLS's signature schemes.
#[derive(Clone, Copy)]
pub(super) struct Scheme {
    name: SignatureScheme,
    method: Method,
    /// The hash of the message, which EdDSA does not need.
    digest: Option<fn() -> MessageDigest>,
}

/// The supported schemes, the preferred ones first.
const SCHEMES: [Scheme; 14] = {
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
            method: EdDsa(Id::ED25519),
            digest: None,
        },
        Scheme {
            name: ED448,
            method: EdDsa(Id::ED448),
            digest: None,
        },
        hashed(RSA_PSS_SHA256, RsaPss(Id::RSA), MessageDigest::sha256),
        hashed(RSA_PSS_SHA384, RsaPss(Id::RSA), MessageDigest::sha384),
        hashed(RSA_PSS_SHA512, RsaPss(Id::RSA), MessageDigest::sha512),
        hashed(RSA_PSS_PSS_SHA256, RsaPss(Id::RSA_PSS), MessageDigest::sha256),
        hashed(RSA_PSS_PSS_SHA384, RsaPss(Id::RSA_PSS), MessageDigest::sha384),
        hashed(RSA_PSS_PSS_SHA512, RsaPss(Id::RSA_PSS), MessageDigest::sha512),
        hashed(RSA_PKCS1_SHA256, RsaPkcs1, MessageDigest::sha256),
        hashed(RSA_PKCS1_SHA384, RsaPkcs1, MessageDigest::sha384),
        hashed(RSA_PKCS1_SHA512, RsaPkcs1, MessageDigest::sha512),
    ]
};

impl Scheme {
    pub(super) fn named(name: SignatureScheme) -> Option<Self> {
        SCHEMES.into_iter().find(|scheme| scheme.name == name)
    }

    pub(super) fn is_ecdsa(&self) -> bool {
        matches!(self.method, Method::Ecdsa(_))
    }

    /// Returns whether this scheme is meant for `key`.
    pub(super) fn fits(&self, key: &PKeyRef<impl HasPublic>) -> bool {
        match self.method {
            Method::Ecdsa(curve) => key
                .ec_key()
                .is_ok_and(|key| key.group().curve_name() == Some(curve)),
            Method::EdDsa(kind) => key.id() == kind,
            // An RSASSA-PSS key may be bound to one hash, and OpenSSL then refuses to set up any other.
            Method::RsaPss(kind) => {
                key.id() == kind && key.bits() >= MIN_RSA_BITS && self.verifier(key).is_ok()
            }
            Method::RsaPkcs1 => key.id() == Id::RSA && key.bits() >= MIN_RSA_BITS,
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
        if let Method::RsaPss(_) = self.method {
            signer.set_rsa_padding(Padding::PKCS1_PSS)?;
            signer.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)?;
        }
        signer.sign_oneshot_to_vec(message)
    }

    pub(super) fn verify(
        &self,
        key: &PKeyRef<impl HasPublic>,
        message: &[u8],
        signature: &[u8],
    ) -> Result<bool, ErrorStack> {
        self.verifier(key)?.verify_oneshot(signature, message)
    }

    fn verifier<'a>(&self, key: &'a PKeyRef<impl HasPublic>) -> Result<Verifier<'a>, ErrorStack> {
        let mut verifier = match self.digest {
            Some(digest) => Verifier::new(digest(), key)?,
            None => Verifier::new_without_digest(key)?,
        };
        if let (Method::RsaPss(_), Some(digest)) = (self.method, self.digest) {
            verifier.set_rsa_padding(Padding::PKCS1_PSS)?;
            verifier.set_rsa_mgf1_md(digest())?;
            verifier.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)?;
        }
        Ok(verifier)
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
    let scheme = Scheme::named(signed.scheme)
        .filter(|scheme| scheme.is_allowed(&key, version))
        .ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
    match scheme.verify(&key, message, signed.signature()) {
        Ok(true) => Ok(HandshakeSignatureValid::assertion()),
        Ok(false) | Err(_) => Err(CertificateError::BadSignature.into()),
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "its key is not RSA of at least {MIN_RSA_BITS} bits, EC on P-256, P-384 or P-521, Ed25519 or Ed448, and no key can be \
     converted to another kind; make a new one with `keytool -genkeypair -keyalg RSA` or `openssl req -newkey rsa:3072`, \
     and have it signed"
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
            Method::EdDsa(Id::ED448) => SignatureAlgorithm::ED448,
            Method::EdDsa(_) => SignatureAlgorithm::ED25519,
            Method::RsaPss(_) | Method::RsaPkcs1 => SignatureAlgorithm::RSA,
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
