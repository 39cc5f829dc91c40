//! The period in which clients accept a certificate.

use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::time::Time;

/// Says why a certificate is not valid now. The text continues a sentence whose subject is the certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ValidityError {
    #[error("expired at {0}")]
    Expired(Timestamp),
    #[error("is not valid before {0}")]
    NotYetValid(Timestamp),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

impl Validity {
    /// Returns the period in which both the first certificate and its issuer are valid, if the issuer is in the chain.
    /// Certificates further up do not count, because a client may trust a newer root and never look at them. Returns
    /// `None` if the first certificate cannot be parsed.
    pub fn of_chain(chain: &[CertificateDer<'_>]) -> Option<Self> {
        let own = Certificate::from_der(chain.first()?).ok()?;
        let issuers = chain[1..]
            .iter()
            .filter_map(|other| Certificate::from_der(other).ok());
        let issuer = issuers
            .filter(|other| other.tbs_certificate().subject() == own.tbs_certificate().issuer())
            .map(|issuer| Self::of(&issuer))
            .max_by_key(|issuer| issuer.not_after);
        let own = Self::of(&own);
        let issuer = issuer.unwrap_or(own);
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
        Self {
            not_before: timestamp(validity.not_before),
            not_after: timestamp(validity.not_after),
        }
    }

    /// Returns why the certificate is not valid at `now`, or `None` if it is valid.
    pub fn violation(self, now: Timestamp) -> Option<ValidityError> {
        if now > self.not_after {
            Some(ValidityError::Expired(self.not_after))
        } else if now < self.not_before {
            Some(ValidityError::NotYetValid(self.not_before))
        } else {
            None
        }
    }
}
