//! The value of `--rate`, and the judgement of whether a run held it.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use crate::config::units::size;
use crate::protocol::batch::Header;

/// A run misses its rate if it ends further behind its schedule than this share of its duration.
const TOLERATED_SHARE: f64 = 0.02;
/// A short run may end this far behind, because one slow response at its very end says nothing about its rate.
const TOLERATED_S: f64 = 0.1;

/// How much all producers together send each second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    Records(u64),
    /// The bytes of whole batches, as they are on the wire.
    Bytes(u64),
}

impl Rate {
    /// Returns the records per second, if they are sent in batches like `batch`.
    pub fn records_per_s(self, batch: &Header) -> f64 {
        match self {
            Self::Records(records) => records as f64,
            Self::Bytes(bytes) => bytes as f64 * f64::from(batch.record_count) / batch.size_bytes as f64,
        }
    }

    /// Returns the number of records or of bytes.
    pub fn amount(self) -> u64 {
        let (Self::Records(amount) | Self::Bytes(amount)) = self;
        amount
    }

    /// Returns another rate in the same unit.
    pub fn with_amount(self, amount: u64) -> Self {
        match self {
            Self::Records(_) => Self::Records(amount),
            Self::Bytes(_) => Self::Bytes(amount),
        }
    }
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let amount = text.strip_suffix("/s").unwrap_or(text);
        let rate = if amount.ends_with(['B', 'b']) {
            // "200Mb" may well mean megabits, and guessing wrong would be off by a factor of eight.
            if amount.ends_with('b') && amount.contains(char::is_uppercase) {
                return Err("a rate counts bytes and not bits, so write its unit with a capital B");
            }
            size(amount).ok().map(|bytes| Self::Bytes(bytes as u64))
        } else {
            amount.parse().ok().map(Self::Records)
        };
        rate.filter(|rate| rate.amount() > 0)
            .ok_or("expected records per second such as 50000, or bytes per second such as 200MB")
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match *self {
            Self::Records(records) => format!("{records} records/s"),
            Self::Bytes(bytes) if bytes >= 1_000_000 => format!("{} MB/s", bytes as f64 / 1e6),
            Self::Bytes(bytes) => format!("{} KB/s", bytes as f64 / 1e3),
        })
    }
}

impl Serialize for Rate {
    /// Writes the rate in a form that `--rate` accepts.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Records(records) => serializer.collect_str(records),
            Self::Bytes(bytes) => serializer.collect_str(&format_args!("{bytes}B")),
        }
    }
}

/// The load that a run with `--rate` offers.
#[derive(Clone, Copy)]
pub struct OfferedLoad {
    pub records_per_s: f64,
    /// The records in one request of each thread. Whole requests are sent, so a run can be this far from its rate.
    pub step_records: u64,
}

/// Whether a run kept up with its `--rate`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct RateOutcome {
    pub offered_records_per_s: f64,
    /// The rate of the producers or of the average group of consumers, whichever is lower.
    pub reached_records_per_s: f64,
    pub held: bool,
}

impl OfferedLoad {
    /// Judges a run that moved `records` in `duration_s`. `is_cut_short` means that it ended with records unsent or
    /// unread.
    pub fn judge(self, records: u64, duration_s: f64, is_cut_short: bool) -> RateOutcome {
        let behind_s = duration_s - (records + self.step_records) as f64 / self.records_per_s;
        RateOutcome {
            offered_records_per_s: self.records_per_s,
            reached_records_per_s: records as f64 / duration_s,
            held: !is_cut_short && behind_s <= TOLERATED_S.max(TOLERATED_SHARE * duration_s),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_number_counts_records_and_a_unit_counts_bytes() {
        let rates = ["5000", "5000/s", "200MB", "200 MB/s", "200mb", "1.5KiB", "900B"].map(str::parse);
        let expected = [
            Rate::Records(5000),
            Rate::Records(5000),
            Rate::Bytes(200_000_000),
            Rate::Bytes(200_000_000),
            Rate::Bytes(200_000_000),
            Rate::Bytes(1536),
            Rate::Bytes(900),
        ];
        assert_eq!(rates, expected.map(Ok));
        for bad in ["", "0", "0MB", "-5", "1.5", "200M", "200Mb/s", "200Mbps", "5/min"] {
            assert!(bad.parse::<Rate>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_run_holds_its_rate_only_if_it_ends_close_to_its_schedule() {
        let held = |records_per_s, records, duration_s| {
            let offered = OfferedLoad {
                records_per_s,
                step_records: 16,
            };
            assert!(!offered.judge(records, duration_s, true).held);
            offered.judge(records, duration_s, false).held
        };
        assert!(held(200_000.0, 1_970_000, 10.0));
        assert!(!held(200_000.0, 1_950_000, 10.0));
        assert!(!held(200_000.0, 652_300, 10.0));
        // At 10 records a second, a request of 16 is due every 1.6 s, so two seconds may see only one.
        assert!(held(10.0, 16, 2.0));
    }
}
