//! The `Wire` trait for values that can be encoded and decoded, and the `Reader` and `Writer` that it works with.

mod primitives;

pub use primitives::{OverwritableErrorCode, Records, Secret};

/// The most array elements and tagged fields that one request may hold. An element takes as little as one byte on the
/// wire and around a hundred in memory, so a limit on the frame's size alone would let a request take far too much
/// memory.
pub const MAX_ELEMENTS: usize = 250_000;
/// The most memory that the array elements of a message may take under [`Reader::bulk`]. One partition's entry takes
/// about 200 bytes.
const MAX_BULK_BYTES: usize = 256 << 20;

/// The reason why some bytes are not a valid message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the message ends in the middle of a field")]
    Truncated,
    #[error("a field that must be present is null")]
    Null,
    #[error("a length is negative or too large")]
    Length,
    #[error("a string is not UTF-8")]
    Utf8,
    #[error("the message holds too many array elements")]
    TooManyElements,
    #[error("unknown {0}")]
    Unknown(&'static str),
}

type Result<T> = std::result::Result<T, DecodeError>;

/// A value that can be encoded and decoded in Kafka's wire format.
pub trait Wire: Default {
    /// Decodes into `self`, replacing the old value. Strings and arrays keep their buffers, so decoding into a used
    /// message of the same shape does not allocate for them.
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()>;

    fn write(&self, to: &mut Writer<'_>);

    /// Decodes a value that may be null, and returns whether it was present. This default is for structures, which are
    /// preceded by a byte that says so. Strings, bytes and arrays override it, and use a length of -1.
    fn read_nullable(&mut self, from: &mut Reader<'_>) -> Result<bool> {
        let present = from.value::<i8>()? >= 0;
        if present {
            self.read(from)?;
        }
        Ok(present)
    }

    /// Encodes a value that may be null, in the form that [`Wire::read_nullable`] reads.
    fn write_nullable(value: Option<&Self>, to: &mut Writer<'_>) {
        (if value.is_some() { 1i8 } else { -1 }).write(to);
        if let Some(value) = value {
            value.write(to);
        }
    }
}

/// The size of a decoded request, from which its memory use is estimated. Record batches stay in the frame and do not
/// count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DecodedSize {
    /// The number of array elements and tagged fields.
    pub elements: usize,
    /// The total length of the strings and opaque bytes.
    pub copied_bytes: usize,
}

/// Decodes values from a frame, in one version of a message, and limits how much memory they may take.
pub struct Reader<'a> {
    /// The bytes that have not been read yet.
    rest: &'a [u8],
    /// The position in the frame at which `rest` ends.
    end: usize,
    /// How many more array elements may be decoded, or how many more bytes of them if `counts_element_bytes` is set.
    elements_left: usize,
    /// Whether an element counts as its size in memory, and not as one.
    counts_element_bytes: bool,
    /// The total length of the strings and opaque bytes decoded so far.
    copied_bytes: usize,
    pub version: i16,
    /// Whether the version is flexible (KIP-482): lengths are varints, and structures end in tagged fields.
    pub flexible: bool,
}

impl<'a> Reader<'a> {
    pub fn new(frame: &'a [u8], version: i16, flexible: bool) -> Self {
        Self {
            rest: frame,
            end: frame.len(),
            elements_left: MAX_ELEMENTS,
            counts_element_bytes: false,
            copied_bytes: 0,
            version,
            flexible,
        }
    }

    /// Returns a [`Reader::bulk`] reader for a stored value that starts with its version as an `i16`. The reader takes
    /// that version, and stands at the byte after it.
    pub fn versioned(bytes: &'a [u8], first_flexible: i16) -> Result<Self> {
        let mut from = Self::new(bytes, 0, false).bulk();
        from.version = from.value()?;
        from.flexible = from.version >= first_flexible;
        Ok(from)
    }

    /// Replaces the limit of [`MAX_ELEMENTS`] by the wider [`MAX_BULK_BYTES`], for a message that may list every
    /// partition of a cluster.
    pub fn bulk(self) -> Self {
        Self {
            elements_left: MAX_BULK_BYTES,
            counts_element_bytes: true,
            ..self
        }
    }

    /// Removes the limit on elements. Use this only for checksummed data from local files, never for bytes from the
    /// network. An array whose element count is too high still reserves nothing, since memory grows only as elements
    /// really decode.
    pub fn trusted(self) -> Self {
        Self {
            elements_left: usize::MAX,
            ..self
        }
    }

    /// Returns the size of what has been decoded so far. It is valid only for a reader that is limited by
    /// [`MAX_ELEMENTS`], and not for a bulk or trusted one.
    #[inline]
    pub(super) fn decoded_size(&self) -> DecodedSize {
        DecodedSize {
            elements: MAX_ELEMENTS - self.elements_left,
            copied_bytes: self.copied_bytes,
        }
    }

    /// Decodes the next value.
    pub fn value<T: Wire>(&mut self) -> Result<T> {
        let mut value = T::default();
        value.read(self)?;
        Ok(value)
    }

