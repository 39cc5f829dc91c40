//! Which names a topic may have. A name becomes a directory, so this also keeps paths in bounds.

use crate::protocol::wire::{ApiError, ErrorCode};

const MAX_LEN: usize = 249;

/// Kafka's internal topics. Their format is fixed, so a user's topic must never take their place.
const RESERVED: [&str; 4] =
    ["__cluster_metadata", "__consumer_offsets", "__share_group_state", "__transaction_state"];

pub fn check_topic_name(name: &str) -> Result<(), ApiError> {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let fault = if name.is_empty() {
        "a topic name must not be empty".to_owned()
    } else if name.len() > MAX_LEN {
        format!("a topic name must not be longer than {MAX_LEN} characters")
    } else if name == "." || name == ".." {
        format!("a topic must not be named '{name}'")
    } else if !name.bytes().all(legal) {
        format!("the topic name {name:?} may hold only ASCII letters, digits, '.', '_' and '-'")
    } else {
        return Ok(());
    };
    Err(ErrorCode::INVALID_TOPIC_EXCEPTION.because(fault))
}

pub fn check_not_reserved(name: &str) -> Result<(), ApiError> {
    if RESERVED.contains(&name) {
        return Err(
            ErrorCode::INVALID_REQUEST.because(format!("the name {name} is reserved for an internal topic"))
        );
    }
    Ok(())
}

/// Kafka refuses two names that differ only in '.' and '_', which metric names cannot tell apart.
/// This gives the form in which they are equal, for a name that has either.
pub(super) fn collision_key(name: &str) -> Option<String> {
    name.contains(['.', '_']).then(|| name.replace('.', "_"))
}
