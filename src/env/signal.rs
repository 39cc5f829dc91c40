//! How the tasks of one shard wait for each other.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, Waker};

use slab::Slab;

/// Tells waiting tasks that some state has changed. It holds one entry for each wait in progress.
#[derive(Default)]
pub struct Signal(Rc<RefCell<Slab<Waker>>>);

/// Keeps a task subscribed to a [`Signal`] until it is dropped.
pub struct Subscription {
    wakers: Rc<RefCell<Slab<Waker>>>,
    key: usize,
}

impl Signal {
    #[inline]
    pub fn notify(&self) {
        self.0.borrow().iter().for_each(|(_, waker)| waker.wake_by_ref());
    }

    pub fn subscribe(&self, waker: &Waker) -> Subscription {
        Subscription { key: self.0.borrow_mut().insert(waker.clone()), wakers: self.0.clone() }
    }

    /// Waits until `condition` holds. Whoever may have made it true must notify.
    pub fn until(&self, mut condition: impl FnMut() -> bool) -> impl Future<Output = ()> {
        let mut subscription = None;
        poll_fn(move |cx| {
            if condition() {
                subscription = None;
                return Poll::Ready(());
            }
            subscription.get_or_insert_with(|| self.subscribe(cx.waker()));
            Poll::Pending
        })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut wakers = self.wakers.borrow_mut();
        wakers.remove(self.key);
        if wakers.is_empty() {
            // Otherwise one burst of waiters would leave vacant slots for every notify to step over.
            wakers.clear();
        }
    }
}

/// Lets one task at a time through a stretch of code that awaits.
#[derive(Default)]
pub struct Lock {
    held: Cell<bool>,
    released: Signal,
}

impl Lock {
    pub async fn hold(&self) -> impl Drop {
        struct Guard<'a>(&'a Lock);

        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                self.0.held.set(false);
                self.0.released.notify();
            }
        }

        self.released.until(|| !self.held.get()).await;
        self.held.set(true);
        Guard(self)
    }
}

/// Runs `work`, or gives `None` if `interruption` finishes first.
pub async fn race<T>(work: impl Future<Output = T>, interruption: impl Future) -> Option<T> {
    let (mut work, mut interruption) = (pin!(work), pin!(interruption));
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(value) => Poll::Ready(Some(value)),
        Poll::Pending => interruption.as_mut().poll(cx).map(|_| None),
    })
    .await
}
