//! Signs access tokens, serves their keys as an OIDC provider does, and logs in with them.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use raudal::protocol::wire::*;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use super::{Connection, now_ms};

pub const ISSUER: &str = "https://id.example.com";
pub const AUDIENCE: &str = "kafka";

pub fn base64url(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

/// Returns the Unix time, in seconds, that is `seconds` from now.
pub fn in_seconds(seconds: f64) -> f64 {
    now_ms() as f64 / 1e3 + seconds
}

/// Returns the claims of a valid token for the user `ann`, with `changes` applied. A null removes a claim.
pub fn claims(changes: Value) -> Value {
    let mut claims = json!({"iss": ISSUER, "aud": AUDIENCE, "sub": "ann", "exp": in_seconds(3600.0) as u64});
    let all = claims.as_object_mut().unwrap();
    all.extend(changes.as_object().unwrap().clone());
    all.retain(|_, value| !value.is_null());
    claims
}

/// Returns the part of a token that its signature covers.
pub fn signed_part(header: &Value, claims: &Value) -> String {
    format!(
        "{}.{}",
        base64url(header.to_string()),
        base64url(claims.to_string())
    )
}

/// Returns the JWKS document that lists `keys`.
pub fn jwks(keys: &[&SigningKey]) -> String {
    json!({"keys": keys.iter().map(|key| key.public()).collect::<Vec<_>>()}).to_string()
}

pub struct SigningKey {
    id: String,
    pair: EcdsaKeyPair,
}

impl SigningKey {
    pub fn generate(id: &str) -> Self {
        let algorithm = &ECDSA_P256_SHA256_FIXED_SIGNING;
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(algorithm, &SystemRandom::new()).unwrap();
        Self {
            id: id.into(),
            pair: EcdsaKeyPair::from_pkcs8(algorithm, pkcs8.as_ref(), &SystemRandom::new()).unwrap(),
        }
    }

    pub fn public(&self) -> Value {
        let (x, y) = self.pair.public_key().as_ref()[1..].split_at(32);
        json!({"kty": "EC", "crv": "P-256", "kid": self.id, "x": base64url(x), "y": base64url(y)})
    }

    /// Returns a token with the [`claims`] that `changes` gives.
    pub fn token(&self, changes: Value) -> String {
        self.sign(&json!({"alg": "ES256", "kid": self.id}), &claims(changes))
    }

    pub fn sign(&self, header: &Value, claims: &Value) -> String {
        let signed = signed_part(header, claims);
        let signature = self.pair.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
        format!("{signed}.{}", base64url(signature))
    }
}

/// An HTTP server on loopback that gives the same answer to every request.
pub struct MockProvider {
    pub url: String,
    state: Arc<Mutex<ProviderState>>,
}

#[derive(Default)]
struct ProviderState {
    /// The whole HTTP response. With `None`, a request is left unanswered until there is one.
    response: Option<String>,
    /// The head and the body of each request so far.
    requests: Vec<String>,
}

impl MockProvider {
    /// Starts a provider that answers nothing yet.
    pub fn start() -> Self {
        Self::start_with(None)
    }

    /// Starts a provider that speaks HTTPS, with the certificate and the key in the file `pem`.
    pub fn with_tls(pem: &str) -> Self {
        let chain = vec![CertificateDer::from_pem_file(pem).unwrap()];
        let config = ServerConfig::builder_with_provider(raudal::security::tls::provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_file(pem).unwrap());
        Self::start_with(Some(config.unwrap().into()))
    }

    fn start_with(tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}/oidc?realm=a", listener.local_addr().unwrap());
        let state = Arc::<Mutex<ProviderState>>::default();
        let shared = state.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                // An exchange fails if the node has stopped, or does not trust the certificate.
                let _ = match tls.clone().map(|config| ServerConnection::new(config).unwrap()) {
                    Some(session) => answer(StreamOwned::new(session, socket), &shared),
                    None => answer(socket, &shared),
                };
            }
        });
        Self { url, state }
    }

    pub fn serve(&self, body: &str) {
        self.respond("200 OK", body);
    }

    /// Sets the answer. `status` may be followed by header lines.
    pub fn respond(&self, status: &str, body: &str) {
        let response = format!(
            "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        self.state.lock().unwrap().response = Some(response);
    }

    pub fn requests(&self) -> Vec<String> {
        self.state.lock().unwrap().requests.clone()
    }
}

fn answer(stream: impl Read + Write, state: &Mutex<ProviderState>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") && stream.read_line(&mut request)? > 0 {}
    let body_bytes = request
        .lines()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    stream
        .by_ref()
        .take(body_bytes.unwrap_or(0))
        .read_to_string(&mut request)?;
    state.lock().unwrap().requests.push(request);
    let response = super::wait_for("the provider's answer", || state.lock().unwrap().response.clone());
    stream.get_mut().write_all(response.as_bytes())?;
    stream.get_mut().flush()
}

pub fn bearer_message(token: &str) -> String {
    format!("n,,\x01auth=Bearer {token}\x01\x01")
}

impl Connection {
    /// Chooses OAUTHBEARER and sends `message`, without waiting for the reply.
    #[track_caller]
    pub fn send_bearer_message(&mut self, message: &str) {
        let mechanism = "OAUTHBEARER".into();
        assert_eq!(
            self.call(&SaslHandshakeRequest { mechanism }).error_code,
            ErrorCode::NONE
        );
        let auth_bytes = Secret(message.into());
        self.send(1, &SaslAuthenticateRequest { auth_bytes }, &[]);
    }

    /// Finishes the exchange that [`Self::send_bearer_message`] began. Returns the session's lifetime in milliseconds, or
    /// the error message, after which the connection must close.
    #[track_caller]
    pub fn finish_bearer_login(&mut self) -> Result<i64, String> {
        let mut reply = self.receive::<SaslAuthenticateRequest>();
        if !reply.error_code.is_error() {
            if reply.auth_bytes.0.is_empty() {
                return Ok(reply.session_lifetime_ms);
            }
            assert_eq!(reply.auth_bytes.0, br#"{"status":"invalid_token"}"#);
            let auth_bytes = Secret(vec![1]);
            reply = self.call(&SaslAuthenticateRequest { auth_bytes });
        }
        assert_eq!(reply.error_code, ErrorCode::SASL_AUTHENTICATION_FAILED);
        self.assert_closed("a refused token");
        Err(reply.error_message.unwrap())
    }

    #[track_caller]
    pub fn log_in_with_token(&mut self, token: &str) -> Result<i64, String> {
        self.send_bearer_message(&bearer_message(token));
        self.finish_bearer_login()
    }
}
