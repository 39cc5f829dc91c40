//! Tells a shard's connections when their user has been deleted.

use std::cell::Cell;
use std::sync::Arc;

use crate::broker::state::Shard;
use crate::runtime::env::{Env, Signal};
use crate::security::session::UserSession;

/// Counts the metadata images that change the users. Connections wait on this count and not on the images, because most
/// images leave the users as they are, and would wake every connection for nothing.
#[derive(Default)]
pub struct UserChanges {
    count: Cell<u64>,
    changed: Signal,
}

impl UserChanges {
    /// Wakes the waiting connections whenever the shard applies an image with different users. This never returns.
    pub async fn run_watcher<E: Env>(&self, shard: &Shard<E>) {
        loop {
            let known_users = shard.replicas.topics().applied_image.users.clone();
            let have_changed = || !Arc::ptr_eq(&known_users, &shard.replicas.topics().applied_image.users);
            shard.replicas.image_applied.until(have_changed).await;
            self.count.update(|count| count + 1);
            self.changed.notify();
        }
    }

    /// Waits until the user that `session` has logged in as is deleted. A connection that is handling
    /// AlterUserScramCredentials is left alone, so that a user who deletes itself still gets the response.
    pub async fn wait_until_deleted<E: Env>(&self, shard: &Shard<E>, session: &UserSession) {
        while session.is_changing_users.get()
            || !session.is_user_deleted(&shard.replicas.topics().applied_image.users)
        {
            let seen_count = self.count.get();
            self.changed.until(|| self.count.get() != seen_count).await;
        }
    }
}
