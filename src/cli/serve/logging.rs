//! The node's log on standard error: one line for each event, as text or as JSON.

use std::error::Error;
use std::io::{self, Write};

use crate::util::text::printable;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    /// A message and then NAME=VALUE fields
    #[default]
    Text,
    /// One object on each line
    Json,
}

/// Is given each event whole, and keeps it on one line whatever a client has put into it.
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
    /// Whoever reads JSON must get the reason for an exit as JSON too.
    pub fn fatal(self, error: Box<dyn Error>) -> Box<dyn Error> {
        if self == Self::Json {
            tracing::error!("{error}");
            std::process::exit(1);
        }
        error
    }
}

pub fn start(format: LogFormat) {
    let log = tracing_subscriber::fmt().with_writer(|| OneLine).with_target(false).log_internal_errors(false);
    match format {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
}
