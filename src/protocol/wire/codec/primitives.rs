//! Implements `Wire` for the protocol's primitive types: numbers, strings, arrays, bytes and record sets.

use bytes::Bytes;

use super::{DecodeError, Reader, Result, Wire, Writer};
use crate::protocol::ids::{
    BrokerId, LeaderEpoch, NodeEpoch, NodeId, Offset, PartitionIndex, ProducerId, RaftId, ShardId, Uuid,
};
use crate::protocol::wire::ErrorCode;

/// Implements `Wire` for numbers, which are big-endian.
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

/// Implements `Wire` for types that wrap one number.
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
wrappers!(
    Offset,
    LeaderEpoch,
    BrokerId,
    NodeId,
    ShardId,
    ProducerId,
    PartitionIndex,
    NodeEpoch,
    RaftId,
    ErrorCode
);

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
        let Some(bytes) = from.string_bytes()? else {
            return Ok(false);
        };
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
        let Some(count) = from.length::<i32>()? else {
            return Ok(false);
        };
        from.count_elements(if from.counts_element_bytes {
            count * size_of::<T>().max(1)
        } else {
            count
        })?;
        self.truncate(count);
        for element in self.iter_mut() {
            element.read(from)?;
        }
        // Do not reserve memory by the count, which the sender may have inflated. The vector grows only as elements
        // really decode.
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

impl<T: Wire> Wire for Box<T> {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        (**self).read(from)
    }

    fn write(&self, to: &mut Writer<'_>) {
        (**self).write(to);
    }
}

/// Opaque bytes. Unlike a `Vec<u8>`, they do not count one by one against the limit on array elements.
impl Wire for Bytes {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        self.read_nullable(from)?.then_some(()).ok_or(DecodeError::Null)
    }

    fn write(&self, to: &mut Writer<'_>) {
        Self::write_nullable(Some(self), to);
    }

    fn read_nullable(&mut self, from: &mut Reader<'_>) -> Result<bool> {
        let Some(len) = from.length::<i32>()? else {
            return Ok(false);
        };
        *self = Bytes::copy_from_slice(from.take(len)?);
        from.copied_bytes += len;
        Ok(true)
    }

    fn write_nullable(value: Option<&Self>, to: &mut Writer<'_>) {
        to.length(value.map(Bytes::len));
        to.bytes(value.map_or(&[], |bytes| bytes));
    }
}

/// Bytes that hold a password, or something derived from one. `Debug` does not print them.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(pub Vec<u8>);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<secret>")
    }
}

impl Wire for Secret {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<()> {
        self.0 = from.value::<Bytes>()?.into();
        Ok(())
    }

    fn write(&self, to: &mut Writer<'_>) {
        to.length(Some(self.0.len()));
        to.bytes(&self.0);
    }
}

/// The place of a message's record batches, which the codec does not copy. A null record set decodes as an empty one,
/// and null is never encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Records {
    /// The position of the batches in the frame that was decoded. Encoding ignores it.
    pub start: usize,
    pub len: usize,
}

impl Records {
    /// Returns a placeholder for `len` bytes of batches. The encoder leaves those bytes out, and the caller must send
    /// them at the position that [`Writer::new`] describes.
    pub fn hole(len: usize) -> Self {
        Self { start: 0, len }
    }

    /// Returns the batches' bytes. `frame` must be the frame that this value was decoded from.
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

    /// Writes the length, and pushes the position where the batches belong onto the writer's `marks`. An empty record
    /// set gets a mark too, so that the caller can pair marks with record sets in order.
    #[inline]
    fn write(&self, to: &mut Writer<'_>) {
        to.length(Some(self.len));
        to.marks.push(to.out.len());
        to.hole_bytes += self.len;
    }
}

/// An error code whose position is pushed onto the `marks` of [`Writer::new`], so that the code can be overwritten
/// after the response has been encoded. A Produce response is encoded before its appends are committed, and an append
/// can still fail while it waits for replication.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OverwritableErrorCode(pub ErrorCode);

impl Wire for OverwritableErrorCode {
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
