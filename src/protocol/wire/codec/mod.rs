//! What it takes to have a wire form, and the reader and writer that carry a message's version.

mod primitives;

pub use primitives::{Bytes, LateError, Records, Secret};

/// The most array elements that one request may hold. An element takes as little as one byte on the
/// wire and around a hundred in memory, so the frame's size alone is too weak a bound.
pub const MAX_ELEMENTS: usize = 250_000;
/// What the elements of a message about a whole cluster may take in memory. A partition takes about 200.
const MAX_BULK_BYTES: usize = 256 << 20;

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

/// A value with a wire form.
pub trait Wire: Default {
    /// Decodes over the old value and keeps its buffers, so that a reused message allocates nothing.
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()>;

    fn write(&self, to: &mut Writer<'_>);

    /// Decodes a value that may be null, and says whether it was there. Structures have a marker byte.
    fn read_nullable(&mut self, from: &mut Reader<'_>) -> Result<bool> {
        let present = from.value::<i8>()? >= 0;
        if present {
            self.read(from)?;
        }
        Ok(present)
    }

    fn write_nullable(value: Option<&Self>, to: &mut Writer<'_>) {
        (if value.is_some() { 1i8 } else { -1 }).write(to);
        if let Some(value) = value {
            value.write(to);
        }
    }
}

/// How much a request has decoded to. Records stay in the frame, and are no part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DecodedSize {
    pub elements: usize,
    pub copied_bytes: usize,
}

pub struct Reader<'a> {
    rest: &'a [u8],
    /// Where `rest` ends in the frame.
    end: usize,
    elements_left: usize,
    /// An element counts as its size in memory, and not as one.
    weighs_elements: bool,
    /// Of the strings and opaque bytes so far.
    copied_bytes: usize,
    pub version: i16,
    /// Whether lengths are varints and structures end in tagged fields.
    pub flexible: bool,
}

impl<'a> Reader<'a> {
    pub fn new(frame: &'a [u8], version: i16, flexible: bool) -> Self {
        Self {
            rest: frame,
            end: frame.len(),
            elements_left: MAX_ELEMENTS,
            weighs_elements: false,
            copied_bytes: 0,
            version,
            flexible,
        }
    }

    /// For a stored value that opens with its version.
    pub fn versioned(bytes: &'a [u8], first_flexible: i16) -> Result<Self> {
        let mut from = Self::new(bytes, 0, false).bulk();
        from.version = from.value()?;
        from.flexible = from.version >= first_flexible;
        Ok(from)
    }

    /// Replaces [`MAX_ELEMENTS`] by a wider bound, for a message that may list every partition.
    pub fn bulk(self) -> Self {
        Self { elements_left: MAX_BULK_BYTES, weighs_elements: true, ..self }
    }

    /// Lifts [`MAX_ELEMENTS`], for a node's own files and never for bytes from the network.
    /// Memory still grows only with the elements that are really there.
    pub fn trusted(self) -> Self {
        Self { elements_left: usize::MAX, ..self }
    }

    /// For a reader that is bounded by [`MAX_ELEMENTS`].
    #[inline]
    pub(super) fn decoded_size(&self) -> DecodedSize {
        DecodedSize { elements: MAX_ELEMENTS - self.elements_left, copied_bytes: self.copied_bytes }
    }

    pub fn value<T: Wire>(&mut self) -> Result<T> {
        let mut value = T::default();
        value.read(self)?;
        Ok(value)
    }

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

    #[inline]
    fn varint(&mut self) -> Result<u32> {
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

    /// Reads a length, or `None` for null. `Fixed` is its type in the versions that are not flexible.
    #[inline]
    fn length<Fixed: Wire + Into<i64>>(&mut self) -> Result<Option<usize>> {
        let length =
            if self.flexible { i64::from(self.varint()?) - 1 } else { self.value::<Fixed>()?.into() };
        match usize::try_from(length) {
            Ok(length) if length > self.rest.len() => Err(DecodeError::Truncated),
            Ok(length) => Ok(Some(length)),
            Err(_) => Ok(None),
        }
    }

    /// Borrows a string's bytes, unchecked.
    #[inline]
    pub fn string_bytes(&mut self) -> Result<Option<&'a [u8]>> {
        match self.length::<i16>()? {
            Some(len) if len > i16::MAX as usize => Err(DecodeError::Length),
            Some(len) => self.take(len).map(Some),
            None => Ok(None),
        }
    }

    /// Reads the tagged fields that end a flexible structure. `field` ignores the tags it does not know.
    #[inline]
    pub fn tagged_fields(&mut self, mut field: impl FnMut(u32, &mut Self) -> Result<()>) -> Result<()> {
        if !self.flexible {
            return Ok(());
        }
        let count = self.varint()? as usize;
        self.spend(count)?;
        for _ in 0..count {
            let tag = self.varint()?;
            let len = self.varint()? as usize;
            let bytes = self.take(len)?;
            let mut inner = Reader { rest: bytes, end: self.end - self.rest.len(), ..*self };
            field(tag, &mut inner)?;
            (self.elements_left, self.copied_bytes) = (inner.elements_left, inner.copied_bytes);
        }
        Ok(())
    }

    #[inline]
    fn spend(&mut self, elements: usize) -> Result<()> {
        self.elements_left = self.elements_left.checked_sub(elements).ok_or(DecodeError::TooManyElements)?;
        Ok(())
    }
}

pub struct Writer<'a> {
    out: &'a mut Vec<u8>,
    marks: &'a mut Vec<usize>,
    hole_bytes: usize,
    pub version: i16,
    pub flexible: bool,
}

impl<'a> Writer<'a> {
    /// Appends to `out`. The place in `out` of each [`Records`] hole and [`LateError`] goes to `marks`.
    pub fn new(out: &'a mut Vec<u8>, marks: &'a mut Vec<usize>, version: i16, flexible: bool) -> Self {
        Self { out, marks, hole_bytes: 0, version, flexible }
    }

    /// The total size of the holes left so far.
    pub fn hole_bytes(&self) -> usize {
        self.hole_bytes
    }

    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.out.extend_from_slice(bytes);
    }

    #[inline]
    pub fn varint(&mut self, mut value: u32) {
        while value >= 0x80 {
            self.out.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.out.push(value as u8);
    }

    #[inline]
    fn length(&mut self, length: Option<usize>) {
        let length = length.map_or(-1, |length| length as i32);
        if self.flexible { self.varint((length + 1) as u32) } else { length.write(self) }
    }

    /// Writes a string, cut to the protocol's limit: an error message may quote a name of full length.
    pub fn string(&mut self, text: Option<&str>) {
        let text = text.map(|text| &text[..text.floor_char_boundary(i16::MAX as usize)]);
        if self.flexible {
            self.length(text.map(str::len));
        } else {
            text.map_or(-1, |text| text.len() as i16).write(self);
        }
        self.bytes(text.unwrap_or_default().as_bytes());
    }

    pub fn tagged_field(&mut self, tag: u32, value: &impl Wire) {
        self.varint(tag);
        let start = self.out.len();
        value.write(self);
        let len = self.out.len() - start;
        self.varint(len as u32);
        self.out[start..].rotate_left(len);
    }
}
