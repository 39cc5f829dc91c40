//! Kafka's wire protocol: each message is declared once, and both directions follow from that.
//!
//! Record bytes never pass through the codec. Decoding notes where they lie in the frame, and
//! encoding leaves a hole that the caller fills, from memory or straight from a file.

mod codec;
pub mod consumer_protocol;
mod declare;
mod error_code;
mod frame;
mod messages;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code))]
pub(crate) mod sample;
#[cfg(test)]
mod tests;

pub use codec::{
    Bytes, DecodeError, DecodedSize, LateError, MAX_ELEMENTS, Reader, Records, Secret, Wire, Writer,
};
pub(crate) use declare::{one_of, structs};
pub use error_code::{ApiError, ErrorCode};
pub use frame::{Request, RequestHeader, decode_response, encode_message, encode_request, encode_response};
pub use messages::*;
