//! The simulator's executor. It runs the tasks of all hosts in the order in which they were woken, and advances the
//! clock when no task is runnable.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::future::LocalBoxFuture;

use super::{SimHost, World, world};

/// The limit on polls at one simulated instant. Reaching it means that some task is in a busy loop.
const MAX_POLLS_AT_ONCE: u32 = 1_000_000;

/// The waker of one task. Waking it puts it in the run queue.
struct TaskWaker {
    /// The task's index in [`Tasks::spawned`], which is never reused. The main task has none.
    index: Option<usize>,
    host: SimHost,
    is_queued: AtomicBool,
}

impl TaskWaker {
    /// Queues a new task for its first poll.
    fn start(index: Option<usize>, host: SimHost) {
        Arc::new(Self {
            index,
            host,
            is_queued: false.into(),
        })
        .wake();
    }
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if !self.is_queued.swap(true, Ordering::Relaxed) {
            TASKS.with_borrow_mut(|tasks| tasks.runnable.push_back(self));
        }
    }
}

struct SpawnedTask {
    host: SimHost,
    /// `None` while the task is being polled, and after it has finished or been killed.
    future: Option<LocalBoxFuture<'static, ()>>,
}

#[derive(Default)]
struct Tasks {
    spawned: Vec<SpawnedTask>,
    runnable: VecDeque<Arc<TaskWaker>>,
    paused_hosts: Vec<SimHost>,
    /// The tasks that were woken while their host was paused. They run when it resumes.
    woken_while_paused: Vec<Arc<TaskWaker>>,
}

thread_local! {
    static TASKS: RefCell<Tasks> = RefCell::default();
    static CURRENT: Cell<SimHost> = const { Cell::new(SimHost::TEST) };
}

impl SimHost {
    /// Returns the host whose task is running.
    pub fn current() -> Self {
        CURRENT.get()
    }

    pub fn spawn(self, task: impl Future<Output = ()> + 'static) {
        let index = TASKS.with_borrow_mut(|tasks| {
            tasks.spawned.push(SpawnedTask {
                host: self,
                future: Some(Box::pin(task)),
            });
            tasks.spawned.len() - 1
        });
        TaskWaker::start(Some(index), self);
    }

    /// Stops running the host's tasks. As under `SIGSTOP`, its kernel still accepts connections and bytes.
    pub fn pause(self) {
        TASKS.with_borrow_mut(|tasks| tasks.paused_hosts.push(self));
    }

    pub fn resume(self) {
        TASKS.with_borrow_mut(|tasks| {
            tasks.paused_hosts.retain(|&host| host != self);
            tasks
                .runnable
                .extend(tasks.woken_while_paused.extract_if(.., |task| task.host == self));
        });
    }

    /// Drops all of the host's tasks, which also closes their sockets, as `kill -9` does.
    pub fn kill(self) {
        let caller = CURRENT.replace(self);
        drop_tasks(|host| host == self);
        CURRENT.set(caller);
        self.resume();
    }
}

/// Drops the tasks of every host that `is_selected` accepts.
fn drop_tasks(is_selected: impl Fn(SimHost) -> bool) {
    let take = |tasks: &mut Tasks| -> Vec<_> {
        let selected = tasks.spawned.iter_mut().filter(|task| is_selected(task.host));
        selected.filter_map(|task| task.future.take()).collect()
    };
    // A task's destructors may spawn new tasks, so repeat until none is left.
    while !TASKS.with_borrow_mut(take).is_empty() {}
}

/// Takes the next task from the run queue, and sets aside the tasks of paused hosts.
fn next_runnable() -> Option<Arc<TaskWaker>> {
    TASKS.with_borrow_mut(|tasks| {
        loop {
            let task = tasks.runnable.pop_front()?;
            if !tasks.paused_hosts.contains(&task.host) {
                return Some(task);
            }
            tasks.woken_while_paused.push(task);
        }
    })
}

/// Removes all tasks and events when it is dropped, so that the thread's next run starts clean even after a panic.
struct Cleanup;

impl Drop for Cleanup {
    fn drop(&mut self) {
        drop_tasks(|_| true);
        TASKS.take();
        world(|world| world.clock.events.clear());
    }
}

/// Runs `main` on [`SimHost::TEST`] and returns its output. When `main` ends, every other task is dropped, as under
/// `kill -9`.
pub fn run<T>(main: impl Future<Output = T>) -> T {
    let _cleanup = Cleanup;
    let mut main = pin!(main);
    let mut polls = 0;
    TaskWaker::start(None, SimHost::TEST);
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
        if let Some(mut future) = TASKS.with_borrow_mut(|tasks| tasks.spawned[index].future.take())
            && future.as_mut().poll(&mut cx).is_pending()
        {
            TASKS.with_borrow_mut(|tasks| tasks.spawned[index].future = Some(future));
        }
    }
}
