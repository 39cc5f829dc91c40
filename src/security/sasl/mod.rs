//! The SASL mechanisms.

pub mod scram;
