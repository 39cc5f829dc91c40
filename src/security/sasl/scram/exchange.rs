//! The four messages of a SCRAM login. [`ServerExchange`] is the server's side, and [`ClientExchange`] is the client's.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::{Credential, ITERATIONS, Mechanism, constant_time_eq};

/// The longest message that either side reads.
const MAX_MESSAGE_BYTES: usize = 4096;
/// The GS2 header of a client that uses neither channel binding nor an authorization id.
const DEFAULT_HEADER: &str = "n,,";

/// The reasons why a SCRAM login fails. No variant quotes text from the other side, so each is safe to log and to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScramError {
    #[error("malformed SCRAM message: {0}")]
    Malformed(&'static str),
    #[error("SCRAM channel binding is not supported")]
    ChannelBinding,
    #[error("delegation tokens are not supported")]
    DelegationToken,
    #[error("the authorization id differs from the user name")]
    OtherIdentity,
    #[error("the SCRAM nonce is not that of this exchange")]
    Nonce,
    #[error("wrong user name or password")]
    WrongPassword,
    #[error("the server asks for {0} SCRAM iterations, outside 4096 to 16384")]
    Iterations(u32),
    #[error("the server could not prove that it knows the password")]
    ServerSignature,
}

type Result<T> = std::result::Result<T, ScramError>;

/// RFC 5802's `client-first-message`, which opens an exchange.
#[derive(Clone, Debug)]
pub struct ClientFirst {
    pub user: String,
    /// The GS2 header, which holds the channel binding flag and the authorization id.
    header: String,
    /// The message without its header, which is part of the text that both sides sign.
    bare: String,
    nonce: String,
}

impl ClientFirst {
    pub fn parse(message: &[u8]) -> Result<Self> {
        let message = text(message)?;
        let mut parts = message.splitn(3, ',');
        let (Some(binding), Some(identity), Some(bare)) = (parts.next(), parts.next(), parts.next()) else {
            return Err(ScramError::Malformed("no header"));
        };
        match binding {
            "n" | "y" => {}
            _ if binding.starts_with("p=") => return Err(ScramError::ChannelBinding),
            _ => return Err(ScramError::Malformed("no header")),
        }
        let mut fields = bare.split(',');
        let user = unescape(field(fields.next(), "n=", "no user name")?)?;
        let nonce = field(fields.next(), "r=", "no nonce")?;
        if !nonce.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(ScramError::Malformed("the nonce is not printable"));
        }
        if !identity.is_empty() && unescape(field(Some(identity), "a=", "no header")?)? != user {
            return Err(ScramError::OtherIdentity);
        }
        for extension in fields {
            let (key, value) = extension
                .split_once('=')
                .ok_or(ScramError::Malformed("an extension has no value"))?;
            if key == "tokenauth" && value.eq_ignore_ascii_case("true") {
                return Err(ScramError::DelegationToken);
            }
        }
        let header = message[..message.len() - bare.len()].to_owned();
        Ok(Self {
            user,
            header,
            bare: bare.to_owned(),
            nonce: nonce.to_owned(),
        })
    }
}

/// The state of a server that has sent its challenge, and waits for the client's proof.
pub struct ServerExchange {
    mechanism: Mechanism,
    first: ClientFirst,
    credential: Credential,
    /// The client's nonce followed by the server's.
    nonce: String,
    challenge: String,
}

impl ServerExchange {
    /// Starts the server's side, and returns the challenge to send. `server_nonce` must be random and printable, and
    /// must not contain a comma.
    pub fn begin(
        mechanism: Mechanism,
        first: ClientFirst,
        credential: Credential,
        server_nonce: &str,
    ) -> (Self, Vec<u8>) {
        let nonce = format!("{}{server_nonce}", first.nonce);
        let salt = BASE64.encode(&credential.salt.0);
        let challenge = format!("r={nonce},s={salt},i={}", credential.iterations);
        let message = challenge.clone().into_bytes();
        (
            Self {
                mechanism,
                first,
                credential,
                nonce,
                challenge,
            },
            message,
        )
    }

    pub fn user(&self) -> &str {
        &self.first.user
    }

    /// Checks the client's proof, and returns the final message to send, which holds the server's signature.
    pub fn finish(self, client_final: &[u8]) -> Result<Vec<u8>> {
        let Self {
            mechanism,
            first,
            credential,
            nonce,
            challenge,
        } = self;
        let (answer, proof) = text(client_final)?
            .rsplit_once(",p=")
            .ok_or(ScramError::Malformed("no proof"))?;
        let mut fields = answer.split(',');
        let header = decode_base64(field(fields.next(), "c=", "no channel binding")?)?;
        // The client should repeat the header of its first message here. Kafka never checks that, so the default header
        // is also accepted from a client that opened with another.
        if header != first.header.as_bytes() && header != DEFAULT_HEADER.as_bytes() {
            return Err(ScramError::ChannelBinding);
        }
        // librdkafka before 2.6.1 sends its own nonce twice, once in front of the combined nonce.
        let echoed = field(fields.next(), "r=", "no nonce")?;
        if echoed != nonce && echoed.strip_prefix(&first.nonce) != Some(&nonce) {
            return Err(ScramError::Nonce);
        }
        let proof = decode_base64(proof)?;
        if proof.len() != mechanism.hash_bytes() {
            return Err(ScramError::Malformed("the proof has the wrong length"));
        }
        let signed = format!("{},{challenge},{answer}", first.bare);
        let client_key = xor(
            &proof,
            &mechanism.sign(&credential.stored_key.0, signed.as_bytes()),
        );
        if !constant_time_eq(&mechanism.hash(&client_key), &credential.stored_key.0) {
            return Err(ScramError::WrongPassword);
        }
        let signature = mechanism.sign(&credential.server_key.0, signed.as_bytes());
        Ok(format!("v={}", BASE64.encode(signature)).into_bytes())
    }
}

