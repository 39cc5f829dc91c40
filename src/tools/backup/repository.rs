//! Reads and writes the objects of the backups at one URL. Whatever it reads has been checked.

use std::fmt::Display;

use bytes::Bytes;

use super::manifest::{
    LIST_MAGIC, ListId, MANIFESTS_DIR, Manifest, SegmentList, digest, manifest_name, time_of_id,
};
use super::{BackupError, Result};
use crate::runtime::env::{ObjectInfo, ObjectStore, StoreError, StoreErrorKind};
use crate::runtime::object_store::{StoreClient, StoreUrl};
use crate::storage::remote::{MAX_METADATA_OBJECT_BYTES, ObjectKind, RemoteSegment, SegmentIndex};
use crate::storage::stored::{decode_checksummed, encode_checksummed};

/// The largest manifest or segment list that is written or read. A list of this size covers over 100 TB.
const MAX_LISTING_BYTES: u64 = 1 << 30;
/// The largest `.log` object that is read. A segment is as large only if a single batch is.
const MAX_SEGMENT_BYTES: u64 = 1 << 30;
const OBJECTS_PER_PAGE: usize = 1000;

type StoreResult<T> = std::result::Result<T, StoreError>;

/// The place where a cluster's backups are kept.
pub struct Repository {
    store: StoreClient,
    pub url: StoreUrl,
}

impl Repository {
    pub fn new(store: StoreClient, url: StoreUrl) -> Self {
        Self { store, url }
    }

    pub(super) fn put(&self, name: &str, bytes: impl Into<Bytes>) -> StoreResult<()> {
        self.store.block_on(self.store.put(name, bytes.into()))
    }

    pub(super) fn delete(&self, name: &str) -> StoreResult<()> {
        self.store.block_on(self.store.delete(name))
    }

    pub(super) fn dirs_in(&self, dir: &str) -> StoreResult<Vec<String>> {
        self.store.block_on(self.store.list_dirs(dir))
    }

    /// Lists the objects below `dir`, with their names relative to it.
    pub(super) fn objects_in(&self, dir: &str) -> StoreResult<Vec<ObjectInfo>> {
        let mut objects = Vec::<ObjectInfo>::new();
        loop {
            let after = objects.last().map(|last| last.name.as_str());
            let page = self
                .store
                .block_on(self.store.list(dir, after, OBJECTS_PER_PAGE))?;
            let is_last = page.len() < OBJECTS_PER_PAGE;
            objects.extend(page);
            if is_last {
                break;
            }
        }
        let prefix = format!("{dir}/");
        for object in &mut objects {
            object.name = object.name.replacen(&prefix, "", 1);
        }
        Ok(objects)
    }

    fn get(&self, name: &str, max_bytes: u64) -> StoreResult<Bytes> {
        let got = self.store.block_on(self.store.get(name, max_bytes));
        got.map_err(|error| match error.kind {
            StoreErrorKind::NotFound => error.kind.because(format!("{}/{name} is missing", self.url)),
            _ => error,
        })
    }

    fn damaged(&self, name: &str, reason: impl Display) -> StoreError {
        StoreErrorKind::Invalid.because(format!("{}/{name} is damaged: {reason}", self.url))
    }

    /// Returns the ids of the complete backups, oldest first.
    pub fn backup_ids(&self) -> Result<Vec<String>> {
        let objects = self.objects_in(MANIFESTS_DIR)?;
        let ids = (objects.iter()).filter_map(|object| object.name.strip_suffix(".manifest"));
        Ok(ids
            .filter(|id| time_of_id(id).is_some())
            .map(str::to_owned)
            .collect())
    }

    /// Returns `wanted` if that backup exists, or the id of the newest backup for `None`.
    pub fn find_backup(&self, wanted: Option<&str>) -> Result<String> {
        let mut newest_first = self.backup_ids()?.into_iter().rev();
        let found = newest_first.find(|id| wanted.is_none_or(|wanted| wanted == id));
        found.ok_or_else(|| {
            BackupError::Refused(match wanted {
                Some(id) => format!(
                    "{} has no backup {id}; `raudal backup list` shows the ids",
                    self.url
                ),
                None => format!("{} has no backup", self.url),
            })
        })
    }

    pub fn manifest(&self, id: &str) -> StoreResult<Manifest> {
        let name = manifest_name(id);
        let bytes = self.get(&name, MAX_LISTING_BYTES)?;
        match Manifest::decode(&bytes) {
            Ok(manifest) if manifest.id == id => Ok(manifest),
            Ok(_) => Err(self.damaged(&name, "it describes another backup")),
            Err(error) => Err(self.damaged(&name, error)),
        }
    }

    pub(super) fn put_manifest(&self, manifest: &Manifest) -> StoreResult<()> {
        self.put_listing(&manifest_name(&manifest.id), manifest.encode())
    }

    pub(super) fn list(&self, dir: &str, id: ListId) -> StoreResult<SegmentList> {
        let name = format!("{dir}/{id}");
        let bytes = self.get(&name, MAX_LISTING_BYTES)?;
        if digest(&bytes) != id.digest {
            return Err(self.damaged(&name, "it does not match the hash in its name"));
        }
        decode_checksummed(LIST_MAGIC, &bytes).map_err(|error| self.damaged(&name, error))
    }

    pub(super) fn put_list(&self, dir: &str, sequence: u64, list: &SegmentList) -> StoreResult<ListId> {
        let bytes = encode_checksummed(LIST_MAGIC, list);
        let digest = digest(&bytes);
        let id = ListId { sequence, digest };
        self.put_listing(&format!("{dir}/{id}"), bytes)?;
        Ok(id)
    }

    fn put_listing(&self, name: &str, bytes: Vec<u8>) -> StoreResult<()> {
        if bytes.len() as u64 > MAX_LISTING_BYTES {
            let reason = format!("{name} would have more than {MAX_LISTING_BYTES} bytes");
            return Err(StoreErrorKind::Invalid.because(reason));
        }
        self.put(name, bytes)
    }

    /// Returns a segment's batches.
    pub(super) fn batches(&self, dir: &str, segment: &RemoteSegment) -> StoreResult<Bytes> {
        let name = segment.object(ObjectKind::Log).in_dir(dir);
        let bytes = self.get(&name, MAX_SEGMENT_BYTES.min(segment.extent.size_bytes))?;
        if digest(&bytes) == segment.id.random {
            Ok(bytes)
        } else {
            Err(self.damaged(&name, "it does not match the hash in its name"))
        }
    }

    pub(super) fn check_index(&self, dir: &str, segment: &RemoteSegment) -> StoreResult<()> {
        let name = segment.object(ObjectKind::Index).in_dir(dir);
        let bytes = self.get(&name, MAX_METADATA_OBJECT_BYTES)?;
        SegmentIndex::decode(&format!("{}/{name}", self.url), &bytes, segment).map(drop)
    }
}
