//! Tests the thread back end through the `env` traits, on real files.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::{IoThreads, JobKind};
use crate::runtime::env::{Disk, File, Open, Runtime, race};
use crate::runtime::linux::backend::Backend;
use crate::runtime::linux::reactor::Reactor;
use crate::runtime::linux::{Executor, Linux};

/// Runs `test` on the thread back end, with an empty directory.
fn on_threads(test: impl AsyncFnOnce(&'static IoThreads, &Path) + 'static) {
    let dir = tempfile::tempdir().unwrap();
    let main = async move || {
        let Backend::Threads(threads) = &Reactor::get().backend else {
            panic!("the back end is not the one that was set up");
        };
        race(test(threads, dir.path()), Linux::sleep(Duration::from_secs(60))).await
    };
    let finished = Executor::on_threads().unwrap().run(main).unwrap();
    finished.expect("the test is stuck");
}

/// Occupies every thread of `kind`, until the returned sender is dropped.
fn occupy(threads: &IoThreads, kind: JobKind) -> flume::Sender<()> {
    let (release, released) = flume::bounded(0);
    for _ in 0..kind.max_threads() {
        let released = released.clone();
        assert!(
            threads
                .call(kind, move || released.recv())
                .now_or_never()
                .is_none()
        );
    }
    release
}

#[test]
fn a_file_is_written_resized_and_read() {
    on_threads(async |_, dir| {
        let path = dir.join("file");
        let missing = Linux::open(&path, Open::Existing).await;
        assert_eq!(missing.err().unwrap().kind(), ErrorKind::NotFound);
        let file = Linux::open(&path, Open::Create).await.unwrap();
        file.write(0, "abc".into()).await.unwrap();
        file.write_synced(3, "def".into()).await.unwrap();
        file.preallocate(1 << 20).await.unwrap();
        let metadata = path.metadata().unwrap();
        assert!(metadata.len() == 6 && metadata.blocks() * 512 >= 1 << 20);
        file.truncate(5).await.unwrap();
        file.sync().await.unwrap();
        Linux::sync_dir(dir).await.unwrap();

        let file = Linux::open(&path, Open::Create).await.unwrap();
        let mut out = b">".to_vec();
        assert_eq!(file.read(1, 100, &mut out).await.unwrap(), 4);
        assert_eq!(file.read(5, 100, &mut out).await.unwrap(), 0);
        assert_eq!(out, b">bcde");
        Linux::open(&path, Open::Replace).await.unwrap();
        assert_eq!(path.metadata().unwrap().len(), 0);
    });
}

#[test]
fn a_failed_write_and_a_failed_sync_are_reported() {
    on_threads(async |_, _| {
        let full = Linux::open(Path::new("/dev/full"), Open::Existing).await.unwrap();
        let written = full.write(0, "a".into()).await;
        assert_eq!(written.unwrap_err().kind(), ErrorKind::StorageFull);
        assert_eq!(full.sync().await.unwrap_err().kind(), ErrorKind::InvalidInput);
    });
}

#[test]
fn a_journal_write_does_not_wait_for_jobs_of_other_kinds() {
    on_threads(async |threads, dir| {
        let file = Linux::open(&dir.join("journal"), Open::Create).await.unwrap();
        let _stuck = [JobKind::Sync, JobKind::Read, JobKind::Helper].map(|kind| occupy(threads, kind));
        file.write(0, "a".into()).await.unwrap();
        let _stuck_too = occupy(threads, JobKind::Write);
        file.write_synced(1, "b".into()).await.unwrap();
        assert_eq!(std::fs::read(dir.join("journal")).unwrap(), b"ab");
    });
}

#[test]
fn jobs_that_block_get_a_thread_each_up_to_the_limit() {
    on_threads(async |threads, _| {
        let limit = JobKind::Sync.max_threads();
        let barrier = Arc::new(Barrier::new(limit));
        let jobs = (0..3 * limit).map(|_| {
            let barrier = barrier.clone();
            threads.call(JobKind::Sync, move || {
                barrier.wait();
                std::thread::current().id()
            })
        });
        assert_eq!(HashSet::<_>::from_iter(join_all(jobs).await).len(), limit);
    });
}

#[test]
fn an_abandoned_write_keeps_its_file_and_its_bytes() {
    on_threads(async |threads, dir| {
        let stuck = occupy(threads, JobKind::Write);
        let file = Linux::open(&dir.join("old"), Open::Create).await.unwrap();
        assert!(file.write(0, Bytes::from(vec![7; 3])).now_or_never().is_none());
        drop(file);
        // This file would get the old one's descriptor number, if that had been closed.
        let _new = Linux::open(&dir.join("new"), Open::Create).await.unwrap();
        drop(stuck);
        while threads.operations_in_flight() > 0 {
            Linux::sleep(Duration::from_millis(1)).await;
        }
        let content = |name: &str| std::fs::read(dir.join(name)).unwrap();
        assert_eq!([content("old"), content("new")], [vec![7; 3], vec![]]);
    });
}
