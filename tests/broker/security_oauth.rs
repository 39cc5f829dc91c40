//! Logging in with OAUTHBEARER: which tokens a node accepts, how long their sessions last, and how it gets its
//! provider's keys.

use std::path::Path;
use std::process::Command;

use openssl::bn::BigNumContext;
use openssl::ec::PointConversionForm;
use openssl::ecdsa::EcdsaSig;
use openssl::hash::MessageDigest;
use openssl::pkey::{Id, PKey, Private};
use openssl::rsa::{Padding, Rsa};
use openssl::sign::{RsaPssSaltlen, Signer};
use raudal::protocol::wire::*;
use ring::hmac;
use serde_json::{Value, json};

use crate::support::*;

const PROVIDER_UP: &str = r#"raudal_oauthbearer_provider_up{listener="SASL_PLAINTEXT"}"#;
const KEYS: &str = r#"raudal_oauthbearer_keys{listener="SASL_PLAINTEXT"}"#;
const QUICK_REFRESH: &str =
    "sasl.oauthbearer.jwks.endpoint.refresh.ms=50\nsasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms=50";
const MODULE: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required";

/// Returns the command for a node with a SASL listener, on which the user `ann` may do everything. `lines` override the
/// usual settings.
fn serve_with_provider(dir: &Path, url: &str, lines: &str) -> Command {
    let usual = format!(
        "sasl.oauthbearer.jwks.endpoint.url={url}
         sasl.oauthbearer.expected.issuer={ISSUER}
         sasl.oauthbearer.expected.audience=other, {AUDIENCE}
         connection.failed.authentication.delay.ms=0"
    );
    let [file, password] = ["server.properties", "password"].map(|name| dir.join(name));
    std::fs::write(&file, format!("{usual}\n{lines}")).unwrap();
    std::fs::write(&password, PASSWORD).unwrap();
    let listeners = ["--listen=127.0.0.1:0", "--listener=SASL_PLAINTEXT://127.0.0.1:0"];
    let acls = ["--acls", "--superuser=admin;ann;ANONYMOUS"];
    let mut command = serve(&dir.join("data"), 1, &[listeners, acls, WITH_HTTP].concat());
    command
        .arg("--config")
        .arg(file)
        .arg("--superuser-password-file")
        .arg(password);
    command
}

fn start(url: &str, lines: &str) -> Node {
    Node::start_command(|dir| serve_with_provider(dir, url, lines))
}

/// Starts a provider with one key, and a node that has fetched it.
fn start_with_key(lines: &str) -> (Node, MockProvider, SigningKey) {
    let key = SigningKey::generate("first");
    let provider = MockProvider::start();
    provider.serve(&jwks(&[&key]));
    let node = start(&provider.url, lines);
    node.wait_for_log("fetched the OAUTHBEARER keys");
    (node, provider, key)
}

fn log_in(node: &Node, token: &str) -> Result<i64, String> {
    node.connect_without_login().log_in_with_token(token)
}

#[track_caller]
fn assert_refused(node: &Node, token: &str, reason: &str) {
    let outcome = log_in(node, token);
    assert!(
        outcome.as_ref().is_err_and(|message| message.contains(reason)),
        "{reason}: {outcome:?}"
    );
}

#[track_caller]
fn wait_for_metric(node: &Node, series: &str, value: u8) {
    let login = basic(ADMIN, PASSWORD);
    wait_for(series, || {
        let page = Reply::to_get(node.connect_to_http(), "/metrics", &[&login]).body;
        let shown = page
            .lines()
            .find_map(|line| line.strip_prefix(series)?.trim().parse::<f64>().ok());
        (shown == Some(value.into())).then_some(())
    });
}

fn offered(node: &Node) -> String {
    let reply = node
        .connect_without_login()
        .call(&SaslHandshakeRequest::default());
    reply.mechanisms.join(",")
}

