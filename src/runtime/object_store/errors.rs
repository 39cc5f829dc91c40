//! Turns the errors of the `object_store` crate and of the file system into [`StoreError`]s.
//!
//! The crate's own text is not passed on. It quotes the server's answer, and an S3 server that rejects a signature
//! repeats the access key and the session token in that.

use std::error::Error;
use std::io;

use object_store::RetryError;

use crate::runtime::env::StoreError;
use crate::runtime::env::StoreErrorKind::{Invalid, NotFound, Refused, Unavailable};

const MAX_CODE_LETTERS: usize = 64;

impl From<object_store::Error> for StoreError {
    fn from(error: object_store::Error) -> Self {
        let is_not_found = matches!(error, object_store::Error::NotFound { .. });
        let mut cause: &(dyn Error + 'static) = &error;
        loop {
            if let Some(request) = cause.downcast_ref::<RetryError>()
                && let Some(status) = request.status()
            {
                return of_answer(status, request.body().unwrap_or_default(), is_not_found);
            }
            match cause.source() {
                Some(source) => cause = source,
                None if is_not_found => return NotFound.because("it does not exist"),
                None => return Unavailable.because(cause),
            }
        }
    }
}

/// Classifies an S3 server's answer. `is_about_object` is false for a 404 from a listing or from the source of keys.
fn of_answer(status: reqwest::StatusCode, body: &str, is_about_object: bool) -> StoreError {
    let code = body
        .split_once("<Code>")
        .and_then(|(_, rest)| rest.split_once("</Code>"))
        .map(|(code, _)| code)
        .filter(|code| {
            code.len() <= MAX_CODE_LETTERS && code.chars().all(|letter| letter.is_ascii_alphanumeric())
        });
    let kind = match (status.as_u16(), code) {
        // A 404 without this code may come from a proxy that has lost its server.
        (404, Some("NoSuchKey")) if is_about_object => NotFound,
        (416, _) => Invalid,
        (408 | 409 | 429, _) | (400, Some("RequestTimeout" | "IncompleteBody")) => Unavailable,
        (300..500, _) => Refused,
        _ => Unavailable,
    };
    let code = code.map(|code| format!(" ({code})")).unwrap_or_default();
    kind.because(format_args!("the server answered {status}{code}"))
}

/// Classifies a failure of a `file://` store.
pub fn of_file(error: io::Error) -> StoreError {
    match error.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => Refused.because(error),
        _ => Unavailable.because(error),
    }
}
