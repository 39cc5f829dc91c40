//! Fuzzes an OAUTHBEARER login. An input is a provider's JWKS document, the claims of a token, and optionally a client's
//! message. The claims are signed here, so that a mutation of them gets past the signature check.

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::json;

use super::{SEPARATOR, parts};
use crate::security::sasl::oauthbearer::{BearerLogin, KeySet, TokenRules};

const NOW_MS: i64 = 1_000_000;
const CLAIMS: &[u8] = br#"{"iss":"provider","aud":["other","kafka"],"sub":"a,n","nbf":900,"exp":2000.5}"#;

static KEY: LazyLock<Ed25519KeyPair> =
    LazyLock::new(|| Ed25519KeyPair::from_seed_unchecked(&[7; 32]).expect("any 32 bytes are a key"));

fn sign(claims: &[u8]) -> String {
    let [header, claims] = [br#"{"alg":"EdDSA","kid":"one"}"#.as_slice(), claims].map(encode);
    let signed = format!("{header}.{claims}");
    format!("{signed}.{}", encode(KEY.sign(signed.as_bytes()).as_ref()))
}

fn encode(bytes: &[u8]) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn jwks() -> Vec<u8> {
    let public = encode(KEY.public_key().as_ref());
    let keys = json!({"keys": [
        {"kty": "OKP", "crv": "Ed25519", "kid": "one", "use": "sig", "alg": "EdDSA", "x": public},
        {"kty": "EC", "crv": "P-256", "kid": "two", "key_ops": ["verify"], "x": public, "y": public},
        {"kty": "RSA", "kid": "three", "n": encode(&[0xff; 256]), "e": "AQAB"},
        {"kty": "oct", "kid": "four", "k": public},
    ]});
    keys.to_string().into_bytes()
}

/// Runs one input, and checks that the real keys accept no message other than one with the seeds' token.
pub fn run(input: &[u8]) -> bool {
    let rules = TokenRules {
        issuer: Some("provider".to_owned()),
        audiences: vec!["kafka".to_owned()],
        subject_claim: "sub".to_owned(),
        clock_skew_ms: 30_000,
    };
    let is_accepted = |message: &[u8], jwks: &[u8]| {
        let keys = KeySet::parse(jwks).unwrap_or_default();
        let verified = BearerLogin::parse(message).and_then(|login| rules.verify(&login, &keys, NOW_MS));
        verified.inspect(|token| assert!(token.lifetime_ms > 0)).is_ok()
    };
    let mut parts = parts(input);
    let given_jwks = parts.next().unwrap_or_default();
    let token = sign(parts.next().unwrap_or_default());
    let are_claims_accepted = is_accepted(&BearerLogin::new(&token).encode(), given_jwks);
    let Some(message) = parts.next() else {
        return are_claims_accepted;
    };
    assert!(
        !is_accepted(message, &jwks()) || String::from_utf8_lossy(message).contains(&sign(CLAIMS)),
        "a token was forged"
    );
    is_accepted(message, given_jwks) && are_claims_accepted
}

pub fn seeds() -> Vec<Vec<u8>> {
    let message = format!("n,a=a=2Cn,\x01host=h\x01auth=Bearer {}\x01\x01", sign(CLAIMS));
    vec![
        [&jwks()[..], CLAIMS].join(SEPARATOR),
        [&jwks()[..], CLAIMS, message.as_bytes()].join(SEPARATOR),
    ]
}
