//! An OIDC provider's public keys, as its JWKS document (RFC 7517) lists them.

use jsonwebtoken::jwk::{Jwk, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};
use serde::Deserialize;

/// The most keys that one token is checked against. Only a token without a key id matches several.
const MAX_CANDIDATES: usize = 16;

/// The keys with which tokens may be signed.
#[derive(Debug, Default)]
pub struct KeySet {
    keys: Vec<PublicKey>,
}

#[derive(Debug)]
struct PublicKey {
    id: Option<String>,
    /// The only algorithm that the key is for, if the provider names one.
    algorithm: Option<Algorithm>,
    key: DecodingKey,
}

impl KeySet {
    /// Parses a JWKS document. As RFC 7517 asks, a key that cannot be used is skipped and does not spoil the others.
    pub fn parse(json: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<serde_json::Value>,
        }
        let Document { keys } = serde_json::from_slice(json)?;
        Ok(Self {
            keys: keys.into_iter().filter_map(PublicKey::from_json).collect(),
        })
    }

    pub fn count(&self) -> usize {
        self.keys.len()
    }

    /// Returns the keys that a token with this header may be signed with. A key or a key's URL in the header itself is
    /// never used, because the client chooses those.
    pub(super) fn candidates(&self, header: &Header) -> impl Iterator<Item = &DecodingKey> {
        let fits = |key: &&PublicKey| {
            (header.kid.is_none() || header.kid == key.id)
                && key.key.family() == header.alg.family()
                && key.algorithm.is_none_or(|only| only == header.alg)
        };
        self.keys
            .iter()
            .filter(fits)
            .map(|key| &key.key)
            .take(MAX_CANDIDATES)
    }
}

impl PublicKey {
    /// Returns `None` unless `json` is a public key for signatures. An HMAC key is skipped, because whoever can read the
    /// document could sign with it.
    fn from_json(json: serde_json::Value) -> Option<Self> {
        let jwk: Jwk = serde_json::from_value(json).ok()?;
        let key = DecodingKey::from_jwk(&jwk).ok()?;
        let about = jwk.common;
        let is_for_signatures = about
            .public_key_use
            .is_none_or(|it| it == PublicKeyUse::Signature)
            && about
                .key_operations
                .is_none_or(|it| it.contains(&KeyOperations::Verify));
        let algorithm = about.key_algorithm.map(Algorithm::try_from).transpose().ok()?;
        (is_for_signatures && key.family() != AlgorithmFamily::Hmac).then_some(Self {
            id: about.key_id,
            algorithm,
            key,
        })
    }
}
