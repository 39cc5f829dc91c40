//! Rejects compressed frames that our decoders would accept but that common consumers cannot read.
//!
//! A consumer cannot skip such a batch, so a single one would stop every consumer of its partition. The check applies
//! only to batches from producers. A batch that is already stored must stay readable for compaction and the tools.

use zstd::zstd_safe;

use super::compression::XERIAL_MAGIC;
use super::{BatchError, Compression};

const LZ4_MAGIC: u32 = 0x184d_2204;
// The flags of an LZ4 frame.
const LZ4_INDEPENDENT_BLOCKS: u8 = 0x20;
const LZ4_BLOCK_CHECKSUMS: u8 = 0x10;
const LZ4_CONTENT_SIZE: u8 = 0x08;
const LZ4_CONTENT_CHECKSUM: u8 = 0x04;
const LZ4_DICTIONARY: u8 = 0x01;
/// The top bit of a block's size says that the block is not compressed.
const LZ4_UNCOMPRESSED: u32 = 1 << 31;
const LZ4_END_MARK: u32 = 0;

const ZSTD_MAGIC: u32 = 0xfd2f_b528;
/// The flag of a zstd frame that declares no window size, and needs a window as large as its content.
const ZSTD_SINGLE_SEGMENT: u8 = 0x20;
/// The largest window that the zstd library's streaming decoder accepts by default.
const MAX_ZSTD_WINDOW_BYTES: u64 = 128 << 20;

const CUT_SHORT: &str = "its frame is cut short";

/// The result of a check. An error is the reason that goes into [`BatchError::Framing`].
type Checked<T = ()> = Result<T, &'static str>;

/// Checks the framing of `body`, the bytes after a batch's header, without decompressing it.
pub fn check_framing(codec: Compression, body: &[u8]) -> Result<(), BatchError> {
    let checked = match codec {
        Compression::None | Compression::Gzip => Ok(()),
        Compression::Snappy => check_snappy(body),
        Compression::Lz4 => check_lz4(body),
        Compression::Zstd => check_zstd(body),
    };
    checked.map_err(|reason| BatchError::Framing(codec, reason))
}

fn take<const N: usize>(rest: &mut &[u8]) -> Checked<[u8; N]> {
    let (taken, after) = rest.split_first_chunk().ok_or(CUT_SHORT)?;
    *rest = after;
    Ok(*taken)
}

fn skip(rest: &mut &[u8], len: usize) -> Checked {
    rest.split_off(..len).map(drop).ok_or(CUT_SHORT)
}

fn check_snappy(body: &[u8]) -> Checked {
    let Some(mut rest) = body.strip_prefix(XERIAL_MAGIC) else {
        return Ok(());
    };
    let version = i32::from_be_bytes(take(&mut rest)?);
    if version < 1 {
        Err("its framing has a version below 1")
    } else {
        Ok(())
    }
}

fn check_lz4(mut rest: &[u8]) -> Checked {
    if u32::from_le_bytes(take(&mut rest)?) != LZ4_MAGIC {
        return Err("it does not start with the magic number of a standard frame");
    }
    let [flags, _block_size] = take(&mut rest)?;
    let len_if = |flag: u8, len: usize| if flags & flag == 0 { 0 } else { len };
    if flags & LZ4_INDEPENDENT_BLOCKS == 0 {
        return Err("its blocks are linked, and must be independent");
    }
    if flags & LZ4_DICTIONARY != 0 {
        return Err("it needs a dictionary");
    }
    // The frame's header ends with an optional content size of 8 bytes, and one byte of checksum.
    skip(&mut rest, len_if(LZ4_CONTENT_SIZE, 8) + 1)?;
    let mut follows_empty_block = false;
    loop {
        match u32::from_le_bytes(take(&mut rest).or(Err("its frame has no end mark"))?) {
            LZ4_END_MARK => break,
            // Decoders disagree on whether an empty block ends the frame, so no data may follow one.
            _ if follows_empty_block => return Err("its frame goes on after an empty block"),
            1 => return Err("one of its compressed blocks is empty"),
            size => {
                follows_empty_block = size == LZ4_UNCOMPRESSED;
                skip(
                    &mut rest,
                    (size & !LZ4_UNCOMPRESSED) as usize + len_if(LZ4_BLOCK_CHECKSUMS, 4),
                )?;
            }
        }
    }
    skip(&mut rest, len_if(LZ4_CONTENT_CHECKSUM, 4))?;
    if rest.is_empty() {
        Ok(())
    } else {
        Err("more bytes follow the end of its frame")
    }
}

fn check_zstd(mut rest: &[u8]) -> Checked {
    while !rest.is_empty() {
        let len =
            zstd_safe::find_frame_compressed_size(rest).or(Err("its frame is malformed or cut short"))?;
        if zstd_window_bytes(rest)? > MAX_ZSTD_WINDOW_BYTES {
            return Err("it needs a window of more than 128 MiB");
        }
        skip(&mut rest, len)?;
    }
    Ok(())
}

