//! Kafka's wire protocol. Each message is declared once, in `messages`, and the macros in `declare` generate its
//! decoder and its encoder.
//!
//! Record batches are never copied by the codec. Decoding only notes where they lie in the frame. Encoding leaves them
//! out, which is called a *hole*, and reports the hole's position in the output, which is called a *mark*. The caller
//! sends the batches at that position, from memory or straight from a file.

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
    DecodeError, DecodedSize, MAX_ELEMENTS, OverwritableErrorCode, Reader, Records, Secret, Wire, Writer,
};
pub(crate) use declare::{api, one_of, structs};
pub use error_code::{ApiError, ErrorCode};
pub use frame::{Request, RequestHeader, decode_response, encode_message, encode_request, encode_response};
pub use messages::*;
