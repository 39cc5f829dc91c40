//! Key stores and trust stores, which may be PEM, JKS, JCEKS or PKCS #12. The format is recognised by the content,
//! because `keytool` writes PKCS #12 whatever the file is called, and Java reads it even if the type says JKS.

mod java_ciphers;
mod jks;
mod pem;
mod pkcs12;
mod source;

use std::sync::{Arc, LazyLock};

use openssl::pkey::{PKey, Private};
use openssl::provider::Provider;
use openssl::x509::X509;
use rustls::sign::CertifiedKey;

pub use source::Source;

use super::signature::HandshakeKey;

const NO_KEY_STORE_PASSWORD: &str =
    "it needs a password; set ssl.keystore.password, or pass a flag such as --tls-cert-password-file";
const NO_TRUST_STORE_PASSWORD: &str =
    "it needs a password; set ssl.truststore.password, or pass a flag such as --tls-ca-password-file";
const NO_KEY_PASSWORD: &str =
    "its private key needs a password; set ssl.key.password, or pass a flag such as --tls-key-password-file";
const ONLY_STORE_PASSWORD: &str = "the password does not open its private key; if that has a password of its own, set \
                                   ssl.key.password, or pass a flag such as --tls-key-password-file";
const CONVERT_STORE: &str =
    "keytool -importkeystore -srckeystore OLD -destkeystore NEW.p12 -deststoretype PKCS12";

/// Says why a store cannot be used. It names the flag or the property, and never quotes a key or a password.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct KeyError(String);

/// A fault in the contents of a store. The text follows the store's name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum StoreError {
    #[error("the password is wrong, or the store is damaged")]
    WrongPassword,
    #[error("the password of its private key is wrong")]
    WrongKeyPassword,
    #[error("OpenSSL cannot decrypt it; convert it with `{CONVERT_STORE}`")]
    Undecryptable,
    #[error("it is a JCEKS store with a secret key in it; convert it with `{CONVERT_STORE}`")]
    SecretKey,
    #[error(
        "it is not PEM, JKS, JCEKS or PKCS #12; convert a DER certificate with `openssl x509 -inform der`"
    )]
    UnknownFormat,
    #[error("it holds no {0}")]
    Missing(&'static str),
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
}

/// Where a node or a client gets its own certificate and private key.
#[derive(Clone, Default)]
pub struct KeyStore {
    /// A store, or PEM with the certificate followed by any intermediate ones.
    pub certificate: Option<Source>,
    /// The private key, if it is not in the same place as the certificate.
    pub key: Option<Source>,
    pub password: Option<Source>,
    /// The private key's password, if it differs from the store's.
    pub key_password: Option<Source>,
}

impl KeyStore {
    /// Takes from `fallback` whatever is not set. A key is never taken without its certificate.
    pub fn or(self, fallback: Self) -> Self {
        let fallback_key = fallback.key.filter(|_| self.certificate.is_none());
        Self {
            certificate: self.certificate.or(fallback.certificate),
            key: self.key.or(fallback_key),
            password: self.password.or(fallback.password),
            key_password: self.key_password.or(fallback.key_password),
        }
    }

    /// Reads the certificate chain and its key. Returns `None` if neither is set.
    pub fn load(&self) -> Result<Option<Arc<CertifiedKey>>, KeyError> {
        let Some(chain_source) = &self.certificate else {
            let unpaired = |key: &Source| Err(key.unusable("a key needs its certificate too"));
            return self.key.as_ref().map_or(Ok(None), unpaired);
        };
        let password = read_password(&self.password)?;
        let key_password = read_password(&self.key_password)?;
        let open = |source| Contents::read(source, password.as_deref(), NO_KEY_STORE_PASSWORD);
        let Contents { chain, key, .. } = open(chain_source)?;
        let (key_source, key) = match &self.key {
            Some(source) => (source, open(source)?.key),
            None => (chain_source, key),
        };
        let key = key
            .ok_or(StoreError::Missing("private key"))
            .and_then(|key| key.decrypt(key_password.as_deref().or(password.as_deref())))
            .map_err(|error| match error {
                StoreError::WrongKeyPassword if key_password.is_none() => {
                    key_source.unusable(match password {
                        Some(_) => ONLY_STORE_PASSWORD,
                        None => NO_KEY_PASSWORD,
                    })
                }
                error => key_source.unusable(error),
            })?;
        let own = chain
            .first()
            .ok_or_else(|| chain_source.unusable(StoreError::Missing("certificate")))?;
        if !own.public_key().is_ok_and(|public| public.public_eq(&key)) {
            return Err(KeyError(format!(
                "{key_source} is not the key of the first certificate in {chain_source}"
            )));
        }
        let key = HandshakeKey::new(key).map_err(|error| key_source.unusable(error))?;
        let chain = chain
            .iter()
            .map(|certificate| certificate.to_der().map(Into::into));
        let chain = chain
            .collect::<Result<_, _>>()
            .map_err(|error| chain_source.unusable(error))?;
        Ok(Some(Arc::new(CertifiedKey::new(chain, Arc::new(key)))))
    }
}

