//! Reads a PKCS #12 store.

use openssl::error::ErrorStack;
use openssl::pkcs12::Pkcs12;
use openssl::x509::{X509, X509VerifyResult};

use super::{Contents, StoreError, StoredKey, enable_old_ciphers};

pub(super) fn parse(bytes: &[u8], password: Option<&str>) -> Result<Contents, StoreError> {
    enable_old_ciphers();
    let store = Pkcs12::from_der(bytes).map_err(|_| StoreError::UnknownFormat)?;
    // Java accepts any password for a store that has none, such as the `cacerts` of a recent JDK.
    let parsed = store
        .parse2(password.unwrap_or_default())
        .or_else(|error| store.parse2("").map_err(|_| explain(&error)))?;
    let mut others: Vec<_> = parsed.ca.into_iter().flatten().collect();
    let mut chain = Vec::from_iter(parsed.cert.clone());
    // The store does not order its certificates. An issuer that was also added as trusted is stored twice, so one copy
    // stays among the others.
    while let Some(issuer) = chain.last().and_then(|last| find_issuer(last, &others)) {
        chain.push(others.remove(issuer));
    }
    others.extend(parsed.cert);
    Ok(Contents {
        key: parsed.pkey.map(StoredKey::Decrypted),
        chain,
        trusted: others,
    })
}

/// Returns the position of the certificate's issuer among `candidates`, or `None` if it is self-signed.
fn find_issuer(certificate: &X509, candidates: &[X509]) -> Option<usize> {
    let is_issuer = |issuer: &X509| issuer.issued(certificate) == X509VerifyResult::OK;
    candidates
        .iter()
        .position(is_issuer)
        .filter(|_| !is_issuer(certificate))
}

fn explain(errors: &ErrorStack) -> StoreError {
    let mut reasons = errors.errors().iter().filter_map(|error| error.reason());
    if reasons.any(|reason| reason == "mac verify failure") {
        StoreError::WrongPassword
    } else {
        StoreError::Undecryptable
    }
}
