//! A shard's reusable memory: the pool of byte buffers that its sockets and logs share, and the decompression of
//! batches.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use crate::protocol::batch::{BatchError, Compression, Decompressor, Header};
use crate::runtime::env::{BufferPool, Disk, Lock};

/// The most that is decompressed on the shard's own thread, which takes a few milliseconds. A batch with more goes to a
/// helper thread.
const INLINE_INFLATE_BYTES: usize = 4 << 20;
/// The most that is filtered or recompressed on the shard's own thread. A larger batch goes to a helper thread, and so
/// does any batch in gzip, the slowest codec.
const INLINE_HEAVY_WORK_BYTES: usize = 32 << 10;

/// The buffers of one shard. It dereferences to its [`BufferPool`].
pub struct ShardBuffers<D: Disk> {
    pool: Rc<BufferPool>,
    /// Decompresses small batches into a buffer that it reuses.
    inflater: RefCell<Decompressor>,
    /// Held while a helper thread has a batch, so that a shard holds only one large decompressed batch at a time.
    offloading: Lock,
    runtime: PhantomData<D>,
}

impl<D: Disk> Deref for ShardBuffers<D> {
    type Target = BufferPool;

    #[inline]
    fn deref(&self) -> &BufferPool {
        &self.pool
    }
}

impl<D: Disk> ShardBuffers<D> {
    /// Creates the buffers. `max_decompressed_bytes` is the value of `raudal.max.decompressed.bytes`.
    pub fn new(pool: Rc<BufferPool>, max_decompressed_bytes: usize) -> Self {
        Self {
            pool,
            inflater: Decompressor::new(INLINE_INFLATE_BYTES.min(max_decompressed_bytes)).into(),
            offloading: Lock::default(),
            runtime: PhantomData,
        }
    }

    /// Returns a decoder that refuses a batch if it decompresses to more than `max_bytes`.
    #[inline]
    pub fn decoder(&self, max_bytes: usize) -> BatchDecoder<'_, D> {
        BatchDecoder {
            buffers: self,
            max_bytes,
            helper_time: Cell::default(),
        }
    }
}

/// Gives access to the records of batches, and decompresses them in a shard's buffers.
pub struct BatchDecoder<'a, D: Disk> {
    buffers: &'a ShardBuffers<D>,
    /// The most that one batch may decompress to.
    max_bytes: usize,
    helper_time: Cell<Duration>,
}

impl<D: Disk> BatchDecoder<'_, D> {
    /// Returns how long helper threads have worked for this decoder.
    #[inline]
    pub fn helper_time(&self) -> Duration {
        self.helper_time.get()
    }

    /// Calls `inspect` with a batch's header, its bytes and its uncompressed records, and returns the result. If the
    /// batch decompresses to more than [`INLINE_INFLATE_BYTES`], the call runs on a helper thread, so that it does not
    /// hold up the shard.
    pub async fn with_records<T: Send + 'static>(
        &self,
        header: Header,
        batch: &[u8],
        inspect: impl Fn(Header, &[u8], &[u8]) -> Result<T, BatchError> + Send + 'static,
    ) -> Result<T, BatchError> {
        match self.buffers.inflater.borrow_mut().records(&header, batch) {
            Err(BatchError::DecompressedTooLarge(tried_bytes)) if tried_bytes < self.max_bytes => {}
            records => return inspect(header, batch, records?),
        }
        self.on_helper_thread(header, batch, inspect).await
    }

    /// Like [`Self::with_records`], for work that costs much more than reading the records, such as compressing them
    /// again. It moves to a helper thread at a much smaller size.
    pub async fn with_records_heavy<T: Send + 'static>(
        &self,
        header: Header,
        batch: &[u8],
        work: impl Fn(Header, &[u8], &[u8]) -> Result<T, BatchError> + Send + 'static,
    ) -> Result<T, BatchError> {
        if header.compression()? != Compression::Gzip
            && batch.len() <= INLINE_HEAVY_WORK_BYTES
            && let Ok(records) = self.buffers.inflater.borrow_mut().records(&header, batch)
            && records.len() <= INLINE_HEAVY_WORK_BYTES
        {
            return work(header, batch, records);
        }
        self.on_helper_thread(header, batch, work).await
    }

    /// Decompresses a copy of the batch on a helper thread, and calls `work` there.
    async fn on_helper_thread<T: Send + 'static>(
        &self,
        header: Header,
        batch: &[u8],
        work: impl Fn(Header, &[u8], &[u8]) -> Result<T, BatchError> + Send + 'static,
    ) -> Result<T, BatchError> {
        let max_bytes = self.max_bytes;
        let _only_one = self.buffers.offloading.acquire().await;
        let batch = batch.to_vec();
        let start = D::now();
        let result = D::offload(move || {
            work(
                header,
                &batch,
                Decompressor::new(max_bytes).records(&header, &batch)?,
            )
        })
        .await;
        self.helper_time.update(|time| time + (D::now() - start));
        result
    }
}