/// Returns the window size that a zstd frame needs. The header is parsed by hand, because the library's own parser is
/// not part of its stable interface.
fn zstd_window_bytes(frame: &[u8]) -> Checked<u64> {
    let mut rest = frame;
    if u32::from_le_bytes(take(&mut rest)?) != ZSTD_MAGIC {
        // The only other kind of frame is a skippable one, which needs no window.
        return Ok(0);
    }
    let [flags, window] = take(&mut rest)?;
    if flags & ZSTD_SINGLE_SEGMENT != 0 {
        return zstd_safe::get_frame_content_size(frame)
            .ok()
            .flatten()
            .ok_or("its frame names no size");
    }
    // The window descriptor's upper five bits say how often 1 KiB is doubled, and its lower three bits add that many
    // eighths of the result (RFC 8878).
    let base_bytes = 1024 << (window >> 3);
    let eighths = u64::from(window & 7);
    Ok(base_bytes + base_bytes / 8 * eighths)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};

    use super::*;
    use crate::protocol::batch::{Decompressor, filler};
    use crate::protocol::ids::{LeaderEpoch, Offset};

    /// Returns bytes that fill several blocks, some of which do not compress.
    fn content() -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..200_000)
            .map(|at| if at < 100_000 { 7 } else { random.u8(..) })
            .collect()
    }

    fn lz4(info: FrameInfo) -> Vec<u8> {
        let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
        encoder.write_all(&content()).unwrap();
        encoder.finish().unwrap()
    }

    /// Returns a zstd frame whose window descriptor byte is `window`. The value `17 << 3` stands for 1 KiB doubled 17
    /// times, which is 128 MiB.
    fn zstd_with_window(window: u8) -> Vec<u8> {
        let mut frame = zstd::stream::encode_all(&content()[..], 1).unwrap();
        assert_eq!(frame[4] & ZSTD_SINGLE_SEGMENT, 0);
        frame[5] = window;
        frame
    }

    fn xerial(version: i32) -> Vec<u8> {
        let block = snap::raw::Encoder::new().compress_vec(&content()).unwrap();
        [
            XERIAL_MAGIC,
            &version.to_be_bytes(),
            &[0, 0, 0, 1],
            &(block.len() as u32).to_be_bytes(),
            &block,
        ]
        .concat()
    }

    fn read_stored(codec: Compression, body: &[u8]) -> Vec<u8> {
        let header = filler(Offset(0), Offset(0), LeaderEpoch(0))
            .with_compression(codec)
            .checksummed(body);
        Decompressor::new(1 << 20)
            .records(&header, &[&header.encode()[..], body].concat())
            .unwrap()
            .to_vec()
    }

    #[test]
    fn the_optional_parts_of_each_format_are_accepted() {
        let plain = lz4(FrameInfo::new());
        let skippable = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 9];
        let (blocks, end_mark) = plain.split_at(plain.len() - 4);
        let mut bodies = vec![
            (
                Compression::Lz4,
                [blocks, &LZ4_UNCOMPRESSED.to_le_bytes(), end_mark].concat(),
            ),
            (Compression::Zstd, zstd_with_window(17 << 3)),
            (
                Compression::Zstd,
                [&skippable[..], &zstd_with_window(11 << 3)].concat(),
            ),
            (Compression::Snappy, xerial(1)),
            (Compression::Snappy, xerial(1_i32.swap_bytes())),
        ];
        for choice in 0..16 {
            let info = FrameInfo::new()
                .block_size(if choice & 1 == 0 {
                    BlockSize::Max64KB
                } else {
                    BlockSize::Max4MB
                })
                .block_checksums(choice & 2 != 0)
                .content_checksum(choice & 4 != 0)
                .content_size((choice & 8 != 0).then_some(content().len() as u64));
            bodies.push((Compression::Lz4, lz4(info)));
        }
        for codec in Compression::ALL {
            let mut body = Vec::new();
            codec.compress(&content(), &mut body).unwrap();
            bodies.push((codec, body));
        }
        for (index, (codec, body)) in bodies.into_iter().enumerate() {
            assert_eq!(check_framing(codec, &body), Ok(()), "body {index}");
            assert!(read_stored(codec, &body) == content(), "body {index}");
        }
    }

    #[test]
    fn a_frame_that_consumers_cannot_read_is_refused_but_stays_readable_once_stored() {
        let plain = lz4(FrameInfo::new());
        let block = lz4_flex::block::compress(&content());
        let (blocks, end_mark) = plain.split_at(plain.len() - 4);
        let legacy = [
            &0x184c_2102_u32.to_le_bytes()[..],
            &(block.len() as u32).to_le_bytes(),
            &block,
        ]
        .concat();
        let empty = LZ4_UNCOMPRESSED.to_le_bytes();
        let one_byte = [1, 0, 0, 0x80, 9];
        let nothing = zstd::bulk::compress(&[], 1).unwrap();
        for (codec, body, words) in [
            (
                Compression::Lz4,
                lz4(FrameInfo::new().block_mode(BlockMode::Linked)),
                "linked",
            ),
            (Compression::Lz4, legacy, "magic number"),
            (Compression::Lz4, blocks.to_vec(), "no end mark"),
            (Compression::Lz4, plain.repeat(2), "more bytes follow"),
            (
                Compression::Lz4,
                [blocks, &empty, &one_byte, end_mark].concat(),
                "after an empty block",
            ),
            (
                Compression::Lz4,
                [blocks, &[1, 0, 0, 0, 0], end_mark].concat(),
                "is empty",
            ),
            (Compression::Zstd, zstd_with_window(17 << 3 | 1), "128 MiB"),
            (
                Compression::Zstd,
                [nothing, zstd_with_window(20 << 3)].concat(),
                "128 MiB",
            ),
            (Compression::Snappy, xerial(0), "version"),
        ] {
            let refusal = check_framing(codec, &body).expect_err(words).to_string();
            assert!(refusal.contains(words), "{refusal}");
            assert!(read_stored(codec, &body) == content(), "{words}");
        }
    }

    #[test]
    fn a_frame_that_is_cut_anywhere_is_refused() {
        for codec in [Compression::Lz4, Compression::Zstd] {
            let mut body = Vec::new();
            codec.compress(b"some records", &mut body).unwrap();
            assert!(
                (1..body.len()).all(|len| check_framing(codec, &body[..len]).is_err()),
                "{codec}"
            );
        }
    }
}
