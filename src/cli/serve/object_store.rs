//! Works out the node's object store from `--object-store` and the flags that go with it.

use crate::cli::object_store_flags::ObjectStoreFlags;
use crate::config::ConfigFile;
use crate::runtime::object_store::{StoreConfig, StoreUrl};

/// Returns the store, if the node has one. Fails if something asks for a store and none is named.
pub fn resolve(
    url: Option<StoreUrl>,
    flags: &ObjectStoreFlags,
    file: &ConfigFile,
) -> Result<Option<StoreConfig>, String> {
    match url {
        Some(url) => flags.config(url).map(Some),
        None if flags.is_any_given() => Err("the --object-store-* flags need --object-store".to_owned()),
        None => (file.check_no_remote_storage().map(|()| None)).map_err(|error| error.to_string()),
    }
}
