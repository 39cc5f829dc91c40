//! The protocol's primitive types, and the reader and writer that carry a message's version.

use crate::ids::{BrokerId, LeaderEpoch, NodeId, Offset, ProducerId, ShardId, Uuid};
use crate::wire::ErrorCode;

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

pub struct Reader<'a> {
    rest: &'a [u8],
    /// Where `rest` ends in the frame.
    end: usize,
    elements_left: usize,
    /// An element counts as its size in memory, and not as one.
    weighs_elements: bool,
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
            self.elements_left = inner.elements_left;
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

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            #[inline]
            fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
                *self = Self::from_be_bytes(from.array()?);
                Ok(())
            }

            #[inline]
            fn write(&self, to: &mut Writer<'_>) {
                to.bytes(&self.to_be_bytes());
            }
        }
    )*};
}
numbers!(i8, u8, i16, u16, i32, u32, i64, u64, f64);

macro_rules! wrappers {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            #[inline]
            fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
                self.0.read(from)
            }

            #[inline]
            fn write(&self, to: &mut Writer<'_>) {
                self.0.write(to);
            }
        }
    )*};
}
wrappers!(Offset, LeaderEpoch, BrokerId, NodeId, ShardId, ProducerId, ErrorCode);

impl Wire for () {
    fn read(&mut self, _: &mut Reader<'_>) -> Result<()> {
        Ok(())
    }

    fn write(&self, _: &mut Writer<'_>) {}
}

impl Wire for bool {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        *self = from.value::<u8>()? != 0;
        Ok(())
    }

    fn write(&self, to: &mut Writer<'_>) {
        u8::from(*self).write(to);
    }
}

impl Wire for Uuid {
    #[inline]
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        self.0 = from.array()?;
        Ok(())
    }

    #[inline]
    fn write(&self, to: &mut Writer<'_>) {
        to.bytes(&self.0);
    }
}

impl Wire for String {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        self.read_nullable(from)?.then_some(()).ok_or(DecodeError::Null)
    }

    fn write(&self, to: &mut Writer<'_>) {
        to.string(Some(self));
    }

    fn read_nullable(&mut self, from: &mut Reader<'_>) -> Result<bool> {
        let Some(bytes) = from.string_bytes()? else { return Ok(false) };
        self.clear();
        self.push_str(std::str::from_utf8(bytes).map_err(|_| DecodeError::Utf8)?);
        Ok(true)
    }

    fn write_nullable(value: Option<&Self>, to: &mut Writer<'_>) {
        to.string(value.map(String::as_str));
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        self.read_nullable(from)?.then_some(()).ok_or(DecodeError::Null)
    }

    fn write(&self, to: &mut Writer<'_>) {
        Self::write_nullable(Some(self), to);
    }

    fn read_nullable(&mut self, from: &mut Reader<'_>) -> Result<bool> {
        let Some(count) = from.length::<i32>()? else { return Ok(false) };
        from.spend(if from.weighs_elements { count * size_of::<T>().max(1) } else { count })?;
        self.truncate(count);
        for element in self.iter_mut() {
            element.read(from)?;
        }
        // The count reserves nothing: the vector grows as elements really decode.
        while self.len() < count {
            self.push(from.value()?);
        }
        Ok(true)
    }

    fn write_nullable(value: Option<&Self>, to: &mut Writer<'_>) {
        to.length(value.map(Vec::len));
        for element in value.into_iter().flatten() {
            element.write(to);
        }
    }
}

impl<T: Wire> Wire for Option<T> {
    #[inline]
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        if !self.get_or_insert_default().read_nullable(from)? {
            *self = None;
        }
        Ok(())
    }

    #[inline]
    fn write(&self, to: &mut Writer<'_>) {
        T::write_nullable(self.as_ref(), to);
    }
}

/// Opaque bytes, which count as one element however many they are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bytes(pub Vec<u8>);

impl Wire for Bytes {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        self.read_nullable(from)?.then_some(()).ok_or(DecodeError::Null)
    }

    fn write(&self, to: &mut Writer<'_>) {
        Self::write_nullable(Some(self), to);
    }

    fn read_nullable(&mut self, from: &mut Reader<'_>) -> Result<bool> {
        let Some(len) = from.length::<i32>()? else { return Ok(false) };
        from.take(len)?.clone_into(&mut self.0);
        Ok(true)
    }

    fn write_nullable(value: Option<&Self>, to: &mut Writer<'_>) {
        to.length(value.map(|bytes| bytes.0.len()));
        to.bytes(value.map_or(&[], |bytes| &bytes.0));
    }
}

/// Bytes that hold a password or stand in for one. They are never printed.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(pub Vec<u8>);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<secret>")
    }
}

impl Wire for Secret {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        self.0 = from.value::<Bytes>()?.0;
        Ok(())
    }

    fn write(&self, to: &mut Writer<'_>) {
        to.length(Some(self.0.len()));
        to.bytes(&self.0);
    }
}

/// Stands for record batches. A null set decodes as an empty one, and none is ever encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Records {
    /// Where the bytes start in the frame that was decoded.
    pub start: usize,
    pub len: usize,
}

impl Records {
    /// A hole of `len` bytes, for encoding.
    pub fn hole(len: usize) -> Self {
        Self { start: 0, len }
    }

    /// The bytes themselves. `frame` must be the frame that this was decoded from.
    pub fn in_frame(self, frame: &[u8]) -> &[u8] {
        &frame[self.start..self.start + self.len]
    }
}

impl Wire for Records {
    #[inline]
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        self.len = from.length::<i32>()?.unwrap_or(0);
        self.start = from.end - from.rest.len();
        from.take(self.len).map(drop)
    }

    /// Leaves a mark even when empty, so that marks and record sets pair up in order.
    #[inline]
    fn write(&self, to: &mut Writer<'_>) {
        to.length(Some(self.len));
        to.marks.push(to.out.len());
        to.hole_bytes += self.len;
    }
}

/// An error code that leaves a mark, so that it can still be changed after its reply was encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LateError(pub ErrorCode);

impl Wire for LateError {
    #[inline]
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        self.0.read(from)
    }

    #[inline]
    fn write(&self, to: &mut Writer<'_>) {
        to.marks.push(to.out.len());
        self.0.write(to);
    }
}
