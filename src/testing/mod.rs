//! The simulator and the fuzz targets. They are compiled only for tests and for the fuzzer.

pub mod fuzz;
#[cfg_attr(fuzzing, allow(dead_code, unused_imports))]
pub(crate) mod sim;