#[test]
fn a_token_logs_in_as_its_subject() {
    let (node, provider, key) = start_with_key("");
    for (user, may_create) in [("ann", true), ("bob", false)] {
        let mut connection = node.connect_without_login();
        let token = key.token(json!({"sub": user, "aud": ["account", AUDIENCE]}));
        connection.log_in_with_token(&token).unwrap();
        assert_eq!(
            !connection.create(new_topic(1, &[])).error_code.is_error(),
            may_create
        );
    }
    assert!(provider.requests()[0].starts_with("GET /oidc?realm=a HTTP/1.1\r\n"));
    assert_eq!(offered(&node), "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER");
    assert_eq!(
        offered(&Node::with_sasl_and_acls(&[])),
        "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512"
    );
}

#[test]
fn a_token_with_a_wrong_claim_is_refused_with_the_reason_and_is_not_logged() {
    let (node, _provider, key) = start_with_key("");
    for (changes, reason) in [
        (json!({"exp": in_seconds(-31.0)}), "has expired"),
        (json!({"exp": null}), "no exp claim"),
        (json!({"exp": "99999999999"}), "not a number"),
        (json!({"nbf": in_seconds(600.0)}), "not valid yet"),
        (json!({"nbf": "99999999999"}), "not a number"),
        (json!({"iss": format!("{ISSUER}/")}), "expected.issuer"),
        (json!({"iss": null}), "expected.issuer"),
        (json!({"iss": [ISSUER, "other"]}), "expected.issuer"),
        (json!({"iss": 7}), "expected.issuer"),
        (json!({"aud": "shop"}), "expected.audience"),
        (json!({"aud": []}), "expected.audience"),
        (json!({"aud": null}), "expected.audience"),
        (json!({"sub": " "}), "no user name"),
        (json!({"sub": ["ann"]}), "no user name"),
    ] {
        assert_refused(&node, &key.token(changes), reason);
    }
    node.wait_for_log("failed to authenticate: the token has expired");
    // Every token begins with these letters, which are `{"` in base 64.
    assert!(!node.process.stderr().contains("eyJ"));
}

#[test]
fn a_token_that_the_provider_did_not_sign_is_refused() {
    let [key, for_encryption, for_es384] = ["first", "enc", "es384"].map(SigningKey::generate);
    let mut listed = [key.public(), for_encryption.public(), for_es384.public()].to_vec();
    listed[1]["use"] = "enc".into();
    listed[2]["alg"] = "ES384".into();
    listed.push(json!({"kty": "oct", "kid": "shared", "k": base64url("secret")}));
    listed.push(json!({"kty": "future", "kid": 7}));
    let provider = MockProvider::start();
    provider.serve(&json!({"keys": listed}).to_string());
    let node = start(&provider.url, QUICK_REFRESH);
    log_in(&node, &key.token(json!({}))).unwrap();

    let valid = claims(json!({}));
    let unsigned = signed_part(&json!({"alg": "none"}), &valid) + ".";
    let for_hmac = signed_part(&json!({"alg": "HS256", "kid": "shared"}), &valid);
    let mac = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"secret"), for_hmac.as_bytes());
    let foreign = SigningKey::generate("first");
    for (token, reason) in [
        (unsigned, "not a JWT that is signed"),
        (
            format!("{for_hmac}.{}", base64url(mac)),
            "not a JWT that is signed",
        ),
        (
            key.sign(&json!({"alg": "ES256", "crit": ["b64"], "b64": false}), &valid),
            "not a JWT that is signed",
        ),
        (
            key.sign(&json!({"alg": "ES256"}), &json!(["ann"])),
            "not a JSON object",
        ),
        ("opaque-token".to_owned(), "not a JWT that is signed"),
        (
            signed_part(&json!({"alg": "ES256", "kid": "first"}), &valid) + ".",
            "signature is wrong",
        ),
        (foreign.token(json!({})), "signature is wrong"),
        (
            foreign.sign(&json!({"alg": "ES256", "jwk": foreign.public()}), &valid),
            "does not list",
        ),
        (SigningKey::generate("second").token(json!({})), "does not list"),
        (for_encryption.token(json!({})), "does not list"),
        (for_es384.token(json!({})), "does not list"),
    ] {
        assert_refused(&node, &token, reason);
    }
}

