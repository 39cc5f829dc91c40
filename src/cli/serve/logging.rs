//! Sets up the node's log on standard error, with one line for each event, as text or as JSON.

use std::error::Error;
use std::io::{self, Write};

use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use crate::config::loggers::{self, Level};
use crate::util::text::printable;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    /// A message and then NAME=VALUE fields
    #[default]
    Text,
    /// One object on each line
    Json,
}

/// Writes each log event as exactly one line, which works because `tracing` makes one `write` call for each event.
/// Control characters are escaped, so that a client cannot forge log lines by putting a line break in a name.
struct OneLine;

impl Write for OneLine {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = printable(String::from_utf8_lossy(event).trim_end_matches('\n')) + "\n";
        io::stderr().write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl LogFormat {
    /// Handles the error that ends the node. With a JSON log it logs the error and exits, because a program
    /// that parses the log must get that line as JSON too. With a text log it returns the error for `main` to
    /// print.
    pub fn fatal(self, error: Box<dyn Error>) -> Box<dyn Error> {
        if self == Self::Json {
            loggers::set_level(loggers::ROOT, Some(Level::Error));
            tracing::error!("{error}");
            std::process::exit(1);
        }
        error
    }
}

/// Installs the process's logger, with `level` as the level of the root logger.
pub fn start(format: LogFormat, level: Level) {
    loggers::set_level(loggers::ROOT, Some(level));
    let log = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(|| OneLine)
        .with_target(false)
        .log_internal_errors(false);
    let filter = filter_fn(loggers::is_enabled);
    match format {
        LogFormat::Text => log.finish().with(filter).init(),
        LogFormat::Json => log.json().flatten_event(true).finish().with(filter).init(),
    }
}
