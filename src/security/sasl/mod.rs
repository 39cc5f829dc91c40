//! The SASL mechanisms. Each submodule has the messages of one mechanism, for both the client and the server.

pub(crate) mod plain;
pub mod scram;
