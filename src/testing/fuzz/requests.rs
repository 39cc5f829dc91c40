//! Fuzzes the decoders of every Kafka API. An input is either a request frame, or the first eight bytes of a request
//! header followed by a response frame. Those bytes hold the API key, the version and the correlation id.

use crate::protocol::wire::consumer_protocol::{self, Assignment, Subscription};
use crate::protocol::wire::sample::{Sample, Source, for_each_api};
use crate::protocol::wire::*;

/// The correlation id that marks an input as a response.
const IS_RESPONSE: i32 = -1;

pub fn run(input: &[u8]) -> bool {
    let (Ok(header), Some(reply)) = (RequestHeader::decode(input), input.get(8..)) else {
        return false;
    };
    let is_response = header.correlation_id == IS_RESPONSE;
    decode_nested_data(header, input, reply);
    macro_rules! decode {
        ($request:ident, $response:ident) => {
            if header.api_key == $request::KEY && $request::VERSIONS.contains(&header.version) {
                return if is_response {
                    response::<$request>(header, reply)
                } else {
                    request::<$request>(input)
                };
            }
        };
    }
    for_each_api!(decode);
    false
}

fn request<R: Request>(frame: &[u8]) -> bool {
    round_trips(frame, &|frame, out, marks| {
        let header = RequestHeader::decode(frame)?;
        let mut request = R::default();
        header.decode_body(frame, &mut request)?;
        RequestHeader::client_id(frame).expect("the body comes after it");
        encode_request(&request, header.version, 0, "", out, marks);
        Ok(())
    })
}

fn response<R: Request>(header: RequestHeader, frame: &[u8]) -> bool {
    round_trips(frame, &|frame, out, marks| {
        let mut response = R::Response::default();
        decode_response::<R>(frame, header.version, &mut response)?;
        encode_response::<R>(&response, header, out, marks);
        Ok(())
    })
}

/// A function that decodes a frame and encodes it again. It also gets a list for the positions of the record sets.
type Recode<'a> = &'a dyn Fn(&[u8], &mut Vec<u8>, &mut Vec<usize>) -> Result<(), DecodeError>;

/// Decodes a frame and encodes it again. Unless the frame has records, it then does the same to that encoding, and
/// checks that the result is unchanged. Returns whether the frame decodes.
fn round_trips(frame: &[u8], recode: Recode<'_>) -> bool {
    let mut first = Vec::new();
    let mut second = Vec::new();
    let mut marks = Vec::new();
    if recode(frame, &mut first, &mut marks).is_err() {
        return false;
    }
    // The encoder leaves out the bytes of record sets, so a frame that has any cannot be decoded again.
    let has_holes = first[..4] != (first.len() as u32 - 4).to_be_bytes();
    if !has_holes {
        recode(&first[4..], &mut second, &mut marks).expect("our own encoding decodes");
        assert_eq!(first, second);
    }
    true
}

/// Exercises the parts that a message's decoder does not parse: the bounds of record sets, and the subscriptions and
/// assignments of the consumer protocol.
fn decode_nested_data(header: RequestHeader, frame: &[u8], reply: &[u8]) {
    let mut produce = ProduceRequest::default();
    let mut fetched = FetchResponse::default();
    let mut join = JoinGroupRequest::default();
    let mut sync = SyncGroupRequest::default();
    match header.api_key {
        ProduceRequest::KEY if header.decode_body(frame, &mut produce).is_ok() => {
            let partitions = produce.topic_data.iter().flat_map(|topic| &topic.partition_data);
            partitions.for_each(|data| assert_eq!(data.records.in_frame(frame).len(), data.records.len));
        }
        FetchRequest::KEY if decode_response::<FetchRequest>(reply, header.version, &mut fetched).is_ok() => {
            let partitions = fetched.responses.iter().flat_map(|topic| &topic.partitions);
            partitions.for_each(|data| assert_eq!(data.records.in_frame(reply).len(), data.records.len));
        }
        JoinGroupRequest::KEY if header.decode_body(frame, &mut join).is_ok() => {
            for protocol in &join.protocols {
                _ = consumer_protocol::decode::<Subscription>(&protocol.metadata);
            }
        }
        SyncGroupRequest::KEY if header.decode_body(frame, &mut sync).is_ok() => {
            for member in &sync.assignments {
                _ = consumer_protocol::decode::<Assignment>(&member.assignment);
            }
        }
        _ => {}
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    macro_rules! add {
        ($request:ident, $response:ident) => {
            seeds.extend($request::VERSIONS.flat_map(samples::<$request>));
        };
    }
    for_each_api!(add);
    seeds
}

/// Returns two inputs for one version of an API: a sample request and a sample response.
fn samples<R: Request<Response: Sample> + Sample>(version: i16) -> [Vec<u8>; 2] {
    let header = RequestHeader {
        api_key: R::KEY,
        version,
        correlation_id: IS_RESPONSE,
    };
    let source = || Source::new(version as u64, version);
    let (_, request) =
        source().framed(|message: &R, out, marks| encode_request(message, version, 0, "seed", out, marks));
    let (_, response) =
        source().framed(|message, out, marks| encode_response::<R>(message, header, out, marks));
    let response = [&request[..4], &IS_RESPONSE.to_be_bytes(), &response].concat();
    [request, response]
}