    /// Returns the next `len` bytes, without copying them.
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or(DecodeError::Truncated)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(DecodeError::Truncated)?;
        self.rest = rest;
        Ok(*bytes)
    }

    /// Reads an unsigned varint.
    #[inline]
    pub fn varint(&mut self) -> Result<u32> {
        let mut value = 0u64;
        for shift in [0, 7, 14, 21, 28] {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return u32::try_from(value).map_err(|_| DecodeError::Length);
            }
        }
        Err(DecodeError::Length)
    }

    /// Reads a length or an element count, or returns `None` for null. `Fixed` is its integer type in versions that are
    /// not flexible. A length above the number of remaining bytes is an error.
    #[inline]
    fn length<Fixed: Wire + Into<i64>>(&mut self) -> Result<Option<usize>> {
        let length = if self.flexible {
            i64::from(self.varint()?) - 1
        } else {
            self.value::<Fixed>()?.into()
        };
        match usize::try_from(length) {
            Ok(length) if length > self.rest.len() => Err(DecodeError::Truncated),
            Ok(length) => Ok(Some(length)),
            Err(_) => Ok(None),
        }
    }

    /// Returns the bytes of the next string, or `None` for null. It neither copies them nor checks that they are UTF-8.
    #[inline]
    pub fn string_bytes(&mut self) -> Result<Option<&'a [u8]>> {
        match self.length::<i16>()? {
            Some(len) if len > i16::MAX as usize => Err(DecodeError::Length),
            Some(len) => self.take(len).map(Some),
            None => Ok(None),
        }
    }

    /// Reads the tagged fields that end a structure in a flexible version. It calls `field` with each tag and a reader
    /// for that field's bytes. `field` must ignore the tags that it does not know.
    #[inline]
    pub fn tagged_fields(&mut self, mut field: impl FnMut(u32, &mut Self) -> Result<()>) -> Result<()> {
        if !self.flexible {
            return Ok(());
        }
        let count = self.varint()? as usize;
        self.count_elements(count)?;
        for _ in 0..count {
            let tag = self.varint()?;
            let len = self.varint()? as usize;
            let bytes = self.take(len)?;
            let mut inner = Reader {
                rest: bytes,
                end: self.end - self.rest.len(),
                ..*self
            };
            field(tag, &mut inner)?;
            self.elements_left = inner.elements_left;
            self.copied_bytes = inner.copied_bytes;
        }
        Ok(())
    }

    /// Counts `elements` against the reader's limit, and fails if that is exceeded.
    #[inline]
    fn count_elements(&mut self, elements: usize) -> Result<()> {
        self.elements_left = self
            .elements_left
            .checked_sub(elements)
            .ok_or(DecodeError::TooManyElements)?;
        Ok(())
    }
}

/// Encodes values into a buffer, in one version of a message.
pub struct Writer<'a> {
    out: &'a mut Vec<u8>,
    marks: &'a mut Vec<usize>,
    hole_bytes: usize,
    pub version: i16,
    pub flexible: bool,
}

impl<'a> Writer<'a> {
    /// Returns a writer that appends to `out`. It pushes onto `marks` the position in `out` of each [`OverwritableErrorCode`], and
    /// of each hole, which is where the batches of a [`Records`] are left out.
    pub fn new(out: &'a mut Vec<u8>, marks: &'a mut Vec<usize>, version: i16, flexible: bool) -> Self {
        Self {
            out,
            marks,
            hole_bytes: 0,
            version,
            flexible,
        }
    }

    /// Returns the total size of the record batches that have been left out so far.
    pub fn hole_bytes(&self) -> usize {
        self.hole_bytes
    }

    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.out.extend_from_slice(bytes);
    }

    /// Writes an unsigned varint.
    #[inline]
    pub fn varint(&mut self, mut value: u32) {
        while value >= 0x80 {
            self.out.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.out.push(value as u8);
    }

    /// Writes the length of an array or of bytes, where `None` stands for null.
    #[inline]
    fn length(&mut self, length: Option<usize>) {
        let length = length.map_or(-1, |length| length as i32);
        if self.flexible {
            self.varint((length + 1) as u32)
        } else {
            length.write(self)
        }
    }

    /// Writes a string, truncated to the protocol's limit of 32,767 bytes. An error message can exceed that limit when
    /// it quotes a name that is itself of the greatest length.
    pub fn string(&mut self, text: Option<&str>) {
        let text = text.map(|text| &text[..text.floor_char_boundary(i16::MAX as usize)]);
        if self.flexible {
            self.length(text.map(str::len));
        } else {
            text.map_or(-1, |text| text.len() as i16).write(self);
        }
        self.bytes(text.unwrap_or_default().as_bytes());
    }

    /// Writes one tagged field: its tag, its length and its value.
    pub fn tagged_field(&mut self, tag: u32, value: &impl Wire) {
        self.varint(tag);
        let start = self.out.len();
        value.write(self);
        let len = self.out.len() - start;
        self.varint(len as u32);
        // The length was known only after the value had been written, so swap the two.
        self.out[start..].rotate_left(len);
    }
}