/// Returns `key` as a JWKS document lists it. `id` must be the curve's name, if the key has a curve.
fn listed(id: &str, key: &PKey<Private>) -> Value {
    if let Ok(rsa) = key.rsa() {
        json!({"kid": id, "kty": "RSA", "n": base64url(rsa.n().to_vec()), "e": base64url(rsa.e().to_vec())})
    } else if let Ok(ec) = key.ec_key() {
        let (form, mut context) = (PointConversionForm::UNCOMPRESSED, BigNumContext::new().unwrap());
        let point = ec.public_key().to_bytes(ec.group(), form, &mut context).unwrap();
        let (x, y) = point[1..].split_at(point.len() / 2);
        json!({"kid": id, "kty": "EC", "crv": id, "x": base64url(x), "y": base64url(y)})
    } else {
        json!({"kid": id, "kty": "OKP", "crv": id, "x": base64url(key.raw_public_key().unwrap())})
    }
}

/// Returns the signature that `algorithm` gives, as RFC 7518 defines it.
fn signature(algorithm: &str, key: &PKey<Private>, text: &str) -> Vec<u8> {
    let mut signer = match MessageDigest::from_name(&format!("SHA{}", &algorithm[2..])) {
        Some(hash) => Signer::new(hash, key).unwrap(),
        None => Signer::new_without_digest(key).unwrap(),
    };
    if algorithm.starts_with("PS") {
        signer.set_rsa_padding(Padding::PKCS1_PSS).unwrap();
        signer.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH).unwrap();
    }
    let signature = signer.sign_oneshot_to_vec(text.as_bytes()).unwrap();
    if key.id() != Id::EC {
        return signature;
    }
    let numbers = EcdsaSig::from_der(&signature).unwrap();
    let padded =
        [numbers.r(), numbers.s()].map(|number| number.to_vec_padded(key.bits().div_ceil(8) as i32).unwrap());
    padded.concat()
}

#[test]
fn every_algorithm_works_with_its_own_kind_of_key_and_no_weak_key_does() {
    let rsa = |bits| PKey::from_rsa(Rsa::generate(bits).unwrap()).unwrap();
    let keys = [
        ("RSA", rsa(2048), "RS256 RS384 RS512 PS256 PS384 PS512"),
        ("P-256", PKey::ec_gen("P-256").unwrap(), "ES256"),
        ("P-384", PKey::ec_gen("P-384").unwrap(), "ES384"),
        ("P-521", PKey::ec_gen("P-521").unwrap(), "ES512"),
        ("Ed25519", PKey::generate_ed25519().unwrap(), "EdDSA"),
        ("Ed448", PKey::generate_ed448().unwrap(), "EdDSA"),
    ];
    let short = rsa(1024);
    let mut all = Vec::from_iter(keys.iter().map(|(id, key, _)| listed(id, key)));
    let mut exponent_1 = listed("exponent 1", &keys[0].1);
    exponent_1["e"] = base64url([1]).into();
    all.extend([listed("short", &short), exponent_1]);
    let provider = MockProvider::start();
    provider.serve(&json!({"keys": all}).to_string());
    let node = start(&provider.url, QUICK_REFRESH);
    wait_for_metric(&node, KEYS, 6);

    // The token is always signed for `ann`, and claims to be for `user`.
    let token = |algorithm: &str, id: &str, key: &PKey<Private>, user: &str| {
        let header = json!({"alg": algorithm, "kid": id});
        let [signed, sent] =
            ["ann", user].map(|sub| signed_part(&header, &claims(json!({"sub": sub, "exp": 1e11}))));
        format!("{sent}.{}", base64url(signature(algorithm, key, &signed)))
    };
    for (id, key, algorithms) in &keys {
        for algorithm in algorithms.split(' ') {
            log_in(&node, &token(algorithm, id, key, "ann")).expect(algorithm);
            assert_refused(&node, &token(algorithm, id, key, "admin"), "signature is wrong");
        }
    }
    assert_refused(&node, &token("RS256", "short", &short, "ann"), "does not list");
    assert_refused(
        &node,
        &token("ES512", "P-256", &keys[1].1, "ann"),
        "does not list",
    );
}

