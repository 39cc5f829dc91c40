//! Tests the decoder on frames that are truncated, corrupted or have false lengths, and on messages that are reused.

use super::*;

#[test]
fn a_frame_cut_anywhere_is_an_error() {
    macro_rules! check {
        ($request:ident, $response:ident) => {
            for version in $request::VERSIONS {
                let frame = Sampled::request::<$request>(1, version).frame;
                for len in 0..frame.len() {
                    assert!(decode_request(&frame[..len], &mut $request::default()).is_err());
                }
                let frame = Sampled::response::<$request>(1, version).frame;
                for len in 0..frame.len() {
                    let mut response = <$request as Request>::Response::default();
                    assert!(decode_response::<$request>(&frame[..len], version, &mut response).is_err());
                }
            }
        };
    }
    for_each_api!(check);
}

#[test]
fn a_mangled_frame_is_refused_or_decodes_within_its_bounds() {
    fn mangle(mut frame: Vec<u8>, seed: u64) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..frame.len());
            frame[at] = [0, 0x7f, 0x80, 0xff, random.u8(..)][random.usize(..5)];
        }
        frame
    }
    let mut refused = 0;
    let mut decoded = 0;
    // Each outcome lists the message's fields, which reads every record set from the frame and so checks its bounds.
    let mut count = |outcome: Result<Value, _>| match outcome {
        Ok(_) => decoded += 1,
        Err(_) => refused += 1,
    };
    macro_rules! check {
        ($request:ident, $response:ident) => {
            let mut request = $request::default();
            let mut response = <$request as Request>::Response::default();
            for (version, seed) in $request::VERSIONS.flat_map(|v| (0..40).map(move |seed| (v, seed))) {
                let frame = mangle(Sampled::request::<$request>(seed, version).frame, seed);
                count(decode_request(&frame, &mut request).map(|()| request.fields(&frame)));
                let frame = mangle(Sampled::response::<$request>(seed, version).frame, seed);
                count(
                    decode_response::<$request>(&frame, version, &mut response)
                        .map(|_| response.fields(&frame)),
                );
            }
        };
    }
    for_each_api!(check);
    assert!(
        refused > 1000 && decoded > 1000,
        "{refused} refused, {decoded} decoded"
    );
}

#[test]
fn decoding_over_a_used_message_leaves_nothing_of_it() {
    macro_rules! check {
        ($request:ident, $response:ident) => {
            let mut request = $request::default();
            let mut response = <$request as Request>::Response::default();
            for seed in 0..200 {
                let version = fastrand::Rng::with_seed(!seed).i16($request::VERSIONS);
                let Sampled { frame, fields } = Sampled::request::<$request>(seed, version);
                decode_request(&frame, &mut request).unwrap();
                assert_eq!(
                    request.fields(&frame),
                    fields,
                    "{} v{version} seed {seed}",
                    $request::NAME
                );
                let Sampled { frame, fields } = Sampled::response::<$request>(seed, version);
                decode_response::<$request>(&frame, version, &mut response).unwrap();
                assert_eq!(
                    response.fields(&frame),
                    fields,
                    "{} v{version} seed {seed}",
                    $request::NAME
                );
            }
        };
    }
    for_each_api!(check);
}

fn array_of(count: usize, bytes: &[u8]) -> Vec<u8> {
    [&(count as i32).to_be_bytes(), bytes].concat()
}

#[test]
fn a_count_reserves_nothing() {
    // The second count fits the bytes that follow, but the first element is already invalid.
    for count in [i32::MAX as usize, 100_000] {
        let mut names = Vec::<String>::new();
        assert!(
            names
                .read(&mut Reader::new(&array_of(count, &[0xff; 100_000]), 0, false))
                .is_err()
        );
        assert_eq!(names.capacity(), 0);
    }
}

#[test]
fn elements_are_bounded_across_nested_arrays_unless_the_bytes_are_trusted() {
    let half = array_of(MAX_ELEMENTS / 2, &vec![0; MAX_ELEMENTS / 2]);
    let frame = array_of(2, &half.repeat(2));
    assert_eq!(
        Reader::new(&frame, 0, false).value::<Vec<Vec<i8>>>(),
        Err(DecodeError::TooManyElements)
    );
    assert!(
        Reader::new(&frame, 0, false)
            .trusted()
            .value::<Vec<Vec<i8>>>()
            .is_ok()
    );
}

#[test]
fn a_bulk_message_is_bounded_by_its_size_in_memory() {
    let frame = array_of(20_000_000, &vec![0; 20_000_000]);
    assert_eq!(
        Reader::new(&frame, 0, false).bulk().value::<Vec<String>>(),
        Err(DecodeError::TooManyElements)
    );
    let frame = array_of(MAX_ELEMENTS + 1, &vec![0; 2 * MAX_ELEMENTS + 2]);
    assert!(
        Reader::new(&frame, 0, false)
            .bulk()
            .value::<Vec<String>>()
            .is_ok()
    );
}

#[test]
fn invalid_strings_and_lengths_name_their_fault() {
    let string = |bytes: &[u8]| Reader::new(bytes, 0, true).value::<String>();
    assert_eq!(string(&[0]), Err(DecodeError::Null));
    assert_eq!(string(&[2, 0xff]), Err(DecodeError::Utf8));
    assert_eq!(string(&[0xff; 6]), Err(DecodeError::Length));
    assert_eq!(string(&[0xff, 0xff, 0xff, 0xff, 0x7f]), Err(DecodeError::Length));
}

#[test]
fn an_overlong_string_is_cut_between_characters() {
    let mut out = Vec::new();
    "ñ".repeat(20_000)
        .write(&mut Writer::new(&mut out, &mut Vec::new(), 0, false));
    assert_eq!(Reader::new(&out, 0, false).value(), Ok("ñ".repeat(16_383)));
}
