//! The codec's tests, and the sampled frames that they share.

mod debug_tree;
mod hostile;
mod oracle;

use serde_json::Value;

use super::sample::{Sample, Source, for_each_api};
use super::*;

const CORRELATION_ID: i32 = 0x0102_0304;
const CLIENT_ID: &str = "sampler";

/// A random message: its frame, without the size prefix, and the fields that went into it.
struct Sampled {
    frame: Vec<u8>,
    fields: Value,
}

impl Sampled {
    fn request<R: Request + Sample>(seed: u64, version: i16) -> Self {
        Self::draw(seed, version, |request: &R, out, marks| {
            encode_request(request, version, CORRELATION_ID, CLIENT_ID, out, marks);
        })
    }

    fn response<R: Request<Response: Sample>>(seed: u64, version: i16) -> Self {
        let header = RequestHeader {
            api_key: R::KEY,
            version,
            correlation_id: CORRELATION_ID,
        };
        Self::draw(seed, version, |response, out, marks| {
            encode_response::<R>(response, header, out, marks)
        })
    }

    fn draw<T: Sample>(seed: u64, version: i16, encode: impl Fn(&T, &mut Vec<u8>, &mut Vec<usize>)) -> Self {
        let mut source = Source::new(seed, version);
        let (message, frame) = source.framed(encode);
        Self {
            frame,
            fields: message.fields(&source.records),
        }
    }
}

fn decode_request<R: Request>(frame: &[u8], request: &mut R) -> Result<(), DecodeError> {
    RequestHeader::decode(frame)?
        .decode_body(frame, request)
        .map(drop)
}
