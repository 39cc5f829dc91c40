//! An OIDC provider's public keys, as its JWKS document (RFC 7517) lists them.

use std::ops::RangeInclusive;

use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::nid::Nid;
use openssl::pkey::{Id, PKey, Public};
use openssl::rsa::Rsa;
use serde::Deserialize;
use serde_json::Value;

use super::signed_token::{Header, decode};

/// The most keys that one token is checked against. Only a token without a key id matches several.
const MAX_CANDIDATES: usize = 16;
const RSA_MODULUS_BITS: RangeInclusive<i32> = 2048..=16384;
/// Anyone could sign for an exponent of 1, and a huge one would make each login slow.
const RSA_EXPONENT_BITS: RangeInclusive<i32> = 2..=64;

/// The keys with which tokens may be signed.
#[derive(Debug, Default)]
pub struct KeySet {
    keys: Vec<PublicKey>,
}

#[derive(Debug)]
struct PublicKey {
    id: Option<String>,
    /// The only algorithm that the key is for, if the provider names one.
    algorithm: Option<String>,
    key: PKey<Public>,
}

/// One key as the document has it.
#[derive(Deserialize)]
struct ListedKey {
    kid: Option<String>,
    alg: Option<String>,
    #[serde(rename = "use")]
    purpose: Option<String>,
    key_ops: Option<Vec<String>>,
    #[serde(flatten)]
    numbers: Numbers,
}

/// The numbers of a key, in base64url. There is no variant for HMAC, because whoever can read the document could sign
/// with such a key.
#[derive(Deserialize)]
#[serde(tag = "kty")]
enum Numbers {
    #[serde(rename = "RSA")]
    Rsa { n: String, e: String },
    #[serde(rename = "EC")]
    Ecdsa { crv: String, x: String, y: String },
    #[serde(rename = "OKP")]
    EdDsa { crv: String, x: String },
}

impl KeySet {
    /// Parses a JWKS document. As RFC 7517 asks, a key that cannot be used is skipped and does not spoil the others.
    pub fn parse(json: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<Value>,
        }
        let Document { keys } = serde_json::from_slice(json)?;
        Ok(Self {
            keys: keys.into_iter().filter_map(PublicKey::from_json).collect(),
        })
    }

    pub fn count(&self) -> usize {
        self.keys.len()
    }

    /// Returns the keys that a token with this header may be signed with.
    pub(super) fn candidates(&self, header: &Header) -> impl Iterator<Item = &PKey<Public>> {
        let fits = |key: &&PublicKey| {
            (header.key_id.is_none() || header.key_id == key.id)
                && key
                    .algorithm
                    .as_ref()
                    .is_none_or(|only| *only == header.algorithm)
                && header.scheme_for(&key.key).is_some()
        };
        self.keys
            .iter()
            .filter(fits)
            .map(|key| &key.key)
            .take(MAX_CANDIDATES)
    }
}

impl PublicKey {
    /// Returns `None` unless `json` is a public key for signatures.
    fn from_json(json: Value) -> Option<Self> {
        let listed: ListedKey = serde_json::from_value(json).ok()?;
        let is_for_signatures = listed.purpose.is_none_or(|purpose| purpose == "sig")
            && listed
                .key_ops
                .is_none_or(|all| all.iter().any(|it| it == "verify"));
        is_for_signatures.then_some(Self {
            id: listed.kid,
            algorithm: listed.alg,
            key: listed.numbers.to_key()?,
        })
    }
}

impl Numbers {
    fn to_key(&self) -> Option<PKey<Public>> {
        let number = |text: &str| BigNum::from_slice(&decode(text)?).ok();
        match self {
            Self::Rsa { n, e } => {
                let modulus = number(n).filter(|it| RSA_MODULUS_BITS.contains(&it.num_bits()))?;
                let exponent = number(e).filter(|it| RSA_EXPONENT_BITS.contains(&it.num_bits()))?;
                Rsa::from_public_components(modulus, exponent).and_then(PKey::from_rsa)
            }
            Self::Ecdsa { crv, x, y } => {
                let curve = match crv.as_str() {
                    "P-256" => Nid::X9_62_PRIME256V1,
                    "P-384" => Nid::SECP384R1,
                    "P-521" => Nid::SECP521R1,
                    _ => return None,
                };
                let (curve, x, y) = (EcGroup::from_curve_name(curve).ok()?, number(x)?, number(y)?);
                EcKey::from_public_key_affine_coordinates(&curve, &x, &y).and_then(PKey::from_ec_key)
            }
            Self::EdDsa { crv, x } => {
                let curve = match crv.as_str() {
                    "Ed25519" => Id::ED25519,
                    "Ed448" => Id::ED448,
                    _ => return None,
                };
                PKey::public_key_from_raw_bytes(&decode(x)?, curve)
            }
        }
        .ok()
    }
}
