//! What arrives on the cluster port. An input's first byte says which kind of conversation it holds.

mod copying;
mod operations;
mod voting;

use super::{CUT, parts};
use crate::broker::node::messages::{LeaseExpiry, LeaseGrant, LeaseRequest, Note, Petition, Pulse, Ruling};
use crate::broker::rpc::messages::{Enlistment, Errand, Inquiry, Markers, Returned, Sent};
use crate::net::internode::{Hello, Welcome};
use crate::protocol::wire::{Reader, Wire, encode_message};

pub fn run(input: &[u8]) -> bool {
    match input {
        [0, frame @ ..] => settles::<Hello>(frame),
        [1, frame @ ..] => settles::<Welcome>(frame),
        [2, frame @ ..] => settles::<Note>(frame),
        [3, frame @ ..] => settles::<Sent>(frame),
        [4, frame @ ..] => settles::<Returned>(frame),
        [5, steps @ ..] => voting::run(parts(steps)),
        [6, envelopes @ ..] => operations::run(parts(envelopes)),
        [7, frames @ ..] => copying::run(parts(frames)),
        _ => false,
    }
}

fn decode<T: Wire>(frame: &[u8]) -> Option<T> {
    Reader::new(frame, 0, true).value().ok()
}

/// Without the size prefix, and with `records` in any hole.
fn encode(message: &impl Wire, records: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    let mut holes = Vec::new();
    encode_message(message, &mut frame, &mut holes);
    holes.into_iter().rev().for_each(|hole| drop(frame.splice(hole..hole, records.iter().copied())));
    frame.split_off(4)
}

fn settles<T: Wire + PartialEq>(frame: &[u8]) -> bool {
    decode::<T>(frame)
        .inspect(|message| assert!(decode(&encode(message, &[])).as_ref() == Some(message)))
        .is_some()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let note = |note: Note| (2, encode(&note, &[]));
    let errand = |errand: Errand| (3, encode(&Sent { id: 1, errand }, &[]));
    let mut seeds = vec![
        (0, encode(&Hello { shard: Some(Default::default()), ..Hello::default() }, &[])),
        (1, encode(&Welcome::default(), &[])),
        note(Pulse::default().into()),
        note(Petition::default().into()),
        note(LeaseRequest::default().into()),
        note(LeaseGrant::default().into()),
        note(LeaseExpiry::default().into()),
        note(Ruling { reply: Some(Default::default()), ..Ruling::default() }.into()),
        errand(Enlistment { topics: vec![Default::default()], ..Enlistment::default() }.into()),
        errand(Markers { partitions: vec![Default::default()], ..Markers::default() }.into()),
        errand(Inquiry { doubts: vec![Default::default()], ..Inquiry::default() }.into()),
        (4, encode(&Returned::default(), &[])),
    ];
    for (kind, conversations) in [(5, voting::seeds()), (6, operations::seeds()), (7, copying::seeds())] {
        seeds.extend(conversations.into_iter().map(|parts| (kind, parts.join(CUT))));
    }
    seeds.into_iter().map(|(kind, rest)| [vec![kind], rest].concat()).collect()
}
