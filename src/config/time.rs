//! Parses a point in time as people type it, and prints what was understood.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil;
use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;

use super::units;

const EXPECTED: &str = "expected a time such as 1h (ago), 2026-01-31, '2026-01-31 09:00', 2026-01-31T09:00:00Z, \
                        @SECONDS or milliseconds since 1970";

/// The value of a flag such as `--since`, or of a field of the dashboard.
#[derive(Clone, Debug)]
pub struct Time {
    timestamp: Timestamp,
    /// The zone in which the time was read, and in which it is printed.
    zone: TimeZone,
    /// Whether the text's meaning depended on this host's clock or time zone.
    pub depends_on_host: bool,
}

impl Time {
    /// Returns the milliseconds since 1970. An earlier time gives 0, because ListOffsets gives negative timestamps
    /// special meanings.
    pub fn as_ms(&self) -> i64 {
        self.timestamp.as_millisecond().max(0)
    }

    fn in_utc(timestamp: Timestamp) -> Self {
        Self {
            timestamp,
            zone: TimeZone::UTC,
            depends_on_host: false,
        }
    }

    /// Takes a number as milliseconds only if it has their 13 digits, or is 0. Seconds, as from `date +%s`, would
    /// otherwise mean January 1970, and microseconds a time after every record.
    fn from_number(digits: &str) -> Result<Self, String> {
        match (digits.parse(), digits.len()) {
            (Ok(time_ms @ 0), _) | (Ok(time_ms), 13) => Timestamp::from_millisecond(time_ms)
                .map(Self::in_utc)
                .map_err(|error| error.to_string()),
            (_, 10) => Err(format!(
                "this looks like seconds since 1970; write @{digits} for seconds, or {digits}000 in milliseconds"
            )),
            _ => Err(format!("milliseconds since 1970 have 13 digits; {EXPECTED}")),
        }
    }

    fn from_seconds(digits: &str) -> Result<Self, String> {
        let seconds = digits.parse().ok().filter(|_| digits.len() <= 10);
        seconds
            .and_then(|seconds| Timestamp::from_second(seconds).ok())
            .map(Self::in_utc)
            .ok_or_else(|| "expected seconds since 1970 after @, which have up to 10 digits".to_owned())
    }

    /// Parses how long ago the time was, such as `90m`.
    fn from_age(age: &str) -> Result<Self, String> {
        if !age.ends_with(char::is_alphabetic) {
            return Err(EXPECTED.to_owned());
        }
        let age = units::duration(age).map_err(|_| EXPECTED)?;
        let time_ms = Timestamp::now().as_millisecond() - age.as_millis() as i64;
        Ok(Self {
            timestamp: Timestamp::from_millisecond(time_ms).map_err(|error| error.to_string())?,
            zone: TimeZone::system(),
            depends_on_host: true,
        })
    }

    /// Takes a date, with or without a time of day. `zone` applies if the text names none, and defaults to the host's.
    fn from_date(pieces: &Pieces<'_>, zone: Option<TimeZone>) -> Result<Self, String> {
        let named = match pieces.to_numeric_offset() {
            Some(offset) => Some(TimeZone::fixed(offset)),
            None => pieces.to_time_zone().map_err(|error| error.to_string())?.or(zone),
        };
        let depends_on_host = named.is_none();
        let zone = named.map_or_else(host_zone, Ok)?;
        let on_the_clock = pieces
            .date()
            .to_datetime(pieces.time().unwrap_or(civil::Time::MIN));
        let timestamp = zone.to_ambiguous_timestamp(on_the_clock).unambiguous().map_err(
            |_| "the clocks skip or repeat this time when they change; add its offset, such as +01:00",
        )?;
        Ok(Self {
            timestamp,
            zone,
            depends_on_host,
        })
    }
}

/// Returns the host's time zone. A host that has none, such as a container, uses UTC.
fn host_zone() -> Result<TimeZone, String> {
    match (TimeZone::try_system(), std::env::var("TZ")) {
        (Err(_), Ok(name)) if name != "UTC" => Err(format!(
            "TZ={name} is not a time zone that this host knows; add an offset to the time, such as Z or +01:00"
        )),
        (found, _) => Ok(found.unwrap_or(TimeZone::UTC)),
    }
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, None)
    }
}

impl Time {
    /// Parses a time that was typed on another host, where this host's zone would be a surprise. A date without a zone
    /// is in UTC.
    pub fn parse_in_utc(text: &str) -> Result<Self, String> {
        Self::parse(text, Some(TimeZone::UTC)).map(|time| Self::in_utc(time.timestamp))
    }

    /// `zone` applies to a date that names none, and defaults to the host's.
    fn parse(text: &str, zone: Option<TimeZone>) -> Result<Self, String> {
        let text = text.trim();
        if text.bytes().all(|byte| byte.is_ascii_digit()) {
            return Self::from_number(text);
        }
        if let Some(digits) = text.strip_prefix('@') {
            return Self::from_seconds(digits);
        }
        let (date, zone) = match text.strip_suffix(" UTC") {
            Some(date) => (date, Some(TimeZone::UTC)),
            None => (text, zone),
        };
        match Pieces::parse(date) {
            Ok(pieces) => Self::from_date(&pieces, zone),
            Err(_) if text == "now" => Self::from_age("0s"),
            // "+1h" would be read as an hour ago, which is the opposite of what it says.
            Err(_) if text.starts_with('+') => Err(EXPECTED.to_owned()),
            Err(_) => Self::from_age(text.strip_suffix(" ago").unwrap_or(text)),
        }
    }
}

/// Prints the time in its zone, followed by UTC if that differs.
impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { timestamp, zone, .. } = self;
        let offset = zone.to_offset(*timestamp);
        if offset.seconds() == 0 {
            write!(out, "{timestamp}")
        } else {
            write!(out, "{} ({timestamp})", timestamp.display_with_offset(offset))
        }
    }
}

/// Prints a record's timestamp in UTC. One that is no date, such as the -1 of a record without one, is printed as it is.
pub struct RecordTime(pub i64);

impl fmt::Display for RecordTime {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Timestamp::from_millisecond(self.0) {
            Ok(time) if self.0 >= 0 => write!(out, "{time:.3}"),
            _ => write!(out, "{}", self.0),
        }
    }
}
