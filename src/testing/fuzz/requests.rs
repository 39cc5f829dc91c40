//! Every API's decoders. An input is a request's frame, or a response's after its request's header.

use crate::protocol::wire::consumer_protocol::{self, Assignment, Subscription};
use crate::protocol::wire::sample::{Sample, Source, for_each_api};
use crate::protocol::wire::*;

const IS_RESPONSE: i32 = -1;

pub fn run(input: &[u8]) -> bool {
    let (Ok(header), Some(reply)) = (RequestHeader::decode(input), input.get(8..)) else { return false };
    let is_response = header.correlation_id == IS_RESPONSE;
    look_inside(header, input, reply);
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
    settles(frame, &|frame, out, marks| {
        let header = RequestHeader::decode(frame)?;
        let mut request = R::default();
        header.decode_body(frame, &mut request)?;
        RequestHeader::client_id(frame).expect("the body comes after it");
        encode_request(&request, header.version, 0, "", out, marks);
        Ok(())
    })
}

fn response<R: Request>(header: RequestHeader, frame: &[u8]) -> bool {
    settles(frame, &|frame, out, marks| {
        let mut response = R::Response::default();
        decode_response::<R>(frame, header.version, &mut response)?;
        encode_response::<R>(&response, header, out, marks);
        Ok(())
    })
}

type Recode<'a> = &'a dyn Fn(&[u8], &mut Vec<u8>, &mut Vec<usize>) -> Result<(), DecodeError>;

/// What was decoded and encoded once must come out the same the next time.
fn settles(frame: &[u8], recode: Recode<'_>) -> bool {
    let mut first = Vec::new();
    let mut second = Vec::new();
    let mut marks = Vec::new();
    if recode(frame, &mut first, &mut marks).is_err() {
        return false;
    }
    let has_holes = first[..4] != (first.len() as u32 - 4).to_be_bytes();
    if !has_holes {
        recode(&first[4..], &mut second, &mut marks).expect("our own encoding decodes");
        assert_eq!(first, second);
    }
    true
}

/// Follows what a message only points to, or holds as opaque bytes.
fn look_inside(header: RequestHeader, frame: &[u8], reply: &[u8]) {
    let mut produce = ProduceRequest::default();
    let mut fetched = FetchResponse::default();
    let mut join = JoinGroupRequest::default();
    let mut sync = SyncGroupRequest::default();
    match header.api_key {
        ProduceRequest::KEY if header.decode_body(frame, &mut produce).is_ok() => {
            let partitions = produce.topic_data.iter().flat_map(|topic| &topic.partition_data);
            partitions.for_each(|it| assert_eq!(it.records.in_frame(frame).len(), it.records.len));
        }
        FetchRequest::KEY if decode_response::<FetchRequest>(reply, header.version, &mut fetched).is_ok() => {
            let partitions = fetched.responses.iter().flat_map(|topic| &topic.partitions);
            partitions.for_each(|it| assert_eq!(it.records.in_frame(reply).len(), it.records.len));
        }
        JoinGroupRequest::KEY if header.decode_body(frame, &mut join).is_ok() => {
            join.protocols.iter().for_each(|it| _ = consumer_protocol::decode::<Subscription>(&it.metadata));
        }
        SyncGroupRequest::KEY if header.decode_body(frame, &mut sync).is_ok() => {
            sync.assignments
                .iter()
                .for_each(|it| _ = consumer_protocol::decode::<Assignment>(&it.assignment));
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

fn samples<R: Request<Response: Sample> + Sample>(version: i16) -> [Vec<u8>; 2] {
    let header = RequestHeader { api_key: R::KEY, version, correlation_id: IS_RESPONSE };
    let source = || Source::new(version as u64, version);
    let (_, request) =
        source().framed(|it: &R, out, marks| encode_request(it, version, 0, "seed", out, marks));
    let (_, response) = source().framed(|it, out, marks| encode_response::<R>(it, header, out, marks));
    let response = [&request[..4], &IS_RESPONSE.to_be_bytes(), &response].concat();
    [request, response]
}
