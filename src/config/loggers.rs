//! The levels of the node's loggers, which decide what is logged and can be changed while the node runs.
//!
//! A logger is a `tracing` target. Like the log itself, the levels belong to the process.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::{Mutex, MutexGuard};

use tracing::level_filters::LevelFilter;

/// The logger of all lines that have no other. Its level also applies to each logger that has none of its own.
pub const ROOT: &str = "root";
/// The logger of the requests that ACLs deny.
pub const AUTHORIZER: &str = "kafka.authorizer.logger";
/// The logger that has a line at `DEBUG` for each request but Produce and Fetch.
pub const REQUESTS: &str = "kafka.request.logger";
/// The logger of retention and compaction.
pub const CLEANER: &str = "raudal.cleaner";
pub const ALL: [&str; 4] = [ROOT, AUTHORIZER, REQUESTS, CLEANER];
/// The target of the audit trail's lines. It has no level, so that nobody can keep their changes out of the log.
pub const AUDIT_TARGET: &str = "raudal.audit";

/// The levels that have been set, by logger.
static LEVELS: Mutex<BTreeMap<&str, Level>> = Mutex::new(BTreeMap::new());

/// One of Kafka's log levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Level {
    Off,
    Fatal,
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

impl Level {
    fn filter(self) -> LevelFilter {
        match self {
            Self::Off | Self::Fatal => LevelFilter::OFF,
            Self::Error => LevelFilter::ERROR,
            Self::Warn => LevelFilter::WARN,
            Self::Info => LevelFilter::INFO,
            Self::Debug => LevelFilter::DEBUG,
            Self::Trace => LevelFilter::TRACE,
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl FromStr for Level {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        clap::ValueEnum::from_str(text.trim(), true)
            .map_err(|_| "a log level is one of OFF, FATAL, ERROR, WARN, INFO, DEBUG and TRACE")
    }
}

fn levels() -> MutexGuard<'static, BTreeMap<&'static str, Level>> {
    LEVELS.lock().expect("a panic ends the process")
}

/// Returns the level that has been set for `logger` itself.
pub fn own_level(logger: &str) -> Option<Level> {
    levels().get(logger).copied()
}

/// Returns the level that applies to `logger`.
pub fn level(logger: &str) -> Level {
    own_level(logger).or_else(|| own_level(ROOT)).unwrap_or_default()
}

/// Gives a logger a level of its own, or with `None` takes that away.
pub fn set_level(logger: &'static str, level: Option<Level>) {
    match level {
        Some(level) => levels().insert(logger, level),
        None => levels().remove(logger),
    };
    tracing::callsite::rebuild_interest_cache();
}

/// Returns whether the lines of one logging statement are wanted. `tracing` remembers the answer until a level is set,
/// so logging does not take the lock.
pub fn is_enabled(statement: &tracing::Metadata<'_>) -> bool {
    let limit = match statement.target() {
        AUDIT_TARGET => LevelFilter::INFO,
        own if ALL.contains(&own) || own.starts_with("raudal::") => level(own).filter(),
        // This library would log every retry, in words that may quote the server. The node logs a failed request itself.
        library if library.starts_with("object_store") => LevelFilter::OFF,
        // A library's debugging output may quote headers, and with them secrets.
        _ => level(ROOT).filter().min(LevelFilter::INFO),
    };
    *statement.level() <= limit
}
