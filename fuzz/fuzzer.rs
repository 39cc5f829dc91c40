//! Runs the target of `src/testing/fuzz` that `RAUDAL_FUZZ_TARGET` names, in the directory that `scripts/fuzz` made.
//!
//! A panic does not end the run. The first input that panics at each place is kept in `findings/`.

#![no_main]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, panic};

use libfuzzer_sys::{Corpus, fuzz_target};
use raudal::testing::fuzz::{TARGETS, Target};

/// The largest allocation that is allowed. The allocator below enforces it, because libFuzzer's own limit needs a
/// sanitizer.
const MAX_ALLOCATION_BYTES: usize = 64 << 20;

struct Limited;

// SAFETY: every call goes to the system's allocator, except that `alloc` may return null, which the trait allows.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`, which is the same for `System`.
        if layout.size() > MAX_ALLOCATION_BYTES {
            std::ptr::null_mut()
        } else {
            unsafe { System.alloc(layout) }
        }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this pointer from `System`, with the same layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Limited = Limited;

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = env::var("RAUDAL_FUZZ_TARGET").unwrap_or_default();
    TARGETS.into_iter().find(|target| target.name == name).expect("RAUDAL_FUZZ_TARGET names a target")
});

thread_local! {
    /// The source location and the message of the latest panic.
    static PANIC: Cell<(String, String)> = Cell::default();
}

fn start() {
    for (place, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(format!("corpus/{}/seed-{place}", TARGET.name), seed).expect("the corpus can be written");
    }
    panic::set_hook(Box::new(|panic| {
        let place =
            panic.location().map(|at| (Path::new(at.file()).file_stem().unwrap_or_default(), at.line()));
        let (file, line) = place.unwrap_or_default();
        PANIC.set((format!("{}-{line}", file.display()), panic.to_string()));
    }));
}

fn run(input: &[u8]) -> Corpus {
    if panic::catch_unwind(|| (TARGET.run)(input)).is_ok() {
        return Corpus::Keep;
    }
    let (place, message) = PANIC.take();
    let path = format!("findings/{}-{place}", TARGET.name);
    if !Path::new(&path).exists() {
        eprintln!("{path}: {message}");
        fs::write(path, input).expect("a finding can be written");
    }
    Corpus::Reject
}

fuzz_target!(init: start(), |input: &[u8]| -> Corpus { run(input) });