#[test]
fn a_message_may_have_extensions_and_may_name_only_its_tokens_user() {
    let (node, _provider, key) = start_with_key("");
    let token = key.token(json!({"sub": "a,n=n"}));
    let send = |message: &str| {
        let mut connection = node.connect_without_login();
        connection.send_bearer_message(&message.replace("TOKEN", &token).replace('^', "\x01"));
        connection.finish_bearer_login()
    };
    send("n,a=a=2Cn=3Dn,^host=h^auth=bearer  TOKEN^trace=a b^^").unwrap();
    assert!(
        send("n,a=admin,^auth=Bearer TOKEN^^")
            .unwrap_err()
            .contains("authorization id")
    );
    for malformed in [
        "",
        "^",
        "n,,^^",
        "n,,^auth=Basic TOKEN^^",
        "n,,^auth=Bearer TOKEN^",
        "p=x,,^auth=Bearer TOKEN^^",
    ] {
        assert!(
            send(malformed)
                .unwrap_err()
                .contains("not an OAUTHBEARER message"),
            "{malformed}"
        );
    }
}

#[test]
fn a_client_that_does_not_acknowledge_a_refusal_gets_nothing_and_the_reason_is_logged() {
    let (node, _provider, key) = start_with_key("");
    let mut connection = node.connect_without_login();
    connection.send_bearer_message(&bearer_message(&key.token(json!({"aud": "shop"}))));
    assert_eq!(
        connection
            .receive::<SaslAuthenticateRequest>()
            .session_lifetime_ms,
        0
    );
    connection.send(1, &MetadataRequest::default(), &[]);
    connection.assert_closed("a request after a refusal");
    node.wait_for_log("expected.audience");
}

#[test]
fn a_session_lasts_as_long_as_its_token_or_the_clock_skew_or_the_limit() {
    let (node, _provider, key) =
        start_with_key("connections.max.reauth.ms=7200000\nsasl.oauthbearer.clock.skew.seconds=600");
    let lifetime_ms = |changes| log_in(&node, &key.token(changes)).unwrap();
    assert!((3_500_000..=3_600_000).contains(&lifetime_ms(json!({"nbf": in_seconds(500.0)}))));
    assert!((200_000..=300_000).contains(&lifetime_ms(json!({"exp": in_seconds(-300.0)}))));
    assert_eq!(lifetime_ms(json!({"exp": 1e300})), 7_200_000);
}

#[test]
fn a_session_and_its_long_poll_end_with_the_token_unless_the_same_user_shows_a_new_one() {
    let (node, _provider, key) = start_with_key("sasl.oauthbearer.clock.skew.seconds=0");
    let topic = node.topic(1, &[]);
    let brief = key.token(json!({"exp": in_seconds(3.0)}));
    let [mut renewing, mut switching, lapsing] = [(); 3].map(|()| {
        let mut connection = node.connect_without_login();
        connection.log_in_with_token(&brief).unwrap();
        connection
    });
    renewing.log_in_with_token(&key.token(json!({}))).unwrap();
    let refusal = switching.log_in_with_token(&key.token(json!({"sub": "bob"})));
    assert!(refusal.unwrap_err().contains("cannot change its user"));

    let mut lapsing = lapsing.for_partition(&topic, 0);
    let long_poll = FetchRequest {
        max_wait_ms: FOREVER_MS,
        min_bytes: 1,
        ..lapsing.fetch_request(0)
    };
    assert_eq!(lapsing.fetch_with(&long_poll).1, b"");
    lapsing.connection.send(1, &MetadataRequest::default(), &[]);
    lapsing.connection.assert_closed("an expired token");
    node.wait_for_log("outlasted its token");
    assert_eq!(renewing.call(&MetadataRequest::default()).brokers.len(), 1);
}

