//! The period in which clients accept a certificate.

use jiff::Timestamp;
use openssl::asn1::{Asn1Time, Asn1TimeRef};
use openssl::x509::X509;
use rustls::pki_types::CertificateDer;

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
        let own = X509::from_der(chain.first()?).ok()?;
        let issuers = chain[1..].iter().filter_map(|other| X509::from_der(other).ok());
        let issuer = issuers
            .filter(|other| {
                other
                    .subject_name()
                    .try_cmp(own.issuer_name())
                    .is_ok_and(|order| order.is_eq())
            })
            .filter_map(|issuer| Self::of(&issuer))
            .max_by_key(|issuer| issuer.not_after);
        let own = Self::of(&own)?;
        let issuer = issuer.unwrap_or(own);
        Some(Self {
            not_before: own.not_before.max(issuer.not_before),
            not_after: own.not_after.min(issuer.not_after),
        })
    }

    fn of(certificate: &X509) -> Option<Self> {
        let timestamp = |time: &Asn1TimeRef| {
            let since_1970 = Asn1Time::from_unix(0).ok()?.diff(time).ok()?;
            let seconds = i64::from(since_1970.days) * 86_400 + i64::from(since_1970.secs);
            Some(Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX))
        };
        Some(Self {
            not_before: timestamp(certificate.not_before())?,
            not_after: timestamp(certificate.not_after())?,
        })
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
