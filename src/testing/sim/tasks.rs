//! The executor. It runs every host's tasks in the order they were woken, and moves the clock when
//! none is runnable.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::future::LocalBoxFuture;

use super::{Host, World, world};

/// More polls than this at one instant mean that some task spins.
const MAX_POLLS_AT_ONCE: u32 = 1_000_000;

struct Handle {
    /// Its place in [`Tasks::futures`], which is never reused. The main task has none.
    index: Option<usize>,
    host: Host,
    is_queued: AtomicBool,
}

impl Handle {
    fn start(index: Option<usize>, host: Host) {
        Arc::new(Self { index, host, is_queued: false.into() }).wake();
    }
}

impl Wake for Handle {
    fn wake(self: Arc<Self>) {
        if !self.is_queued.swap(true, Ordering::Relaxed) {
            TASKS.with_borrow_mut(|tasks| tasks.runnable.push_back(self));
        }
    }
}

#[derive(Default)]
struct Tasks {
    futures: Vec<(Host, Option<LocalBoxFuture<'static, ()>>)>,
    runnable: VecDeque<Arc<Handle>>,
    paused_hosts: Vec<Host>,
    /// Woken while their host was paused.
    held: Vec<Arc<Handle>>,
}

thread_local! {
    static TASKS: RefCell<Tasks> = RefCell::default();
    static CURRENT: Cell<Host> = const { Cell::new(Host::TEST) };
}

impl Host {
    /// The host whose task is running.
    pub fn current() -> Self {
        CURRENT.get()
    }

    pub fn spawn(self, task: impl Future<Output = ()> + 'static) {
        let index = TASKS.with_borrow_mut(|tasks| {
            tasks.futures.push((self, Some(Box::pin(task))));
            tasks.futures.len() - 1
        });
        Handle::start(Some(index), self);
    }

    /// As under `SIGSTOP`, the kernel still accepts connections and bytes.
    pub fn pause(self) {
        TASKS.with_borrow_mut(|tasks| tasks.paused_hosts.push(self));
    }

    pub fn resume(self) {
        TASKS.with_borrow_mut(|tasks| {
            tasks.paused_hosts.retain(|&host| host != self);
            tasks.runnable.extend(tasks.held.extract_if(.., |task| task.host == self));
        });
    }

    /// As under `kill -9`, every task dies where it stands and the kernel closes the sockets.
    pub fn kill(self) {
        let killer = CURRENT.replace(self);
        drop_tasks(|host| host == self);
        CURRENT.set(killer);
        self.resume();
    }
}

fn drop_tasks(is_doomed: impl Fn(Host) -> bool) {
    let take = |tasks: &mut Tasks| -> Vec<_> {
        tasks.futures.iter_mut().filter(|task| is_doomed(task.0)).filter_map(|task| task.1.take()).collect()
    };
    // A destructor may spawn.
    while !TASKS.with_borrow_mut(take).is_empty() {}
}

fn next_runnable() -> Option<Arc<Handle>> {
    TASKS.with_borrow_mut(|tasks| {
        loop {
            let task = tasks.runnable.pop_front()?;
            if !tasks.paused_hosts.contains(&task.host) {
                return Some(task);
            }
            tasks.held.push(task);
        }
    })
}

/// Leaves nothing to the thread's next run, even after a panic.
struct Cleanup;

impl Drop for Cleanup {
    fn drop(&mut self) {
        drop_tasks(|_| true);
        TASKS.take();
        world(|world| world.clock.events.clear());
    }
}

/// Runs `main` on the test's own host. When it ends, every other task dies where it stands, as under
/// `kill -9`.
pub fn run<T>(main: impl Future<Output = T>) -> T {
    let _cleanup = Cleanup;
    let mut main = pin!(main);
    let mut polls = 0;
    Handle::start(None, Host::TEST);
    loop {
        let Some(task) = next_runnable() else {
            world(World::advance);
            polls = 0;
            continue;
        };
        polls += 1;
        assert!(polls < MAX_POLLS_AT_ONCE, "a task of {:?} spins", task.host);
        task.is_queued.store(false, Ordering::Relaxed);
        CURRENT.set(task.host);
        let index = task.index;
        let waker = Waker::from(task);
        let mut cx = Context::from_waker(&waker);
        let Some(index) = index else {
            match main.as_mut().poll(&mut cx) {
                Poll::Ready(output) => return output,
                Poll::Pending => continue,
            }
        };
        if let Some(mut future) = TASKS.with_borrow_mut(|tasks| tasks.futures[index].1.take())
            && future.as_mut().poll(&mut cx).is_pending()
        {
            TASKS.with_borrow_mut(|tasks| tasks.futures[index].1 = Some(future));
        }
    }
}