#[test]
fn a_new_key_works_at_its_first_use_and_many_logins_share_one_fetch() {
    let (node, provider, old) = start_with_key("");
    let new = SigningKey::generate("second");
    provider.serve(&jwks(&[&new]));
    let mut waiting = [(); 20].map(|()| node.connect_without_login());
    for connection in &mut waiting {
        connection.send_bearer_message(&bearer_message(&new.token(json!({}))));
    }
    for connection in &mut waiting {
        connection.finish_bearer_login().unwrap();
    }
    // A login that arrives during the second fetch causes a third.
    assert!((2..=3).contains(&provider.requests().len()));
    assert_refused(&node, &old.token(json!({})), "does not list");
}

#[test]
fn a_withdrawn_key_stops_working_at_the_next_refresh() {
    let (node, provider, key) = start_with_key(QUICK_REFRESH);
    log_in(&node, &key.token(json!({}))).unwrap();
    provider.serve(&jwks(&[]));
    node.wait_for_log("lists no usable signing key");
    wait_for_metric(&node, KEYS, 0);
    assert_refused(&node, &key.token(json!({})), "does not list");
}

#[test]
fn the_last_keys_stay_in_use_while_the_provider_fails() {
    let (node, provider, key) = start_with_key(QUICK_REFRESH);
    for (status, body, logged) in [
        ("503 Service Unavailable", jwks(&[]), "the answer was 503"),
        ("200 OK", "<html>".to_owned(), "not a JWKS document"),
        ("200 OK", jwks(&[]) + &" ".repeat(MIB), "length limit exceeded"),
        (
            "302 Found\r\nLocation: /moved",
            String::new(),
            "redirects to /moved",
        ),
    ] {
        provider.respond(status, &body);
        node.wait_for_log(logged);
        log_in(&node, &key.token(json!({}))).unwrap();
    }
    wait_for_metric(&node, PROVIDER_UP, 0);
    wait_for_metric(&node, KEYS, 1);

    // The node cannot tell whether this token is good, so it gives no refusal that would make a client give up.
    let mut connection = node.connect_without_login();
    connection.send_bearer_message(&bearer_message(&SigningKey::generate("second").token(json!({}))));
    connection.assert_closed("an unknown key during an outage");
    provider.serve(&jwks(&[&key]));
    wait_for_metric(&node, PROVIDER_UP, 1);
}

#[test]
fn a_node_starts_and_serves_while_its_provider_hangs() {
    let key = SigningKey::generate("first");
    let provider = MockProvider::start();
    let node = start(&provider.url, QUICK_REFRESH);
    let mut waiting = node.connect_without_login();
    waiting.send_bearer_message(&bearer_message(&key.token(json!({}))));
    assert_eq!(node.new_partition(&[]).produce(&batch(&["one"])), Ok(0));
    waiting.assert_no_reply_yet();
    provider.serve(&jwks(&[&key]));
    waiting.finish_bearer_login().unwrap();
}

#[test]
fn keys_come_over_https_only_from_a_trusted_server() {
    let authority = CertificateAuthority::named("provider");
    let key = SigningKey::generate("first");
    let provider = MockProvider::with_tls(&authority.issue("provider"));
    provider.serve(&jwks(&[&key]));
    let trusting = |authority: &CertificateAuthority| {
        let name = "listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config";
        start(
            &provider.url,
            &format!("{name}={MODULE} ssl.truststore.location=\"{}\";", authority.ca()),
        )
    };
    trusting(&CertificateAuthority::named("other")).wait_for_log("invalid peer certificate");
    assert_eq!(provider.requests(), [""; 0]);
    log_in(&trusting(&authority), &key.token(json!({}))).unwrap();
}

