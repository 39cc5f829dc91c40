//! Decides whether a listener accepts a token, and for which user and for how long.

use serde_json::Value;

use super::signed_token::{Claims, SignedToken};
use super::{BearerLogin, KeyCache, KeySet, TokenError};

/// The longest session, which is about 24 days. Clients convert a lifetime to nanoseconds, so that of a token which
/// expires in centuries would overflow.
const MAX_LIFETIME_MS: u64 = i32::MAX as u64;

/// The OAUTHBEARER configuration of one listener.
#[derive(Debug)]
pub struct TokenValidator {
    pub rules: TokenRules,
    pub cache: KeyCache,
}

/// What a listener demands of a token's claims.
#[derive(Clone, Debug)]
pub struct TokenRules {
    /// The required `iss`. `None` accepts any.
    pub issuer: Option<String>,
    /// The values of which `aud` must have one. An empty list accepts any.
    pub audiences: Vec<String>,
    /// The claim that holds the user's name.
    pub subject_claim: String,
    /// How far the provider's clock may differ from this node's.
    pub clock_skew_ms: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct VerifiedToken {
    pub user: String,
    /// How long a session with this token may last. It is never 0, which would tell a client that there is no limit.
    pub lifetime_ms: u64,
}

impl TokenRules {
    /// Checks a client's token at the Unix time `now_ms`. An unauthenticated client can cause this work, so it must not
    /// run on a shard.
    pub fn verify(
        &self,
        login: &BearerLogin,
        keys: &KeySet,
        now_ms: i64,
    ) -> Result<VerifiedToken, TokenError> {
        let claims = signed_claims(&login.token, keys)?;
        self.check_issuer(&claims)?;
        self.check_audience(&claims)?;
        let lifetime_ms = self.lifetime_ms(&claims, now_ms)?;
        let user = claims.get(&self.subject_claim).and_then(Value::as_str);
        let user = user
            .filter(|user| !user.trim().is_empty())
            .ok_or(TokenError::NoSubject)?;
        if login.authorization_id.as_ref().is_some_and(|id| id != user) {
            return Err(TokenError::AuthorizationIdMismatch);
        }
        Ok(VerifiedToken {
            user: user.to_owned(),
            lifetime_ms,
        })
    }

    fn check_issuer(&self, claims: &Claims) -> Result<(), TokenError> {
        match (&self.issuer, claims.get("iss").and_then(Value::as_str)) {
            (Some(expected), issuer) if issuer != Some(expected) => Err(TokenError::WrongIssuer),
            _ => Ok(()),
        }
    }

    fn check_audience(&self, claims: &Claims) -> Result<(), TokenError> {
        let named = match claims.get("aud") {
            Some(Value::Array(several)) => several.as_slice(),
            Some(one) => std::slice::from_ref(one),
            None => &[],
        };
        let is_expected = |audience: &Value| self.audiences.iter().any(|expected| audience == expected);
        if self.audiences.is_empty() || named.iter().any(is_expected) {
            Ok(())
        } else {
            Err(TokenError::WrongAudience)
        }
    }

    /// Checks a token's times, and returns how long it has left. A token that has expired, but by less than the clock
    /// skew, has the rest of the skew left.
    fn lifetime_ms(&self, claims: &Claims, now_ms: i64) -> Result<u64, TokenError> {
        let ms_until = |time: &Value| {
            let seconds = time.as_f64().ok_or(TokenError::InvalidTimes)?;
            Ok::<_, TokenError>(seconds * 1e3 - now_ms as f64)
        };
        let skew_ms = self.clock_skew_ms as f64;
        if let Some(not_before) = claims.get("nbf").filter(|time| !time.is_null())
            && ms_until(not_before)? > skew_ms
        {
            return Err(TokenError::NotYetValid);
        }
        let until_expiry_ms = ms_until(claims.get("exp").ok_or(TokenError::InvalidTimes)?)?;
        let lifetime_ms = [until_expiry_ms, until_expiry_ms + skew_ms]
            .into_iter()
            .find(|&left_ms| left_ms >= 1.0)
            .ok_or(TokenError::Expired)?;
        Ok((lifetime_ms as u64).min(MAX_LIFETIME_MS))
    }
}

/// Returns a token's claims if one of the provider's keys has signed it.
fn signed_claims(token: &str, keys: &KeySet) -> Result<Claims, TokenError> {
    let token = SignedToken::parse(token).ok_or(TokenError::NotSignedJwt)?;
    let mut failure = TokenError::UnknownKey;
    for key in keys.candidates(&token.header) {
        match token.verify(key) {
            // A token without a key id may be signed with a key that the provider has only just published.
            Err(TokenError::WrongSignature) if token.header.key_id.is_none() => {}
            Err(TokenError::WrongSignature) => failure = TokenError::WrongSignature,
            outcome => return outcome,
        }
    }
    Err(failure)
}
