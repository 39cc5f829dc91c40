//! SASL SCRAM (RFC 5802): the salted hashes that are stored in place of a password, and the exchange in which a client
//! proves that it knows the password.
//!
//! As in Kafka, names and passwords are not normalised with SASLprep, and there is no channel binding.

mod exchange;
#[cfg(test)]
mod tests;

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

pub use self::exchange::{ClientExchange, ClientFirst, ScramError, ServerExchange, ServerProof};
use crate::protocol::wire::{Secret, structs};
use crate::security::coded::coded;

/// The iteration counts that are accepted, which are the same as in Kafka. The upper end bounds the work that one login
/// can cause on either side.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;

coded!(Mechanism, "SCRAM mechanism" {
    Sha256 = 1 "SCRAM-SHA-256",
    Sha512 = 2 "SCRAM-SHA-512",
});

impl Mechanism {
    /// Returns the size of the mechanism's hashes, keys and proofs.
    pub fn hash_bytes(self) -> usize {
        self.hmac().digest_algorithm().output_len()
    }

    /// Computes RFC 5802's `SaltedPassword` with PBKDF2. This takes milliseconds by design, so it must not run on a
    /// shard.
    pub fn salted_password(self, password: &[u8], salt: &[u8], iterations: u32) -> Vec<u8> {
        let algorithm = match self {
            Self::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
            Self::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
        };
        let iterations = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        let mut salted = vec![0; self.hash_bytes()];
        pbkdf2::derive(algorithm, iterations, salt, password, &mut salted);
        salted
    }

    fn hmac(self) -> hmac::Algorithm {
        match self {
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha512 => hmac::HMAC_SHA512,
        }
    }

    fn sign(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.hmac(), key), message)
            .as_ref()
            .to_vec()
    }

    fn hash(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.hmac().digest_algorithm(), bytes)
            .as_ref()
            .to_vec()
    }

    fn client_key(self, salted_password: &[u8]) -> Vec<u8> {
        self.sign(salted_password, b"Client Key")
    }
}

structs! {
    /// The values that a server stores for a user. They suffice to check a password, but not to log in as the user.
    Credential { salt: Secret, iterations: u32, stored_key: Secret, server_key: Secret }
}

impl Credential {
    /// Derives the credential for a password. This is as slow as [`Mechanism::salted_password`].
    pub fn from_password(mechanism: Mechanism, password: &[u8], salt: &[u8], iterations: u32) -> Self {
        Self::from_salted(
            mechanism,
            &mechanism.salted_password(password, salt, iterations),
            salt,
            iterations,
        )
    }

    /// Derives the credential from a password that has already been salted, as in AlterUserScramCredentials.
    pub fn from_salted(mechanism: Mechanism, salted_password: &[u8], salt: &[u8], iterations: u32) -> Self {
        Self {
            salt: Secret(salt.to_vec()),
            iterations,
            stored_key: Secret(mechanism.hash(&mechanism.client_key(salted_password))),
            server_key: Secret(mechanism.sign(salted_password, b"Server Key")),
        }
    }

    /// Returns whether `password` is the one behind this credential. This is as slow as [`Mechanism::salted_password`],
    /// and takes the same time for either answer.
    pub fn matches_password(&self, mechanism: Mechanism, password: &[u8]) -> bool {
        let offered = Self::from_password(mechanism, password, &self.salt.0, self.iterations);
        constant_time_eq(&offered.stored_key.0, &self.stored_key.0)
    }
}

/// Compares in constant time, so that the time taken does not reveal how many bytes matched.
fn constant_time_eq(a: &[u8], b: &[u8]) -> bool {
    a.ct_eq(b).into()
}