#[test]
fn keys_come_from_a_file_and_an_rsa_modulus_may_begin_with_a_zero() {
    const MODULUS: &str = "\
        AM6mKiRBmNZVsg-9CWaqFM29Xpz0daaad_6z1XjVa50Fp_F04RUfhIL_8mAM-XDoLiIrW0lzmTtozy1UPqdnMV3edjMZGoFcstRm\
        84O52gNLdUEvywO_FpnNZydW5AmHzXmZTXZ27SmyvG5cazlbgjeWvSScjnPbcog-LxVa4HAbu3eVQmN19bxqZbFbwFTXj2F5NIB1\
        wJ5Ko46WGX64lRnr6jFTQnXeuOTosIPiCG42AGX4ULPDUmTbpxv7CSoV8VvYADF75tSFks3-su20ho256Kq8XxU8RKDQsXrkBq7I\
        R0-hcYVchKZYdtB-ZnYAosGVDCeYNHXb-Qp6PoPnvGc";
    /// A token for `ann` that is signed with RS256, names no key id and expires in the year 5138.
    const TOKEN: &str = "\
        eyJhbGciOiJSUzI1NiJ9.eyJpc3MiOiJodHRwczovL2lkLmV4YW1wbGUuY29tIiwiYXVkIjoia2Fma2EiLCJzdWIiOiJhbm4iLCJ\
        leHAiOjk5OTk5OTk5OTk5fQ.JWZpK-_KUTJPAnEkO2KlDz6H7jjutqBxkQYwvNhXSBaUMWy3A7rp2Z4u2szVOkZH6kSNUMFrpSh0\
        5qm9w0L6J-lEnDZG80pil1PKYL2FJJpt5CaXpcLR-roF_gNUQCEwn-aGTjHuqSlonSnGAZR15YTsiB0TOOJJN-Z8rU9pk45LbquQ\
        oFMa1oMLIgo-TL6LRKQ6fn36XmvmTlh2HyBtyQMZpcXovin1QKqvb9OxU-ys9D7MefRerNqElXWS1hWo2RSMJGdeO8YmfnGY4yAO\
        cpI8C8yJGkkMPVarRNguCeEy0VRNoR1kavRMgRpqU-woTzAYqFmFKusVjzZj2UFEkQ";
    let dir = temp_dir();
    let path = dir.path().join("signing keys.json");
    let keys = json!({"keys": [{"kty": "RSA", "n": MODULUS, "e": "AQAB"}]});
    std::fs::write(&path, format!("\u{feff}{keys}\r\n")).unwrap();
    let node = start(
        &format!("file://{}/signing%20keys.json", dir.path().display()),
        QUICK_REFRESH,
    );
    assert_eq!(log_in(&node, TOKEN), Ok(i32::MAX.into()));

    let key = SigningKey::generate("first");
    std::fs::write(&path, jwks(&[&key])).unwrap();
    log_in(&node, &key.token(json!({}))).unwrap();
}

#[test]
fn the_settings_take_a_listeners_and_a_mechanisms_prefix_and_kafkas_classes() {
    let prefix = "listener.name.sasl_plaintext";
    let package = "org.apache.kafka.common.security.oauthbearer";
    let (node, _provider, key) = start_with_key(&format!(
        "sasl.enabled.mechanisms=OAUTHBEARER
         {prefix}.oauthbearer.sasl.server.callback.handler.class={package}.OAuthBearerValidatorCallbackHandler
         {prefix}.oauthbearer.sasl.jaas.config={MODULE} unsecuredLoginStringClaim_sub=\"unused\";
         {prefix}.sasl.oauthbearer.expected.issuer=of-listener
         {prefix}.sasl.oauthbearer.sub.claim.name=sub
         {prefix}.oauthbearer.sasl.oauthbearer.sub.claim.name=email
         sasl.oauthbearer.expected.audience=
         sasl.oauthbearer.allow.unverified.audience=true"
    ));
    assert_eq!(offered(&node), "OAUTHBEARER");
    log_in(
        &node,
        &key.token(json!({"iss": "of-listener", "email": "ann", "aud": "any"})),
    )
    .unwrap();
    assert_refused(&node, &key.token(json!({"email": "ann"})), "expected.issuer");
    assert_refused(&node, &key.token(json!({"iss": "of-listener"})), "no user name");
}