/// The state of a client that has sent its first message, and waits for the server's challenge.
pub struct ClientExchange {
    mechanism: Mechanism,
    bare: String,
    nonce: String,
}

impl ClientExchange {
    /// Starts the client's side, and returns the first message to send. `client_nonce` must be random and printable,
    /// and must not contain a comma.
    pub fn begin(mechanism: Mechanism, user: &str, client_nonce: &str) -> (Self, Vec<u8>) {
        let bare = format!(
            "n={},r={client_nonce}",
            user.replace('=', "=3D").replace(',', "=2C")
        );
        let message = format!("{DEFAULT_HEADER}{bare}").into_bytes();
        (
            Self {
                mechanism,
                bare,
                nonce: client_nonce.to_owned(),
            },
            message,
        )
    }

    /// Returns the signature to expect from the server, and the answer to send to its challenge. This is as slow as
    /// [`Mechanism::salted_password`].
    pub fn answer(self, password: &[u8], server_first: &[u8]) -> Result<(ServerProof, Vec<u8>)> {
        let Self {
            mechanism,
            bare,
            nonce: own_nonce,
        } = self;
        let challenge = text(server_first)?;
        let mut fields = challenge.split(',');
        let nonce = field(fields.next(), "r=", "no nonce")?;
        if nonce.strip_prefix(&own_nonce).is_none_or(str::is_empty) {
            return Err(ScramError::Nonce);
        }
        let salt = decode_base64(field(fields.next(), "s=", "no salt")?)?;
        let iterations = field(fields.next(), "i=", "no iteration count")?;
        let iterations: u32 = iterations
            .parse()
            .map_err(|_| ScramError::Malformed("no iteration count"))?;
        if !ITERATIONS.contains(&iterations) {
            return Err(ScramError::Iterations(iterations));
        }
        let salted = mechanism.salted_password(password, &salt, iterations);
        let credential = Credential::from_salted(mechanism, &salted, &salt, iterations);
        let answer = format!("c={},r={nonce}", BASE64.encode(DEFAULT_HEADER));
        let signed = format!("{bare},{challenge},{answer}");
        let signature = mechanism.sign(&credential.stored_key.0, signed.as_bytes());
        let proof = BASE64.encode(xor(&mechanism.client_key(&salted), &signature));
        let expected = ServerProof(mechanism.sign(&credential.server_key.0, signed.as_bytes()));
        Ok((expected, format!("{answer},p={proof}").into_bytes()))
    }
}

/// The signature that a client expects in the server's final message. Only a server that holds the user's credential
/// can compute it.
#[must_use]
pub struct ServerProof(Vec<u8>);

impl ServerProof {
    pub fn verify(self, server_final: &[u8]) -> Result<()> {
        let first = text(server_final)?.split(',').next();
        if first.is_some_and(|field| field.starts_with("e=")) {
            return Err(ScramError::WrongPassword);
        }
        let signature = decode_base64(field(first, "v=", "no signature")?)?;
        if constant_time_eq(&signature, &self.0) {
            Ok(())
        } else {
            Err(ScramError::ServerSignature)
        }
    }
}

/// Checks a message's length and encoding, and returns it as text.
fn text(message: &[u8]) -> Result<&str> {
    if message.len() > MAX_MESSAGE_BYTES {
        return Err(ScramError::Malformed("it is too long"));
    }
    let text = std::str::from_utf8(message)
        .ok()
        .filter(|text| !text.contains('\0'));
    text.ok_or(ScramError::Malformed("it is not text"))
}

/// Returns the value of a field that must start with `key` and must not be empty. `otherwise` is the reason in the
/// error.
fn field<'a>(field: Option<&'a str>, key: &str, otherwise: &'static str) -> Result<&'a str> {
    let value = field.and_then(|field| field.strip_prefix(key));
    value
        .filter(|value| !value.is_empty())
        .ok_or(ScramError::Malformed(otherwise))
}

fn decode_base64(value: &str) -> Result<Vec<u8>> {
    BASE64
        .decode(value)
        .map_err(|_| ScramError::Malformed("a value is not Base64"))
}

/// Decodes a name in which `=2C` stands for a comma and `=3D` for an equals sign.
fn unescape(name: &str) -> Result<String> {
    let mut pieces = name.split('=');
    let mut unescaped = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (escaped, rest) = match piece.split_at_checked(2) {
            Some(("2C", rest)) => (',', rest),
            Some(("3D", rest)) => ('=', rest),
            _ => return Err(ScramError::Malformed("a name holds a bare '='")),
        };
        unescaped.push(escaped);
        unescaped.push_str(rest);
    }
    Ok(unescaped)
}

fn xor(a: &[u8], b: &[u8]) -> Vec<u8> {
    a.iter().zip(b).map(|(a, b)| a ^ b).collect()
}
