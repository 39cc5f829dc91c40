//! Decrypts the private keys in JKS and JCEKS stores. Each format has a cipher of its own, which OpenSSL lacks.

use openssl::error::ErrorStack;
use openssl::hash::{Hasher, MessageDigest};
use openssl::pkey::{PKey, Private};
use openssl::sha::sha1;
use openssl::symm::{self, Cipher};
use x509_cert::der::asn1::{ObjectIdentifier, OctetString};
use x509_cert::der::{Any, Decode};

use super::StoreError;
use super::jks::{SHA1_BYTES, utf16};

const JKS_CIPHER: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.42.2.17.1.1");
/// Java calls this PBEWithMD5AndTripleDES.
const JCEKS_CIPHER: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.42.2.19.1");
/// The most rounds of hashing that a JCEKS key may ask for, as in Java.
const MAX_ROUNDS: u32 = 5_000_000;
const MALFORMED_KEY: StoreError = StoreError::Damaged("its private key cannot be parsed");

/// The cipher that protects a key, with its parameters.
enum Protection {
    Jks,
    Jceks { salt: [u8; 8], rounds: u32 },
}

pub(super) fn decrypt_key(protected: &[u8], password: &str) -> Result<PKey<Private>, StoreError> {
    let (protection, data) = parse(protected).ok_or(MALFORMED_KEY)?;
    match protection {
        Protection::Jks => {
            PKey::private_key_from_pkcs8(&decrypt_jks(data.as_bytes(), password)?).map_err(|_| MALFORMED_KEY)
        }
        // This cipher has no checksum, so a wrong password shows only in that the result is no key.
        Protection::Jceks { salt, rounds } => decrypt_jceks(data.as_bytes(), password, salt, rounds)
            .and_then(|key| PKey::private_key_from_pkcs8(&key))
            .map_err(|_| StoreError::WrongKeyPassword),
    }
}

/// Parses an ASN.1 sequence of a cipher and the encrypted bytes.
fn parse(protected: &[u8]) -> Option<(Protection, OctetString)> {
    let fields = Vec::<Any>::from_der(protected).ok()?;
    let cipher: Vec<Any> = fields.first()?.decode_as().ok()?;
    let name: ObjectIdentifier = cipher.first()?.decode_as().ok()?;
    let protection = if name == JKS_CIPHER {
        Protection::Jks
    } else {
        let parameters: Vec<Any> = cipher.get(1).filter(|_| name == JCEKS_CIPHER)?.decode_as().ok()?;
        let rounds: u32 = parameters.get(1)?.decode_as().ok()?;
        Protection::Jceks {
            salt: parameters.first()?.value().try_into().ok()?,
            rounds: (1..=MAX_ROUNDS).contains(&rounds).then_some(rounds)?,
        }
    };
    Some((protection, fields.get(1)?.decode_as().ok()?))
}

/// The data has a salt, the key XORed with a chain of hashes that starts from the salt, and a checksum.
fn decrypt_jks(data: &[u8], password: &str) -> Result<Vec<u8>, StoreError> {
    let (salt, rest) = data.split_first_chunk::<SHA1_BYTES>().ok_or(MALFORMED_KEY)?;
    let (encrypted, checksum) = rest.split_last_chunk::<SHA1_BYTES>().ok_or(MALFORMED_KEY)?;
    let password = utf16(password);
    let hash = |bytes: &[u8]| sha1(&[&password, bytes].concat());
    let mut mask = *salt;
    let mut key = Vec::new();
    for block in encrypted.chunks(SHA1_BYTES) {
        mask = hash(&mask);
        key.extend(block.iter().zip(mask).map(|(byte, mask)| byte ^ mask));
    }
    if hash(&key) != *checksum {
        return Err(StoreError::WrongKeyPassword);
    }
    Ok(key)
}

/// Each half of the salt is hashed with the password many times. The two results are the key and the IV of Triple DES.
fn decrypt_jceks(data: &[u8], password: &str, salt: [u8; 8], rounds: u32) -> Result<Vec<u8>, ErrorStack> {
    let mut md5 = Hasher::new(MessageDigest::md5())?;
    let mut derived = Vec::new();
    for half in salt.chunks(salt.len() / 2) {
        let mut hash = half.to_vec();
        for _ in 0..rounds {
            md5.update(&hash)?;
            md5.update(password.as_bytes())?;
            hash = md5.finish()?.to_vec();
        }
        derived.extend(hash);
    }
    let cipher = Cipher::des_ede3_cbc();
    let (key, iv) = derived.split_at(cipher.key_len());
    symm::decrypt(cipher, key, Some(iv), data)
}
