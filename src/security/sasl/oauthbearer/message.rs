//! The messages of an OAUTHBEARER exchange (RFC 7628, section 3).

use super::TokenError;

/// The server's reply to a token that it does not accept.
pub const REFUSAL: &[u8] = br#"{"status":"invalid_token"}"#;
/// The client's answer to a refusal.
pub const ACKNOWLEDGEMENT: &[u8] = b"\x01";

/// The client's first message: `n,a=AUTHORIZATION_ID,^Aauth=Bearer TOKEN^ANAME=VALUE^A^A`, where `^A` is the byte 1.
/// It has no `Debug`, so that the token cannot end up in a log.
#[derive(Clone)]
pub struct BearerLogin {
    /// The user that the client wants to be, if it names one.
    pub(super) authorization_id: Option<String>,
    pub(super) token: String,
}

impl BearerLogin {
    pub fn new(token: &str) -> Self {
        Self {
            authorization_id: None,
            token: token.to_owned(),
        }
    }

    /// Parses a message. Its extensions, which are the pairs other than `auth`, are ignored.
    pub fn parse(message: &[u8]) -> Result<Self, TokenError> {
        let text = str::from_utf8(message).ok();
        text.and_then(Self::parse_text)
            .ok_or(TokenError::MalformedMessage)
    }

    fn parse_text(text: &str) -> Option<Self> {
        let (header, pairs) = text.strip_suffix("\x01\x01")?.split_once('\x01')?;
        let authorization_id = match header.strip_prefix("n,")?.strip_suffix(',')? {
            // Some clients write `a=` although they have no id.
            "" | "a=" => None,
            field => Some(field.strip_prefix("a=")?.replace("=2C", ",").replace("=3D", "=")),
        };
        let mut auth_values = pairs.split('\x01').filter_map(|pair| pair.strip_prefix("auth="));
        let (scheme, token) = auth_values.next()?.split_once(' ')?;
        (scheme.eq_ignore_ascii_case("Bearer") && auth_values.next().is_none()).then(|| Self {
            authorization_id,
            token: token.trim_start_matches(' ').to_owned(),
        })
    }

    /// Returns the message that a client sends, without an authorization id.
    pub fn encode(&self) -> Vec<u8> {
        format!("n,,\x01auth=Bearer {}\x01\x01", self.token).into_bytes()
    }
}