#[test]
fn settings_that_would_leave_tokens_unchecked_stop_the_start() {
    let provider = MockProvider::start();
    let url = "sasl.oauthbearer.jwks.endpoint.url";
    for (lines, cause) in [
        (
            "sasl.oauthbearer.expected.issuer=".to_owned(),
            "needs sasl.oauthbearer.expected.issuer",
        ),
        (
            "sasl.oauthbearer.expected.audience=,".to_owned(),
            "needs sasl.oauthbearer.expected.audience",
        ),
        (
            format!("sasl.enabled.mechanisms=OAUTHBEARER\n{url}="),
            "unsigned tokens are never accepted",
        ),
        (format!("{url}=127.0.0.1/keys"), "expected a URL"),
        (format!("{url}=file:///no/such/keys.json"), "/no/such/keys.json"),
        (
            "sasl.oauthbearer.clock.skew.seconds=soon".to_owned(),
            "clock.skew.seconds",
        ),
        (
            "sasl.oauthbearer.jwt.validator.class=com.example.Validator".to_owned(),
            "Java",
        ),
        (
            "listener.name.sasl_plaintext.oauthbearer.sasl.server.callback.handler.class=com.example.Handler"
                .to_owned(),
            "Java",
        ),
    ] {
        Process::spawn(&mut serve_with_provider(temp_dir().path(), &provider.url, &lines))
            .assert_fails_with(&[cause]);
    }
}

/// Runs `raudal topic list` on the SASL listener, with one more flag that names a file with `contents`.
fn list_topics(node: &Node, flag: &str, contents: &str) -> Process {
    let path = node.dir().join("client-file");
    std::fs::write(&path, contents).unwrap();
    let bootstrap = format!("127.0.0.1:{}", node.port_of("SASL_PLAINTEXT"));
    Process::spawn(
        raudal()
            .args(["topic", "list", "--bootstrap", &bootstrap, flag])
            .arg(path),
    )
}

#[test]
fn a_command_logs_in_with_a_token_in_a_file() {
    let (node, _provider, key) = start_with_key("");
    let topic = node.topic(1, &[]);
    let list = |contents: &str| list_topics(&node, "--sasl-token-file", contents);
    assert!(
        list(&format!("\u{feff}{} \r\n", key.token(json!({}))))
            .assert_succeeds()
            .contains(&topic.name)
    );
    list(&key.token(json!({"exp": 1}))).assert_fails_with(&["refused the token", "has expired"]);
    list("Bearer abc").assert_fails_with(&["client-file", "as one word"]);
}

#[test]
fn a_command_gets_its_token_with_the_client_credentials_in_javas_or_librdkafkas_file() {
    let (node, _provider, key) = start_with_key("");
    let topic = node.topic(1, &[]);
    let endpoint = MockProvider::start();
    endpoint.serve(&json!({"access_token": key.token(json!({})), "expires_in": 3600}).to_string());
    let list = |lines: &str| {
        let usual = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER";
        let file = format!(
            "{usual}\nsasl.oauthbearer.token.endpoint.url={}\n{lines}",
            endpoint.url
        );
        list_topics(&node, "--command-config", &file)
    };
    let in_jaas = format!(
        "sasl.login.callback.handler.class=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler
         sasl.jaas.config={MODULE} clientId='shop' clientSecret='s:+' scope='read a&b';"
    );
    let for_java = "sasl.oauthbearer.client.credentials.client.id=shop
         sasl.oauthbearer.client.credentials.client.secret=s:+
         sasl.oauthbearer.scope=read a&b";
    let for_librdkafka = "sasl.oauthbearer.method=oidc
         sasl.oauthbearer.client.id=shop
         sasl.oauthbearer.client.secret=s:+
         sasl.oauthbearer.scope=read a&b";
    for (earlier_requests, lines) in [&in_jaas, for_java, for_librdkafka].into_iter().enumerate() {
        assert!(list(lines).assert_succeeds().contains(&topic.name));
        let [request] = &endpoint.requests()[earlier_requests..] else {
            panic!("a command needs one token");
        };
        // The header has `shop:s:+` in base 64.
        assert!(
            request.starts_with("POST /oidc") && request.contains("Basic c2hvcDpzOis=\r\n"),
            "{request}"
        );
        assert!(
            request.ends_with("\r\ngrant_type=client_credentials&scope=read+a%26b"),
            "{request}"
        );
    }
    list("").assert_fails_with(&["client.secret"]);
    endpoint.respond("401 Unauthorized", "");
    list(for_java).assert_fails_with(&["cannot get a token", "401"]);
}
