//! Tells a shard's connections when their user has been deleted.

use std::cell::Cell;
use std::sync::Arc;

use crate::broker::state::Shard;
use crate::runtime::env::{Env, Signal};
use crate::security::session::UserSession;

/// Most images leave the users as they are, and those wake no connection.
#[derive(Default)]
pub struct UserChanges {
    count: Cell<u64>,
    counted: Signal,
}

impl UserChanges {
    pub async fn keep_counting<E: Env>(&self, shard: &Shard<E>) {
        loop {
            let known = shard.replicas.topics().applied_image.users.clone();
            shard
                .replicas
                .image_applied
                .until(|| !Arc::ptr_eq(&known, &shard.replicas.topics().applied_image.users))
                .await;
            self.count.update(|count| count + 1);
            self.counted.notify();
        }
    }

    pub async fn until_deleted<E: Env>(&self, shard: &Shard<E>, session: &UserSession) {
        while session.is_changing_users.get()
            || !session.is_user_deleted(&shard.replicas.topics().applied_image.users)
        {
            let seen = self.count.get();
            self.counted.until(|| self.count.get() != seen).await;
        }
    }
}
