//! Handles the partitions that `topic describe` and `group describe` cannot read. The report shows the other partitions,
//! and the command then fails.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::CommandResult;
use crate::client::{self, ClientError, is_transient};
use crate::protocol::wire::ErrorCode;
use crate::util::words::count;

/// How long to wait for a leader that is opening its log or handing it over. It is short, because someone who describes
/// a broken topic wants the report soon.
const SETTLE_TIME: Duration = Duration::from_secs(10);
const RETRY_BACKOFF: Duration = Duration::from_millis(100);

/// The reason that a partition's offsets are unknown. In JSON it is the message.
#[derive(Serialize)]
#[serde(transparent)]
pub struct Unreadable {
    pub message: String,
    /// Whether a live leader gave an error that usually passes in a moment.
    #[serde(skip)]
    pub may_pass: bool,
}

impl From<&ClientError> for Unreadable {
    fn from(error: &ClientError) -> Self {
        let may_pass = |code| is_transient(code) && code != ErrorCode::LEADER_NOT_AVAILABLE;
        Self {
            message: error.to_string(),
            may_pass: error.code().is_some_and(may_pass),
        }
    }
}

/// Returns the table cell for a partition's error, which is empty if there is none.
pub fn error_cell(error: Option<&Unreadable>) -> String {
    error.map(|error| error.message.clone()).unwrap_or_default()
}

/// Returns the rows from `read`, and reads them again while any has an error that may pass.
pub fn read_once_settled<T>(
    mut read: impl FnMut() -> client::Result<Vec<T>>,
    error_of: impl Fn(&T) -> Option<&Unreadable>,
) -> client::Result<Vec<T>> {
    let deadline = Instant::now() + SETTLE_TIME;
    loop {
        let rows = read()?;
        if Instant::now() >= deadline || !rows.iter().filter_map(&error_of).any(|error| error.may_pass) {
            return Ok(rows);
        }
        std::thread::sleep(RETRY_BACKOFF);
    }
}

/// Fails if there is any error, and names the first.
pub fn fail_on_any<'a>(mut errors: impl Iterator<Item = &'a Unreadable>) -> CommandResult {
    match errors.next() {
        Some(first) => {
            let partitions = count(1 + errors.count(), "partition");
            Err(format!("{partitions} could not be read: {}", first.message).into())
        }
        None => Ok(()),
    }
}
