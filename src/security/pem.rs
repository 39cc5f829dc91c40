//! Certificates and private keys in PEM form, with errors that say what a file holds instead.

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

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

fn text(bytes: &[u8]) -> Result<&[u8], PemError> {
    match bytes {
        [0xfe, 0xed, 0xfe, 0xed, ..] => Err(PemError::JavaKeyStore),
        [0x30, 0x80..=0x84, ..] => Err(PemError::Binary),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => Ok(rest),
    }
}

fn damaged(error: impl ToString) -> PemError {
    PemError::Damaged(error.to_string())
}

/// At least one certificate, in the order of the file. Anything else in it is skipped.
pub fn certificates(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let all: Vec<_> =
        CertificateDer::pem_slice_iter(text(bytes)?).collect::<Result<_, _>>().map_err(damaged)?;
    if all.is_empty() { Err(PemError::Missing("certificate")) } else { Ok(all) }
}

pub fn private_key(bytes: &[u8]) -> Result<PrivateKeyDer<'static>, PemError> {
    let text = text(bytes)?;
    if String::from_utf8_lossy(text).contains("ENCRYPTED") {
        return Err(PemError::Encrypted);
    }
    PrivateKeyDer::pem_slice_iter(text).next().ok_or(PemError::Missing("private key"))?.map_err(damaged)
}

/// The certificates of a file, as authorities to trust.
pub fn authorities(bytes: &[u8]) -> Result<RootCertStore, PemError> {
    let mut roots = RootCertStore::empty();
    certificates(bytes)?.into_iter().try_for_each(|certificate| roots.add(certificate)).map_err(damaged)?;
    Ok(roots)
}
