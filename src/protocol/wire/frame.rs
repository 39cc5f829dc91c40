//! Encodes and decodes frames: the size prefix and the request or response header around a message.
//!
//! The functions that encode write the size prefix. Those that decode take a `frame` that starts after it.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use super::{ApiVersionsRequest, DecodeError, DecodedSize, Reader, Wire, Writer};

/// The request of one Kafka API. The `api!` macro implements this.
pub trait Request: Wire {
    const NAME: &'static str;
    const KEY: i16;
    const VERSIONS: RangeInclusive<i16>;
    const FIRST_FLEXIBLE: i16;
    type Response: Wire;

    /// Returns the response's `throttle_time_ms`, or `None` if the API has no such field.
    fn throttle_time_ms(response: &mut Self::Response) -> Option<&mut i32>;
}

/// The part of a request's header that is the same in every version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestHeader {
    pub api_key: i16,
    pub version: i16,
    pub correlation_id: i32,
}

impl RequestHeader {
    const LEN: usize = 8;

    /// Decodes the header at the start of `frame`.
    #[inline]
    pub fn decode(frame: &[u8]) -> Result<Self, DecodeError> {
        let mut from = Reader::new(frame, 0, false);
        Ok(Self {
            api_key: from.value()?,
            version: from.value()?,
            correlation_id: from.value()?,
        })
    }

    /// Returns the request's client id, which is empty if it is null. As in Kafka, a client id that is not UTF-8 does
    /// not fail the request: its invalid bytes are replaced.
    pub fn client_id(frame: &[u8]) -> Result<Cow<'_, str>, DecodeError> {
        let mut from = Reader::new(frame, 0, false);
        from.take(Self::LEN)?;
        Ok(String::from_utf8_lossy(from.string_bytes()?.unwrap_or_default()))
    }

    /// Skips the header in `frame`, and decodes the body into `request`.
    pub fn decode_body<R: Request>(self, frame: &[u8], request: &mut R) -> Result<DecodedSize, DecodeError> {
        let mut from = Reader::new(frame, self.version, false);
        from.take(Self::LEN)?;
        // The client id has a two-byte length even in flexible versions.
        from.string_bytes()?;
        from.flexible = self.version >= R::FIRST_FLEXIBLE;
        from.tagged_fields(|_, _| Ok(()))?;
        request.read(&mut from)?;
        Ok(from.decoded_size())
    }
}

/// Appends a request's frame to `out`, without its record batches. The position of each hole, where the caller must
/// send batches, is appended to `marks`. The size prefix includes those batches.
pub fn encode_request<R: Request>(
    request: &R,
    version: i16,
    correlation_id: i32,
    client_id: &str,
    out: &mut Vec<u8>,
    marks: &mut Vec<usize>,
) {
    write_frame(out, marks, version, |to| {
        R::KEY.write(to);
        version.write(to);
        correlation_id.write(to);
        to.string(Some(client_id));
        to.flexible = version >= R::FIRST_FLEXIBLE;
        if to.flexible {
            // The header has no tagged fields.
            to.varint(0);
        }
        request.write(to);
    });
}

/// Appends the frame of the response to the request with `header`. It treats holes as [`encode_request`] does.
pub fn encode_response<R: Request>(
    response: &R::Response,
    header: RequestHeader,
    out: &mut Vec<u8>,
    marks: &mut Vec<usize>,
) {
    write_frame(out, marks, header.version, |to| {
        header.correlation_id.write(to);
        if response_header_has_tags::<R>(header.version) {
            to.varint(0);
        }
        to.flexible = header.version >= R::FIRST_FLEXIBLE;
        response.write(to);
    });
}

/// Decodes a response's frame into `response`, and returns its correlation id.
pub fn decode_response<R: Request>(
    frame: &[u8],
    version: i16,
    response: &mut R::Response,
) -> Result<i32, DecodeError> {
    let mut from = Reader::new(frame, version, response_header_has_tags::<R>(version)).bulk();
    let correlation_id = from.value()?;
    from.tagged_fields(|_, _| Ok(()))?;
    from.flexible = version >= R::FIRST_FLEXIBLE;
    response.read(&mut from)?;
    Ok(correlation_id)
}

/// Appends a frame with a size prefix but no header, which is how nodes send messages to each other.
pub fn encode_message(message: &impl Wire, out: &mut Vec<u8>, marks: &mut Vec<usize>) {
    write_frame(out, marks, 0, |to| {
        to.flexible = true;
        message.write(to);
    });
}

/// Returns whether the response header ends in tagged fields. That of ApiVersions never does, because a client must be
/// able to read it before it knows which versions the broker supports.
fn response_header_has_tags<R: Request>(version: i16) -> bool {
    version >= R::FIRST_FLEXIBLE && R::KEY != ApiVersionsRequest::KEY
}

/// Appends what `content` writes to `out`, preceded by its size.
fn write_frame(
    out: &mut Vec<u8>,
    marks: &mut Vec<usize>,
    version: i16,
    content: impl FnOnce(&mut Writer<'_>),
) {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    let mut to = Writer::new(out, marks, version, false);
    content(&mut to);
    let size = to.hole_bytes() + out.len() - start - 4;
    out[start..start + 4].copy_from_slice(&(size as u32).to_be_bytes());
}
