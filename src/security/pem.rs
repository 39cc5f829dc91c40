//! Parses certificates and private keys in PEM form. If a file is a Java key store, PKCS #12 or DER instead, the error
//! says how to convert it.

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// The word that appears in the PEM label or headers of an encrypted key.
const ENCRYPTED_MARKER: &[u8] = b"ENCRYPTED";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PemError {
    #[error(
        "it is a Java key store, not PEM; convert it with `keytool -importkeystore -deststoretype PKCS12` and `openssl pkcs12 -nodes`"
    )]
    JavaKeyStore,
    #[error(
        "it is binary, not PEM; convert a PKCS #12 store with `openssl pkcs12 -nodes`, or DER with `openssl x509 -inform der`"
    )]
    Binary,
    #[error("its private key is encrypted; decrypt it with `openssl pkey`")]
    Encrypted,
    #[error("it holds no {0}")]
    Missing(&'static str),
    #[error("it is damaged: {0}")]
    Damaged(String),
}

/// Returns the file without a byte order mark. Fails if the file starts like a Java key store or like DER.
fn pem_text(bytes: &[u8]) -> Result<&[u8], PemError> {
    match bytes {
        [0xfe, 0xed, 0xfe, 0xed, ..] => Err(PemError::JavaKeyStore),
        [0x30, 0x80..=0x84, ..] => Err(PemError::Binary),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => Ok(rest),
    }
}

fn damaged(error: impl ToString) -> PemError {
    PemError::Damaged(error.to_string())
}

/// Returns the file's certificates in their order, and fails if there is none. Anything else in the file is skipped.
pub fn certificates(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let all: Vec<_> = CertificateDer::pem_slice_iter(pem_text(bytes)?)
        .collect::<Result<_, _>>()
        .map_err(damaged)?;
    if all.is_empty() {
        Err(PemError::Missing("certificate"))
    } else {
        Ok(all)
    }
}

/// Returns the file's first private key, which must not be encrypted.
pub fn private_key(bytes: &[u8]) -> Result<PrivateKeyDer<'static>, PemError> {
    let text = pem_text(bytes)?;
    if text
        .windows(ENCRYPTED_MARKER.len())
        .any(|window| window == ENCRYPTED_MARKER)
    {
        return Err(PemError::Encrypted);
    }
    PrivateKeyDer::pem_slice_iter(text)
        .next()
        .ok_or(PemError::Missing("private key"))?
        .map_err(damaged)
}

/// Returns the file's certificates as a set of trusted certificate authorities.
pub fn authorities(bytes: &[u8]) -> Result<RootCertStore, PemError> {
    let mut roots = RootCertStore::empty();
    certificates(bytes)?
        .into_iter()
        .try_for_each(|certificate| roots.add(certificate))
        .map_err(damaged)?;
    Ok(roots)
}
