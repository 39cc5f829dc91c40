//! Tests of the real binary, over sockets and files. One module per area.

#[path = "../support/mod.rs"]
mod support;

mod cli_consume;
mod cli_produce;
mod cli_topic;
mod cluster;
mod config_file;
mod configs;
mod connections;
mod fetch;
mod idempotence;
mod leaders;
mod offsets;
mod produce;
mod recovery;
mod segments;
mod sessions;
mod startup;
mod topics;
mod versions;
