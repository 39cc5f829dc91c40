//! Fuzzes both sides of a SCRAM authentication. An input is a byte of flags followed by two messages. Bit 0 selects the
//! mechanism, and bit 1 says whether the messages go to the client or to the server.

use std::sync::LazyLock;

use super::{SEPARATOR, parts};
use crate::security::sasl::scram::{
    ClientExchange, ClientFirst, Credential, Mechanism, ScramError, ServerExchange,
};

const MECHANISMS: [Mechanism; 2] = [Mechanism::Sha256, Mechanism::Sha512];
const PASSWORD: &[u8] = b"pencil";
const TO_CLIENT: u8 = 2;

static CREDENTIALS: LazyLock<[Credential; 2]> = LazyLock::new(|| {
    MECHANISMS.map(|mechanism| Credential::from_password(mechanism, PASSWORD, b"salt", 4096))
});

/// The messages of a successful authentication, named as in RFC 5802.
struct Login {
    client_first: Vec<u8>,
    server_first: Vec<u8>,
    client_final: Vec<u8>,
    server_final: Vec<u8>,
}

/// A successful authentication for each of the [`MECHANISMS`].
static LOGINS: LazyLock<[Login; 2]> = LazyLock::new(|| {
    [0, 1].map(|index| {
        let (client, client_first) = client(index);
        let (server, server_first) = server(index, &client_first).expect("it is our own");
        let (_, client_final) = client.answer(PASSWORD, &server_first).expect("it is our own");
        let server_final = server.finish(&client_final).expect("the password is right");
        Login {
            client_first,
            server_first,
            client_final,
            server_final,
        }
    })
});

fn client(index: usize) -> (ClientExchange, Vec<u8>) {
    ClientExchange::begin(MECHANISMS[index], "a=n,n", "mine")
}

fn server(index: usize, first: &[u8]) -> Result<(ServerExchange, Vec<u8>), ScramError> {
    let first = ClientFirst::parse(first)?;
    Ok(ServerExchange::begin(
        MECHANISMS[index],
        first,
        CREDENTIALS[index].clone(),
        "yours",
    ))
}

/// Runs one input, and checks that only the genuine final message makes the authentication succeed.
pub fn run(input: &[u8]) -> bool {
    let Some((&choice, messages)) = input.split_first() else {
        return false;
    };
    let index = usize::from(choice & 1);
    let mut messages = parts(messages);
    let first = messages.next().unwrap_or_default();
    let last = messages.next().unwrap_or_default();
    let login = &LOGINS[index];
    let is_for_server = choice & TO_CLIENT == 0;
    let outcome = if is_for_server {
        server(index, first)
            .and_then(|(server, _)| server.finish(last))
            .map(drop)
    } else {
        let (client, _) = client(index);
        client
            .answer(PASSWORD, first)
            .and_then(|(proof, _)| proof.verify(last))
    };
    let genuine = if is_for_server {
        &login.client_final
    } else {
        &login.server_final
    };
    assert!(
        outcome.is_err() || last.starts_with(genuine),
        "a proof was forged"
    );
    outcome.is_ok()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let input = |choice: u8, first: &[u8], last: &[u8]| [&[choice][..], first, SEPARATOR, last].concat();
    let mut seeds = Vec::new();
    for (index, login) in (0..).zip(&*LOGINS) {
        seeds.push(input(index, &login.client_first, &login.client_final));
        seeds.push(input(index | TO_CLIENT, &login.server_first, &login.server_final));
    }
    seeds
}
