//! Tests of SCRAM against the example in RFC 7677, and against clients and servers that deviate from the RFC.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::Mechanism::{Sha256, Sha512};
use super::*;

const CLIENT_NONCE: &str = "rOprNGfwEbeRWgbNEkqO";
const SERVER_NONCE: &str = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
const SALT: &str = "W22ZaJ0SNY7soEsUEjb6gQ==";
const CLIENT_FIRST: &str = "n,,n=user,r=rOprNGfwEbeRWgbNEkqO";
const SERVER_FIRST: &str =
    "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";
const CLIENT_FINAL: &str = "c=biws,r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,\
                            p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";
const SERVER_FINAL: &str = "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=";

fn credential(mechanism: Mechanism) -> Credential {
    Credential::from_password(mechanism, b"pencil", &BASE64.decode(SALT).unwrap(), 4096)
}

fn server(credential: &Credential) -> (ServerExchange, Vec<u8>) {
    let first = ClientFirst::parse(CLIENT_FIRST.as_bytes()).unwrap();
    ServerExchange::begin(Sha256, first, credential.clone(), SERVER_NONCE)
}

fn client(server_first: &str) -> Result<(ServerProof, Vec<u8>), ScramError> {
    ClientExchange::begin(Sha256, "user", CLIENT_NONCE)
        .0
        .answer(b"pencil", server_first.as_bytes())
}

#[test]
fn both_sides_follow_the_example_of_rfc_7677() {
    let (exchange, challenge) = server(&credential(Sha256));
    assert_eq!(challenge, SERVER_FIRST.as_bytes());
    assert_eq!(
        exchange.finish(CLIENT_FINAL.as_bytes()).unwrap(),
        SERVER_FINAL.as_bytes()
    );

    assert_eq!(
        ClientExchange::begin(Sha256, "user", CLIENT_NONCE).1,
        CLIENT_FIRST.as_bytes()
    );
    let (proof, answer) = client(SERVER_FIRST).unwrap();
    assert_eq!(answer, CLIENT_FINAL.as_bytes());
    assert_eq!(proof.verify(SERVER_FINAL.as_bytes()), Ok(()));
}

#[test]
fn only_the_right_password_logs_in_with_either_mechanism() {
    for mechanism in [Sha256, Sha512] {
        let credential = credential(mechanism);
        for (password, expected) in [("pencil", Ok(())), ("pencik", Err(ScramError::WrongPassword))] {
            assert_eq!(
                credential.matches_password(mechanism, password.as_bytes()),
                expected.is_ok()
            );
            let (client, first) = ClientExchange::begin(mechanism, "a=2C,ñ", "abc");
            let first = ClientFirst::parse(&first).unwrap();
            assert_eq!(first.user, "a=2C,ñ");
            let (server, challenge) = ServerExchange::begin(mechanism, first, credential.clone(), "xyz");
            let (proof, answer) = client.answer(password.as_bytes(), &challenge).unwrap();
            assert_eq!(
                server.finish(&answer).and_then(|last| proof.verify(&last)),
                expected
            );
        }
    }
}

#[test]
fn a_first_message_may_name_only_its_own_user_and_no_token() {
    let parse = |message: &str| ClientFirst::parse(message.as_bytes()).map(|first| first.user);
    for good in [
        "n,a=bo,n=bo,r=x",
        "y,,n=bo,r=x",
        "n,,n=bo,r=x,tokenauth=false,other=a=b",
    ] {
        assert_eq!(parse(good).as_deref(), Ok("bo"), "{good}");
    }
    assert_eq!(parse("n,a=admin,n=bo,r=x"), Err(ScramError::OtherIdentity));
    assert_eq!(
        parse("n,,n=bo,r=x,tokenauth=TRUE"),
        Err(ScramError::DelegationToken)
    );
    assert_eq!(parse("p=tls-unique,,n=bo,r=x"), Err(ScramError::ChannelBinding));
    let long = format!("n,,n=bo,r={}", "x".repeat(5000));
    let bad = [
        "",
        "n,,",
        "n,,n=,r=x",
        "n,,n=bo",
        "n,,n=b=o,r=x",
        "n,,n==ñ,r=x",
        "n,,n=b\0,r=x",
        "n,,n=b,r= ",
    ];
    for bad in bad
        .into_iter()
        .chain(["n,,m=x,n=bo,r=x", "n,,n=bo,r=x,", long.as_str()])
    {
        assert!(matches!(parse(bad), Err(ScramError::Malformed(_))), "{bad}");
    }
}

#[test]
fn the_nonce_must_come_back_but_old_librdkafka_may_repeat_its_half() {
    let credential = credential(Sha256);
    let client_key = Sha256.client_key(&Sha256.salted_password(b"pencil", &credential.salt.0, 4096));
    let finish = |nonce: String| {
        let signed = format!("{},{SERVER_FIRST},c=biws,r={nonce}", &CLIENT_FIRST[3..]);
        let signature = Sha256.sign(&credential.stored_key.0, signed.as_bytes());
        let proof: Vec<u8> = client_key.iter().zip(signature).map(|(a, b)| a ^ b).collect();
        let answer = format!("c=biws,r={nonce},p={}", BASE64.encode(proof));
        server(&credential).0.finish(answer.as_bytes()).map(drop)
    };
    assert_eq!(
        finish(format!("{CLIENT_NONCE}{CLIENT_NONCE}{SERVER_NONCE}")),
        Ok(())
    );
    assert_eq!(finish(format!("{CLIENT_NONCE}other")), Err(ScramError::Nonce));
    assert_eq!(
        finish(format!("other{CLIENT_NONCE}{SERVER_NONCE}")),
        Err(ScramError::Nonce)
    );
}

#[test]
fn no_shortened_or_changed_final_message_logs_in() {
    let credential = credential(Sha256);
    for at in 0..CLIENT_FINAL.len() {
        let mut changed = CLIENT_FINAL.as_bytes().to_vec();
        changed[at] ^= 1;
        assert!(server(&credential).0.finish(&changed).is_err(), "{at}");
        assert!(server(&credential).0.finish(&changed[..at]).is_err(), "{at}");
    }
}

#[test]
fn a_client_refuses_a_server_that_cheats() {
    let refusal = |from: &str, to: &str| client(&SERVER_FIRST.replace(from, to)).err();
    assert_eq!(refusal("i=4096", "i=1"), Some(ScramError::Iterations(1)));
    assert_eq!(
        refusal("i=4096", "i=4000000000"),
        Some(ScramError::Iterations(4_000_000_000))
    );
    assert_eq!(refusal("r=rOpr", "r=xOpr"), Some(ScramError::Nonce));
    assert_eq!(refusal(SERVER_NONCE, ""), Some(ScramError::Nonce));
    let forged = SERVER_FINAL.replace("6rri", "7rri");
    assert_eq!(
        client(SERVER_FIRST).unwrap().0.verify(forged.as_bytes()),
        Err(ScramError::ServerSignature)
    );
}

#[test]
fn a_credential_prints_no_key() {
    assert_eq!(
        format!("{:?}", credential(Sha256)),
        "Credential { salt: <secret>, iterations: 4096, stored_key: <secret>, server_key: <secret> }"
    );
}
