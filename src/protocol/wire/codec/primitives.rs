//! The wire forms of the protocol's primitive types: numbers, strings, arrays, bytes and record sets.

use super::{DecodeError, Reader, Result, Wire, Writer};
use crate::protocol::ids::{BrokerId, LeaderEpoch, NodeId, Offset, ProducerId, ShardId, Uuid};
use crate::protocol::wire::ErrorCode;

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
        from.copied_bytes += bytes.len();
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
        from.copied_bytes += len;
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
