//! The rules for topic names. A topic's name becomes part of a directory's name, so these rules also keep a client from
//! naming a path outside the data directory.

use crate::protocol::wire::{ApiError, ErrorCode};

const MAX_LEN: usize = 249;

/// The names of Kafka's internal topics. Their records have a fixed format, so a client must never create a topic with
/// one of these names.
const RESERVED: [&str; 4] = [
    "__cluster_metadata",
    "__consumer_offsets",
    "__share_group_state",
    "__transaction_state",
];

pub fn check_topic_name(name: &str) -> Result<(), ApiError> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let reason = if name.is_empty() {
        "a topic name must not be empty".to_owned()
    } else if name.len() > MAX_LEN {
        format!("a topic name must not be longer than {MAX_LEN} characters")
    } else if name == "." || name == ".." {
        format!("a topic must not be named '{name}'")
    } else if !name.bytes().all(is_legal) {
        format!("the topic name {name:?} may hold only ASCII letters, digits, '.', '_' and '-'")
    } else {
        return Ok(());
    };
    Err(ErrorCode::INVALID_TOPIC_EXCEPTION.because(reason))
}

pub fn check_not_reserved(name: &str) -> Result<(), ApiError> {
    if RESERVED.contains(&name) {
        return Err(
            ErrorCode::INVALID_REQUEST.because(format!("the name {name} is reserved for an internal topic"))
        );
    }
    Ok(())
}
