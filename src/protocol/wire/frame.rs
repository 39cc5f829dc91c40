//! Frames: the size prefix and the request and response headers around a message.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use super::{ApiVersionsRequest, DecodeError, DecodedSize, Reader, Wire, Writer};

pub trait Request: Wire {
    const NAME: &'static str;
    const KEY: i16;
    const VERSIONS: RangeInclusive<i16>;
    const FIRST_FLEXIBLE: i16;
    type Response: Wire;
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

    /// Here and below, a `frame` to decode starts after its size prefix.
    #[inline]
    pub fn decode(frame: &[u8]) -> Result<Self, DecodeError> {
        let mut from = Reader::new(frame, 0, false);
        Ok(Self { api_key: from.value()?, version: from.value()?, correlation_id: from.value()? })
    }

    pub fn client_id(frame: &[u8]) -> Result<Cow<'_, str>, DecodeError> {
        let mut from = Reader::new(frame, 0, false);
        from.take(Self::LEN)?;
        Ok(String::from_utf8_lossy(from.string_bytes()?.unwrap_or_default()))
    }

    /// Decodes the rest of `frame` over `request`.
    pub fn decode_body<R: Request>(self, frame: &[u8], request: &mut R) -> Result<DecodedSize, DecodeError> {
        let mut from = Reader::new(frame, self.version, false);
        from.take(Self::LEN)?;
        // The client id keeps its old form in flexible versions too.
        from.string_bytes()?;
        from.flexible = self.version >= R::FIRST_FLEXIBLE;
        from.tagged_fields(|_, _| Ok(()))?;
        request.read(&mut from)?;
        Ok(from.decoded_size())
    }
}

/// Appends a request's frame to `out`. Its size prefix counts the holes, whose places go to `marks`.
pub fn encode_request<R: Request>(
    request: &R,
    version: i16,
    correlation_id: i32,
    client_id: &str,
    out: &mut Vec<u8>,
    marks: &mut Vec<usize>,
) {
    frame(out, marks, version, |to| {
        R::KEY.write(to);
        version.write(to);
        correlation_id.write(to);
        to.string(Some(client_id));
        to.flexible = version >= R::FIRST_FLEXIBLE;
        if to.flexible {
            to.varint(0);
        }
        request.write(to);
    });
}

/// Appends the frame that answers the request with `header`, as [`encode_request`] does.
pub fn encode_response<R: Request>(
    response: &R::Response,
    header: RequestHeader,
    out: &mut Vec<u8>,
    marks: &mut Vec<usize>,
) {
    frame(out, marks, header.version, |to| {
        header.correlation_id.write(to);
        if response_header_has_tags::<R>(header.version) {
            to.varint(0);
        }
        to.flexible = header.version >= R::FIRST_FLEXIBLE;
        response.write(to);
    });
}

/// Decodes a response's frame over `response`, and returns its correlation id.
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

/// Appends a frame with no header, as nodes send each other.
pub fn encode_message(message: &impl Wire, out: &mut Vec<u8>, marks: &mut Vec<usize>) {
    frame(out, marks, 0, |to| {
        to.flexible = true;
        message.write(to);
    });
}

/// A client must be able to read the ApiVersions header before it knows which versions we speak.
fn response_header_has_tags<R: Request>(version: i16) -> bool {
    version >= R::FIRST_FLEXIBLE && R::KEY != ApiVersionsRequest::KEY
}

fn frame(out: &mut Vec<u8>, marks: &mut Vec<usize>, version: i16, content: impl FnOnce(&mut Writer<'_>)) {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    let mut to = Writer::new(out, marks, version, false);
    content(&mut to);
    let size = to.hole_bytes() + out.len() - start - 4;
    out[start..start + 4].copy_from_slice(&(size as u32).to_be_bytes());
}
