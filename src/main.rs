//! The `raudal` binary.

fn main() {}
