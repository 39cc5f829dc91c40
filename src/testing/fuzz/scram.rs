//! The messages of a SCRAM login, to the server and to the client. The first byte says whose they are.

use std::sync::LazyLock;

use super::{CUT, parts};
use crate::security::sasl::scram::{
    ClientExchange, ClientFirst, Credential, Mechanism, ScramError, ServerExchange,
};

const MECHANISMS: [Mechanism; 2] = [Mechanism::Sha256, Mechanism::Sha512];
const PASSWORD: &[u8] = b"pencil";
const TO_CLIENT: u8 = 2;

static CREDENTIALS: LazyLock<[Credential; 2]> = LazyLock::new(|| {
    MECHANISMS.map(|mechanism| Credential::from_password(mechanism, PASSWORD, b"salt", 4096))
});
/// For each mechanism, the four messages of a login.
static LOGINS: LazyLock<[[Vec<u8>; 4]; 2]> = LazyLock::new(|| {
    [0, 1].map(|place| {
        let (client, first) = client(place);
        let (server, challenge) = server(place, &first).expect("it is our own");
        let (_, answer) = client.answer(PASSWORD, &challenge).expect("it is our own");
        let signature = server.finish(&answer).expect("the password is right");
        [first, answer, challenge, signature]
    })
});

fn client(place: usize) -> (ClientExchange, Vec<u8>) {
    ClientExchange::begin(MECHANISMS[place], "a=n,n", "mine")
}

fn server(place: usize, first: &[u8]) -> Result<(ServerExchange, Vec<u8>), ScramError> {
    let first = ClientFirst::parse(first)?;
    Ok(ServerExchange::begin(MECHANISMS[place], first, CREDENTIALS[place].clone(), "yours"))
}

pub fn run(input: &[u8]) -> bool {
    let Some((&choice, messages)) = input.split_first() else { return false };
    let place = usize::from(choice & 1);
    let mut messages = parts(messages);
    let first = messages.next().unwrap_or_default();
    let last = messages.next().unwrap_or_default();
    let (outcome, genuine) = if choice & TO_CLIENT == 0 {
        (server(place, first).and_then(|(server, _)| server.finish(last)).map(drop), &LOGINS[place][1])
    } else {
        (client(place).0.answer(PASSWORD, first).and_then(|(proof, _)| proof.verify(last)), &LOGINS[place][3])
    };
    assert!(outcome.is_err() || last.starts_with(genuine), "a proof was forged");
    outcome.is_ok()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let sides = (0..)
        .zip(&*LOGINS)
        .flat_map(|(place, login)| [(place, &login[..2]), (place | TO_CLIENT, &login[2..])]);
    sides.map(|(choice, messages)| [vec![choice], messages.join(CUT)].concat()).collect()
}
