//! Makes up credentials for users who do not exist, so that a client cannot find out which user names are real.
//!
//! A SCRAM challenge reveals a salt and an iteration count before the client has proved anything. So the decoy for an
//! unknown name imitates one real user: it has that user's iteration count, and a salt of the same format.

use ring::hmac;

use super::sasl::scram::{Credential, Mechanism};
use crate::protocol::wire::Secret;

/// The size of a key from which decoys are derived.
pub const KEY_BYTES: usize = 32;
pub const DEFAULT_ITERATIONS: u32 = 4096;
const DEFAULT_SALT_BYTES: usize = 32;
/// Kafka's tools make a salt by writing a random 130-bit number in base 36, which gives at most this many digits.
const MAX_KAFKA_SALT_DIGITS: usize = 26;

/// A real user that a decoy may imitate.
pub struct RealUser<'a> {
    pub name: &'a str,
    pub credential: &'a Credential,
    /// The key from which the decoy's salt is derived. It is `Users::decoy_key` for a user in the metadata, and
    /// `Policy::run_key` for the bootstrap user, so that it lasts as long as the real user's salt does and is shared by
    /// the same nodes. Otherwise a client could spot a decoy by comparing salts across nodes or restarts.
    pub key: &'a [u8],
}

/// Returns a credential that no password matches, for the unknown user `name`. `key` must be secret. It should be the
/// same on every node, or a client can spot a decoy by comparing the challenges of two nodes.
pub fn decoy<'a>(
    key: &[u8],
    name: &str,
    mechanism: Mechanism,
    real_users: impl Iterator<Item = RealUser<'a>>,
) -> Credential {
    // The user to imitate is the one with the highest `score` for a 64-bit seed derived from `name` (rendezvous
    // hashing). So adding or deleting a user changes only the decoys that imitate that user.
    let seed = derive(key, "model", name, 8)
        .into_iter()
        .fold(0, |seed, byte| seed << 8 | u64::from(byte));
    let imitated = real_users.max_by_key(|user| score(seed, user.name));
    let (salt, iterations) = match imitated {
        Some(RealUser { credential, key, .. }) if is_from_kafka(&credential.salt.0) => (
            kafka_salt(derive(key, mechanism.name(), name, 17)),
            credential.iterations,
        ),
        Some(RealUser { credential, key, .. }) => (
            derive(key, mechanism.name(), name, credential.salt.0.len()),
            credential.iterations,
        ),
        None => (salt(key, name, mechanism), DEFAULT_ITERATIONS),
    };
    Credential {
        salt: Secret(salt),
        iterations,
        ..Credential::default()
    }
}

/// Derives a salt that looks like the random ones that `raudal user` generates.
pub fn salt(key: &[u8], name: &str, mechanism: Mechanism) -> Vec<u8> {
    derive(key, mechanism.name(), name, DEFAULT_SALT_BYTES)
}

/// Derives `len` pseudorandom bytes, which are always the same for the same arguments.
fn derive(key: &[u8], purpose: &str, name: &str, len: usize) -> Vec<u8> {
    let key = hmac::Key::new(hmac::HMAC_SHA256, key);
    let block = |index: u32| {
        hmac::sign(&key, format!("{index} {purpose} {name}").as_bytes())
            .as_ref()
            .to_vec()
    };
    (0..).flat_map(block).take(len).collect()
}

/// Returns the rendezvous score of the real user `name`. The constants only scramble the bits, and have no other
/// meaning. This runs on a shard for each of up to [`MAX_USERS`](super::users::MAX_USERS) users, so it uses a fast hash
/// and not a cryptographic one.
fn score(seed: u64, name: &str) -> u64 {
    let mix = |state: u64, byte| {
        (state ^ u64::from(byte))
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
    };
    fastrand::Rng::with_seed(name.bytes().fold(seed, mix)).u64(..)
}

/// Returns whether a salt looks as if one of Kafka's tools had generated it. A small random number has fewer digits, so
/// up to five may be missing. Only about one such salt in a hundred million is shorter still.
fn is_from_kafka(salt: &[u8]) -> bool {
    (MAX_KAFKA_SALT_DIGITS - 5..=MAX_KAFKA_SALT_DIGITS).contains(&salt.len())
        && salt
            .iter()
            .all(|byte| byte.is_ascii_digit() || byte.is_ascii_lowercase())
}

/// Writes the low 130 bits of a big-endian number of 17 bytes in base 36.
fn kafka_salt(mut number: Vec<u8>) -> Vec<u8> {
    number[0] &= 0b11;
    let mut digits = Vec::new();
    while number.iter().any(|&byte| byte != 0) {
        let mut remainder = 0;
        for byte in &mut number {
            let dividend = remainder << 8 | usize::from(*byte);
            *byte = (dividend / 36) as u8;
            remainder = dividend % 36;
        }
        digits.insert(0, b"0123456789abcdefghijklmnopqrstuvwxyz"[remainder]);
    }
    digits
}

#[cfg(test)]
mod tests {
    use super::*;

    fn credential(salt: &[u8], iterations: u32) -> Credential {
        Credential {
            salt: Secret(salt.into()),
            iterations,
            ..Credential::default()
        }
    }

    fn decoys(key: &[u8], users: &[(&str, Credential)]) -> Vec<Credential> {
        let real_users = || {
            users.iter().map(|(name, credential)| RealUser {
                name,
                credential,
                key,
            })
        };
        (0..300)
            .map(|number| decoy(key, &format!("guess{number}"), Mechanism::Sha256, real_users()))
            .collect()
    }

    #[test]
    fn decoys_come_in_each_kind_that_the_users_do_and_a_new_user_changes_only_its_share() {
        let users = [
            ("a", credential(b"1xk2m9q0z7c4v8b3n6l5j1h2g0", 8192)),
            ("b", credential(&[0xff; 64], 4096)),
            ("c", credential(&[0xff; 32], 16384)),
        ];
        let before = decoys(b"key", &users[..2]);
        let after = decoys(b"key", &users);
        for (_, real) in &users {
            let alike = after.iter().filter(|decoy| decoy.iterations == real.iterations);
            assert!((70..130).contains(&alike.clone().count()));
            for Credential { salt, .. } in alike {
                assert_eq!(is_from_kafka(&salt.0), is_from_kafka(&real.salt.0));
                assert!(is_from_kafka(&salt.0) || salt.0.len() == real.salt.0.len());
            }
        }
        assert!(
            before
                .iter()
                .zip(&after)
                .all(|(old, new)| old == new || new.iterations == 16384)
        );
        assert!(
            after
                .iter()
                .zip(decoys(b"other key", &users))
                .all(|(one, other)| one.salt != other.salt)
        );
    }

    #[test]
    fn the_largest_salt_of_kafkas_kind_is_two_to_the_130th_less_one() {
        assert_eq!(kafka_salt(vec![0xff; 17]), b"1omfro7zwmumr3umxudzyj6scf");
    }
}