/// Where a node or a client gets the certificates that it trusts.
#[derive(Clone, Default)]
pub struct TrustStore {
    pub certificates: Option<Source>,
    pub password: Option<Source>,
}

impl TrustStore {
    /// Takes from `fallback` whatever is not set.
    pub fn or(self, fallback: Self) -> Self {
        Self {
            certificates: self.certificates.or(fallback.certificates),
            password: self.password.or(fallback.password),
        }
    }

    /// Reads the trusted certificates. Returns `None` if no store is set, and fails if the store is empty.
    pub fn load(&self) -> Result<Option<Vec<X509>>, KeyError> {
        let Some(source) = &self.certificates else {
            return Ok(None);
        };
        let password = read_password(&self.password)?;
        let Contents { trusted, .. } = Contents::read(source, password.as_deref(), NO_TRUST_STORE_PASSWORD)?;
        if trusted.is_empty() {
            return Err(source.unusable(StoreError::Missing("certificate")));
        }
        Ok(Some(trusted))
    }
}

fn read_password(source: &Option<Source>) -> Result<Option<String>, KeyError> {
    let Some(source) = source else {
        return Ok(None);
    };
    // The OpenSSL bindings panic on a password with a NUL.
    let password = String::from_utf8(source.read()?).ok();
    match password.filter(|password| !password.contains('\0')) {
        None => Err(source.unusable("a password must be UTF-8 and hold no NUL")),
        password => Ok(password),
    }
}

/// What a store holds, in any format.
#[derive(Default)]
struct Contents {
    /// The first private key.
    key: Option<StoredKey>,
    /// That key's certificate, followed by its issuers.
    chain: Vec<X509>,
    /// The certificates that count when the store is used as a trust store. In JKS and PKCS #12 these are, as in Java,
    /// the certificates that were added as trusted, and a key's own certificate but not its issuers.
    trusted: Vec<X509>,
}

impl Contents {
    /// Reads and parses a store. `no_password` is the reason to report if it needs a password and has none.
    fn read(source: &Source, password: Option<&str>, no_password: &str) -> Result<Self, KeyError> {
        Self::parse(&source.read()?, password).map_err(|error| match error {
            StoreError::WrongPassword if password.is_none() => source.unusable(no_password),
            error => source.unusable(error),
        })
    }

    fn parse(bytes: &[u8], password: Option<&str>) -> Result<Self, StoreError> {
        match bytes {
            [0xfe, 0xed, 0xfe, 0xed, ..] | [0xce, 0xce, 0xce, 0xce, ..] => jks::parse(bytes, password),
            // This is the start of a long ASN.1 sequence, and cannot be the start of UTF-8.
            [0x30, 0x80..=0x84, ..] => pkcs12::parse(bytes, password),
            _ => pem::parse(bytes),
        }
    }
}

/// A private key as its store holds it. It is decrypted only on demand, because a trust store needs no key.
enum StoredKey {
    Pem(pem::Key),
    /// A key from JKS or JCEKS.
    Java(Vec<u8>),
    /// A key from PKCS #12 that has a password of its own.
    Pkcs8(Vec<u8>),
    Decrypted(PKey<Private>),
}

impl StoredKey {
    fn decrypt(self, password: Option<&str>) -> Result<PKey<Private>, StoreError> {
        let password = password.unwrap_or_default();
        match self {
            Self::Pem(key) => key.decrypt(password),
            Self::Java(protected) => java_ciphers::decrypt_key(&protected, password),
            Self::Pkcs8(encrypted) => pkcs12::decrypt_key(&encrypted, password),
            Self::Decrypted(key) => Ok(key),
        }
    }
}

fn parse_certificate(der: &[u8]) -> Result<X509, StoreError> {
    X509::from_der(der).map_err(|_| StoreError::Damaged("a certificate cannot be parsed"))
}

/// Makes OpenSSL's old ciphers available. Java 8 and OpenSSL 1 encrypt stores and keys with RC2 and DES by default.
/// TLS is not affected, because its ciphers come from rustls.
fn enable_old_ciphers() {
    static PROVIDER: LazyLock<Option<Provider>> = LazyLock::new(|| {
        openssl::init();
        Provider::try_load(None, "legacy", true).ok()
    });
    LazyLock::force(&PROVIDER);
}
