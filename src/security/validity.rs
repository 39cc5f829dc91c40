//! The time in which clients accept a certificate.

use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

impl Validity {
    /// Of the first certificate, and of the one that has signed it if that is in the chain. Those further up do not
    /// count, since a client may trust a newer root and never look at them. `None` if the dates cannot be read.
    pub fn of_chain(chain: &[CertificateDer<'_>]) -> Option<Self> {
        let own = Certificate::from_der(chain.first()?).ok()?;
        let issuers = chain[1..].iter().filter_map(|other| Certificate::from_der(other).ok());
        let issuer = issuers
            .filter(|other| other.tbs_certificate().subject() == own.tbs_certificate().issuer())
            .map(|issuer| Self::of(&issuer))
            .max_by_key(|issuer| issuer.not_after);
        let (own, issuer) = (Self::of(&own), issuer.unwrap_or(Self::of(&own)));
        Some(Self {
            not_before: own.not_before.max(issuer.not_before),
            not_after: own.not_after.min(issuer.not_after),
        })
    }

    fn of(certificate: &Certificate) -> Self {
        let timestamp = |time: Time| {
            Timestamp::from_second(time.to_unix_duration().as_secs() as i64).unwrap_or(Timestamp::MAX)
        };
        let validity = certificate.tbs_certificate().validity();
        Self { not_before: timestamp(validity.not_before), not_after: timestamp(validity.not_after) }
    }

    /// The error completes a sentence about the certificate.
    pub fn check(self, now: Timestamp) -> Result<(), String> {
        if now > self.not_after {
            Err(format!("expired at {}", self.not_after))
        } else if now < self.not_before {
            Err(format!("is not valid before {}", self.not_before))
        } else {
            Ok(())
        }
    }
}
