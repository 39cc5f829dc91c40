//! Reads a PKCS #12 store.

use std::ffi::CString;

use openssl::error::ErrorStack;
use openssl::pkcs12::Pkcs12;
use openssl::pkey::{PKey, Private};
use openssl::x509::{X509, X509VerifyResult};
use x509_cert::der::asn1::{ObjectIdentifier, OctetString};
use x509_cert::der::{Any, Decode};

use super::{Contents, StoreError, StoredKey, enable_old_ciphers};
use crate::security::openssl_calls::{belongs_to_a_key, certificates_of};

/// The type of a part of a store that is not encrypted as a whole. Keys are in such a part.
const PLAIN_PART: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.7.1");
const ENCRYPTED_KEY: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.12.10.1.2");

/// A store's first key with its certificate, and all its other certificates.
struct Entries {
    key: Option<StoredKey>,
    own: Option<X509>,
    others: Vec<X509>,
}

pub(super) fn parse(bytes: &[u8], password: Option<&str>) -> Result<Contents, StoreError> {
    enable_old_ciphers();
    let store = Pkcs12::from_der(bytes).map_err(|_| StoreError::UnknownFormat)?;
    let password = password.unwrap_or_default();
    // Java accepts any password for a store that has none, such as the `cacerts` of a recent JDK.
    let Entries { key, own, mut others } = match store.parse2(password).or_else(|_| store.parse2("")) {
        Ok(parsed) => Entries {
            key: parsed.pkey.map(StoredKey::Decrypted),
            own: parsed.cert,
            others: parsed.ca.into_iter().flatten().collect(),
        },
        Err(_) => open_with_key_encrypted(&store, bytes, password)?,
    };
    let chain = own.iter().flat_map(|own| take_chain(own, &mut others)).collect();
    // The issuers of a further key are no more trusted than those of the first.
    for further in Vec::from_iter(others.iter().filter(|it| belongs_to_a_key(it)).cloned()) {
        take_chain(&further, &mut others);
    }
    others.extend(own);
    Ok(Contents {
        key,
        chain,
        trusted: others,
    })
}

/// Opens a store whose key has a password of its own. Java's `KeyStore` class can write that, although `keytool` cannot.
fn open_with_key_encrypted(store: &Pkcs12, bytes: &[u8], password: &str) -> Result<Entries, StoreError> {
    let password = CString::new(password).map_err(|_| StoreError::WrongPassword)?;
    let mut others = certificates_of(store, &password).map_err(|errors| explain(&errors))?;
    let key = find_encrypted_key(bytes).ok_or(StoreError::Undecryptable)?;
    Ok(Entries {
        key: Some(StoredKey::Pkcs8(key)),
        own: others
            .iter()
            .position(belongs_to_a_key)
            .map(|at| others.remove(at)),
        others,
    })
}

/// Returns the store's first encrypted key. A store wraps a list of parts, each of which wraps a list of entries
/// (RFC 7292, section 4).
fn find_encrypted_key(bytes: &[u8]) -> Option<Vec<u8>> {
    let wrapped_list = |wrapper: &Any| {
        let list = OctetString::from_der(&content_of(wrapper, PLAIN_PART)?).ok()?;
        Vec::<Any>::from_der(list.as_bytes()).ok()
    };
    let parts = wrapped_list(Vec::<Any>::from_der(bytes).ok()?.get(1)?)?;
    let mut entries = parts.iter().filter_map(wrapped_list).flatten();
    entries.find_map(|entry| content_of(&entry, ENCRYPTED_KEY))
}

/// Returns the content of a part or an entry, if its type is `wanted`.
fn content_of(item: &Any, wanted: ObjectIdentifier) -> Option<Vec<u8>> {
    let fields: Vec<Any> = item.decode_as().ok()?;
    let [kind, content, ..] = &fields[..] else {
        return None;
    };
    (kind.decode_as::<ObjectIdentifier>().ok()? == wanted).then(|| content.value().to_vec())
}

pub(super) fn decrypt_key(encrypted: &[u8], password: &str) -> Result<PKey<Private>, StoreError> {
    PKey::private_key_from_pkcs8_passphrase(encrypted, password.as_bytes())
        .map_err(|_| StoreError::WrongKeyPassword)
}

/// Returns `own` followed by its issuers, which it removes from `others`. The store does not order its certificates. An
/// issuer that was also added as trusted is stored twice, so one copy stays.
fn take_chain(own: &X509, others: &mut Vec<X509>) -> Vec<X509> {
    let mut chain = vec![own.clone()];
    while let Some(issuer) = chain.last().and_then(|last| find_issuer(last, others)) {
        chain.push(others.remove(issuer));
    }
    chain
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
