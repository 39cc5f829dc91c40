//! Compresses and decompresses records with Kafka's four codecs. Decompression always has a size limit, because a small
//! batch can expand to gigabytes.

use std::fmt;
use std::io::{self, Read, Write};
use std::str::FromStr;

use zstd::zstd_safe::{self, DCtx, zstd_sys::ZSTD_ErrorCode};

use super::{BatchError, Header};

/// The first bytes of the xerial framing, which Java's snappy library puts around raw snappy blocks.
pub(super) const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_LEN: usize = 16;
/// The most that a snappy block can expand. Snappy's densest element turns 3 bytes into 64, and 22 is that ratio
/// rounded up. A block that claims a higher ratio is invalid, and is rejected before memory is allocated for it.
const SNAPPY_MAX_RATIO: usize = 22;

/// The size limit for decompressing a batch that is already stored. No setting lets a producer send more, so a batch
/// stays readable whichever limit it was accepted under. The fuzzer has a low limit, because it forbids large
/// allocations.
pub const MAX_STORED_RECORDS_BYTES: usize = if cfg!(fuzzing) {
    64 << 10
} else {
    i32::MAX as usize
};
/// The most that is reserved for the first attempt to decompress a batch in zstd.
const FIRST_ZSTD_ATTEMPT_BYTES: usize = 64 << 20;

/// A compression codec. The discriminants are the values in a batch's attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

impl Compression {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    /// Appends the compressed form of `records` to `out`.
    pub fn compress(self, records: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::None => out.extend_from_slice(records),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::default());
                encoder.write_all(records)?;
                encoder.finish()?;
            }
            Self::Snappy => out.extend(snap::raw::Encoder::new().compress_vec(records)?),
            Self::Lz4 => {
                let frame = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
                let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame, out);
                encoder.write_all(records)?;
                encoder.finish()?;
            }
            Self::Zstd => out.extend(zstd::bulk::compress(records, zstd::DEFAULT_COMPRESSION_LEVEL)?),
        }
        Ok(())
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Compression {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL
            .into_iter()
            .find(|codec| codec.name() == name)
            .ok_or("expected none, gzip, snappy, lz4 or zstd")
    }
}

/// Decompresses batches into one reused buffer, and rejects a batch that expands beyond a size limit.
pub struct Decompressor {
    max_bytes: usize,
    buffer: Vec<u8>,
    zstd: Option<DCtx<'static>>,
}

impl Decompressor {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            buffer: Vec::new(),
            zstd: None,
        }
    }

    /// Returns the uncompressed records of `batch`, which is the bytes that `header` was parsed from. An uncompressed
    /// batch is not copied.
    pub fn records<'a>(&'a mut self, header: &Header, batch: &'a [u8]) -> Result<&'a [u8], BatchError> {
        let body = batch
            .get(Header::LEN..header.size_bytes)
            .ok_or(BatchError::NotOneBatch)?;
        let codec = header.compression()?;
        self.buffer.clear();
        let fits = match codec {
            Compression::None => return Ok(body),
            Compression::Gzip => self.read_stream(flate2::bufread::MultiGzDecoder::new(body)),
            Compression::Snappy => self.snappy(body),
            Compression::Lz4 => self.read_stream(lz4_flex::frame::FrameDecoder::new(body)),
            Compression::Zstd => self.zstd(body),
        };
        match fits {
            Ok(true) => Ok(&self.buffer),
            Ok(false) => Err(BatchError::DecompressedTooLarge(self.max_bytes)),
            Err(error) => Err(BatchError::Undecodable(codec, error.to_string())),
        }
    }

    // Each of the following methods decompresses into the buffer, and returns whether the records fit within the limit.

    fn read_stream(&mut self, decoder: impl Read) -> io::Result<bool> {
        let mut limited = decoder.take(self.max_bytes as u64);
        limited.read_to_end(&mut self.buffer)?;
        // If the output has reached the limit exactly, it fits only if no further byte follows.
        Ok(limited.limit() > 0 || limited.into_inner().read(&mut [0])? == 0)
    }

    fn snappy(&mut self, body: &[u8]) -> io::Result<bool> {
        if !body.starts_with(XERIAL_MAGIC) {
            return self.snappy_block(body);
        }
        let cut_short = || io::Error::other("a block is cut short");
        let mut rest = body.get(XERIAL_HEADER_LEN..).ok_or_else(cut_short)?;
        while !rest.is_empty() {
            let (len, blocks) = rest.split_first_chunk().ok_or_else(cut_short)?;
            let len = u32::from_be_bytes(*len) as usize;
            let (block, after_block) = blocks.split_at_checked(len).ok_or_else(cut_short)?;
            rest = after_block;
            if !self.snappy_block(block)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn snappy_block(&mut self, block: &[u8]) -> io::Result<bool> {
        let start = self.buffer.len();
        let len = snap::raw::decompress_len(block)?;
        if len > block.len() * SNAPPY_MAX_RATIO {
            return Err(io::Error::other("a block claims more bytes than it can hold"));
        }
        if start + len > self.max_bytes {
            return Ok(false);
        }
        self.buffer.resize(start + len, 0);
        snap::raw::Decoder::new().decompress(block, &mut self.buffer[start..])?;
        Ok(true)
    }

    /// Decompresses zstd in one call, which uses the output as its window. A streaming decoder would allocate whatever
    /// window size the frame asks for. Reserving much is cheap, since the buffer's pages take no memory until they are
    /// written. The kernel may refuse to reserve gigabytes, though, so the buffer grows only if it proves too small.
    fn zstd(&mut self, body: &[u8]) -> io::Result<bool> {
        const TOO_SMALL: usize = (ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall as usize).wrapping_neg();
        let context = self.zstd.get_or_insert_with(DCtx::create);
        let mut wanted_bytes = FIRST_ZSTD_ATTEMPT_BYTES;
        loop {
            self.buffer.reserve_exact(wanted_bytes.min(self.max_bytes));
            match context.decompress(&mut self.buffer, body) {
                Ok(len) => return Ok(len <= self.max_bytes),
                Err(TOO_SMALL) if self.buffer.capacity() >= self.max_bytes => return Ok(false),
                Err(TOO_SMALL) => wanted_bytes = 4 * std::mem::take(&mut self.buffer).capacity(),
                Err(code) => return Err(io::Error::other(zstd_safe::get_error_name(code))),
            }
        }
    }
}
