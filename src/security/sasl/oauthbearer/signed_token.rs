//! Splits a signed JWT (RFC 7515) into its parts, and verifies its signature with OpenSSL. The `jsonwebtoken` crate is not
//! used, because it lacks ES512 and Ed448, which Kafka accepts.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use openssl::bn::BigNum;
use openssl::ecdsa::EcdsaSig;
use openssl::error::ErrorStack;
use openssl::pkey::{PKey, Public};
use rustls::SignatureScheme::{self, *};
use serde::Deserialize;

use super::TokenError;
use crate::security::signature::Scheme;

/// The algorithms that a token may name, each with the scheme of TLS that computes the same signature. `none` and HMAC
/// are absent on purpose.
const ALGORITHMS: [(&str, SignatureScheme); 11] = [
    ("RS256", RSA_PKCS1_SHA256),
    ("RS384", RSA_PKCS1_SHA384),
    ("RS512", RSA_PKCS1_SHA512),
    ("PS256", RSA_PSS_SHA256),
    ("PS384", RSA_PSS_SHA384),
    ("PS512", RSA_PSS_SHA512),
    ("ES256", ECDSA_NISTP256_SHA256),
    ("ES384", ECDSA_NISTP384_SHA384),
    ("ES512", ECDSA_NISTP521_SHA512),
    ("EdDSA", ED25519),
    ("EdDSA", ED448),
];

pub(super) type Claims = serde_json::Map<String, serde_json::Value>;

/// The parts of a token's header that count. A key or a key's URL in it is never used, because the client chooses those.
#[derive(Deserialize)]
pub(super) struct Header {
    #[serde(rename = "alg")]
    pub algorithm: String,
    #[serde(rename = "kid")]
    pub key_id: Option<String>,
    /// The extensions that a reader must understand. None is supported.
    #[serde(rename = "crit", default)]
    critical_extensions: Vec<String>,
}

impl Header {
    fn schemes(&self) -> impl Iterator<Item = Scheme> {
        let named = ALGORITHMS.iter().filter(|(name, _)| *name == self.algorithm);
        named.filter_map(|&(_, scheme)| Scheme::named(scheme))
    }

    /// Returns how to verify the token with `key`, or `None` if its algorithm is for another kind of key.
    pub fn scheme_for(&self, key: &PKey<Public>) -> Option<Scheme> {
        self.schemes().find(|scheme| scheme.fits(key))
    }
}

/// A token whose signature has not been verified yet.
pub(super) struct SignedToken<'a> {
    pub header: Header,
    /// The text that the signature covers, which is the header and the claims in base64.
    signed_text: &'a str,
    claims: Vec<u8>,
    signature: Vec<u8>,
}

impl<'a> SignedToken<'a> {
    /// Returns `None` unless the token has three parts and names a supported algorithm.
    pub fn parse(token: &'a str) -> Option<Self> {
        let (signed_text, signature) = token.rsplit_once('.')?;
        let (header, claims) = signed_text.split_once('.')?;
        let header: Header = serde_json::from_slice(&decode(header)?).ok()?;
        if header.schemes().next().is_none() || !header.critical_extensions.is_empty() {
            return None;
        }
        Some(Self {
            header,
            signed_text,
            claims: decode(claims)?,
            signature: decode(signature)?,
        })
    }

    /// Returns the claims if `key` has signed them.
    pub fn verify(&self, key: &PKey<Public>) -> Result<Claims, TokenError> {
        if !self.is_signed_by(key).unwrap_or(false) {
            // A refusal can leave entries in the thread's queue of errors, which would be blamed on a later call.
            drop(ErrorStack::get());
            return Err(TokenError::WrongSignature);
        }
        serde_json::from_slice(&self.claims).map_err(|_| TokenError::MalformedClaims)
    }

    fn is_signed_by(&self, key: &PKey<Public>) -> Result<bool, ErrorStack> {
        let Some(scheme) = self.header.scheme_for(key) else {
            return Ok(false);
        };
        let message = self.signed_text.as_bytes();
        if !scheme.is_ecdsa() {
            return scheme.verify(key, message, &self.signature);
        }
        // A token has ECDSA's two numbers side by side, where OpenSSL expects ASN.1.
        let number_bytes = key.bits().div_ceil(8) as usize;
        if self.signature.len() != 2 * number_bytes {
            return Ok(false);
        }
        let (r, s) = self.signature.split_at(number_bytes);
        let signature = EcdsaSig::from_private_components(BigNum::from_slice(r)?, BigNum::from_slice(s)?)?;
        scheme.verify(key, message, &signature.to_der()?)
    }
}

/// Decodes base64url. It may have padding, which some providers write.
pub(super) fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok()
}
