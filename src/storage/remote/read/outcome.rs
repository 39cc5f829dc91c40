//! The result of work that runs in a task of its own, for which many readers may wait.

use std::cell::OnceCell;

use crate::runtime::env::{Signal, StoreError};

/// A result that is set once. The work goes on even if every waiter has left.
pub(super) struct Outcome<T> {
    result: OnceCell<Result<T, StoreError>>,
    pub finished: Signal,
}

impl<T> Default for Outcome<T> {
    fn default() -> Self {
        Self {
            result: OnceCell::new(),
            finished: Signal::default(),
        }
    }
}

impl<T: Clone> Outcome<T> {
    pub fn get(&self) -> Option<&Result<T, StoreError>> {
        self.result.get()
    }

    pub fn finish(&self, result: Result<T, StoreError>) {
        self.result.get_or_init(|| result);
        self.finished.notify();
    }

    pub async fn wait(&self) -> Result<T, StoreError> {
        loop {
            match self.get() {
                Some(result) => return result.clone(),
                None => self.finished.until(|| self.get().is_some()).await,
            }
        }
    }
}
