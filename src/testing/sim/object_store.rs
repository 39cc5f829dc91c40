//! A simulated object store, which all hosts share. It can fail, delay and repeat requests.
//!
//! A change is carried out by a task of the test's host. So it can take effect after its sender has been told of a
//! failure, or has been killed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;

use super::{Sim, SimHost, delay, world};
use crate::runtime::env::StoreErrorKind::{Invalid, LocalFile, NotFound, Unavailable};
use crate::runtime::env::{Disk, File, ObjectInfo, ObjectStore, Open, Runtime, StoreError};

/// The longest that a request is held up, and so the longest after which a change or its repetition takes effect.
pub const MAX_DELAY: Duration = Duration::from_secs(3);

pub struct SimObject {
    pub bytes: Bytes,
    pub modified_ms: i64,
}

/// The contents of the store, and its faults.
#[derive(Default)]
pub struct SimBucket {
    pub objects: BTreeMap<String, SimObject>,
    /// Whether every request fails, with no effect.
    pub is_down: bool,
    /// The share of the requests that meet a [`Fault`], in thousandths.
    pub fault_rate: u32,
    /// The time that is added to every request.
    pub latency: Duration,
    /// How many ranges have been written to local files, as the cache of remote reads does.
    pub downloads_to_files: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fault {
    /// The request fails and has no effect.
    Lost,
    /// The request is slow to arrive.
    Delayed,
    /// The answer is slow to arrive, and so may be out of date.
    AnswerDelayed,
    /// The request takes effect, and yet fails.
    AnswerLost,
    /// The request fails, and takes effect later.
    Late,
    /// The request succeeds, and takes effect once more later, as a first attempt does that a retry has overtaken.
    Repeated,
}

fn choose_fault() -> Option<Fault> {
    use Fault::*;
    const ALL: [Fault; 6] = [Lost, Delayed, AnswerDelayed, AnswerLost, Late, Repeated];
    world(|world| {
        if world.bucket.is_down {
            return Some(Lost);
        }
        (world.random.u32(..1000) < world.bucket.fault_rate).then(|| ALL[world.random.usize(..ALL.len())])
    })
}

async fn long_delay() {
    Sim::sleep(world(|world| MAX_DELAY.mul_f64(world.random.f64().powi(3)))).await;
}

/// Carries out `request` on the store's contents, with a random fault or none.
async fn send<T>(
    request: impl Fn(&mut SimBucket, i64) -> Result<T, StoreError> + 'static,
) -> Result<T, StoreError> {
    let carry_out = move || {
        world(|world| {
            let now_ms = world.true_wall_ms();
            request(&mut world.bucket, now_ms)
        })
    };
    Sim::sleep(world(|world| world.bucket.latency + world.latency())).await;
    let fault = choose_fault();
    if fault == Some(Fault::Delayed) {
        long_delay().await;
    }
    let answer = (!matches!(fault, Some(Fault::Lost | Fault::Late))).then(&carry_out);
    if matches!(fault, Some(Fault::Late | Fault::Repeated)) {
        SimHost::TEST.spawn(async move {
            long_delay().await;
            let _ = carry_out();
        });
    }
    if fault == Some(Fault::AnswerDelayed) {
        long_delay().await;
    }
    delay().await;
    let answer = answer.filter(|_| fault != Some(Fault::AnswerLost));
    answer.unwrap_or_else(|| Err(Unavailable.because("simulated failure of the object store")))
}

impl SimBucket {
    pub fn bytes_of(&self, name: &str) -> Result<Bytes, StoreError> {
        let bytes = self.objects.get(name).map(|object| object.bytes.clone());
        bytes.ok_or_else(|| NotFound.because(format_args!("{name} does not exist")))
    }

    /// Returns each object below `dir`, with its name and the part of that which follows `dir`.
    fn below(&self, dir: &str) -> impl Iterator<Item = (&String, &str, &SimObject)> {
        let prefix = if dir.is_empty() {
            String::new()
        } else {
            format!("{dir}/")
        };
        let from_prefix = self.objects.range(prefix.clone()..);
        from_prefix.map_while(move |(name, object)| Some((name, name.strip_prefix(&prefix)?, object)))
    }
}

/// A handle on the simulation's store.
#[derive(Clone, Copy)]
pub struct SimObjectStore;

impl ObjectStore for SimObjectStore {
    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), StoreError> {
        tracing::debug!("putting {name}");
        let name = name.to_owned();
        send(move |bucket, modified_ms| {
            let object = SimObject {
                bytes: bytes.clone(),
                modified_ms,
            };
            let replaced = bucket.objects.insert(name.clone(), object);
            assert!(
                replaced.is_none_or(|replaced| replaced.bytes == bytes),
                "{name} was overwritten with other content"
            );
            Ok(())
        })
        .await
    }

    async fn get(&self, name: &str, max_bytes: u64) -> Result<Bytes, StoreError> {
        let name = name.to_owned();
        let bytes = send(move |bucket, _| bucket.bytes_of(&name)).await?;
        let fits = bytes.len() as u64 <= max_bytes;
        fits.then_some(bytes)
            .ok_or_else(|| Invalid.because("the object is too large"))
    }

    async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes, StoreError> {
        let bytes = self.get(name, u64::MAX).await?;
        let fits = !range.is_empty() && range.end <= bytes.len() as u64;
        fits.then(|| bytes.slice(range.start as usize..range.end as usize))
            .ok_or_else(|| Invalid.because("the object lacks the range"))
    }

    async fn get_to_file<T: Send + 'static>(
        &self,
        name: &str,
        range: Range<u64>,
        path: &Path,
        check: impl FnOnce(&[u8]) -> Result<T, String> + Send + 'static,
    ) -> Result<T, StoreError> {
        let bytes = self.get_range(name, range).await?;
        let checked = check(&bytes).map_err(|reason| Invalid.because(reason))?;
        let written = async { Sim::open(path, Open::Existing).await?.write(0, bytes).await };
        written.await.map_err(|error| LocalFile.because(error))?;
        world(|world| world.bucket.downloads_to_files += 1);
        Ok(checked)
    }

    async fn list(
        &self,
        dir: &str,
        after: Option<&str>,
        max_objects: usize,
    ) -> Result<Vec<ObjectInfo>, StoreError> {
        let (dir, after) = (dir.to_owned(), after.unwrap_or_default().to_owned());
        send(move |bucket, _| {
            let later = bucket.below(&dir).filter(|(name, ..)| **name > after);
            let page = later.take(max_objects).map(|(name, _, object)| ObjectInfo {
                name: name.clone(),
                size_bytes: object.bytes.len() as u64,
                modified_ms: object.modified_ms,
            });
            Ok(page.collect())
        })
        .await
    }

    async fn list_dirs(&self, dir: &str) -> Result<Vec<String>, StoreError> {
        let dir = dir.to_owned();
        send(move |bucket, _| {
            let dirs = bucket
                .below(&dir)
                .filter_map(|(_, rest, _)| Some(rest.split_once('/')?.0));
            Ok(dirs
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(str::to_owned)
                .collect())
        })
        .await
    }

    async fn delete(&self, name: &str) -> Result<(), StoreError> {
        tracing::debug!("deleting {name}");
        let name = name.to_owned();
        send(move |bucket, _| {
            bucket.objects.remove(&name);
            Ok(())
        })
        .await
    }
}
