//! Reads the directories of logs that are opened at the same time in one request to the disk. A request costs more CPU
//! than reading one directory, so a start with many partitions would otherwise spend most of its time on requests.

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use super::directory::SMALL_FILES;
use crate::runtime::env::{DirContent, Disk};

/// The most directories in one request. With twice as many logs being opened, both helper threads have work while the
/// directories come from the disk.
const DIRS_PER_REQUEST: usize = 16;

/// The directories of one request, each with the channel for its content.
type Request = RefCell<Vec<(PathBuf, flume::Sender<io::Result<DirContent>>)>>;

/// Collects the directories that one shard's tasks ask for.
#[derive(Default)]
pub(super) struct DirReader {
    /// The latest request, until its task has begun to run.
    collecting: RefCell<Weak<Request>>,
}

impl DirReader {
    /// Returns the entries and the [`SMALL_FILES`] of a log's directory.
    pub async fn read<D: Disk>(&self, dir: &Path) -> io::Result<DirContent> {
        let (sender, content) = flume::bounded(1);
        self.request_with_space::<D>()
            .borrow_mut()
            .push((dir.to_owned(), sender));
        content.recv_async().await.map_err(io::Error::other)?
    }

    /// Returns a request that can take another directory. A new request is made by a task of its own, which runs only
    /// after the tasks that are runnable now have added their directories.
    fn request_with_space<D: Disk>(&self) -> Rc<Request> {
        let latest = self.collecting.borrow().upgrade();
        if let Some(request) = latest.filter(|request| request.borrow().len() < DIRS_PER_REQUEST) {
            return request;
        }
        let request = Rc::<Request>::default();
        self.collecting.replace(Rc::downgrade(&request));
        let collected = request.clone();
        D::spawn(async move {
            let (dirs, senders): (Vec<_>, Vec<_>) = collected.take().into_iter().unzip();
            drop(collected);
            for (sender, content) in senders.into_iter().zip(D::read_dirs(dirs, SMALL_FILES).await) {
                // Sending fails only if the task that asked has been cancelled.
                let _ = sender.try_send(content);
            }
        });
        request
    }
}
