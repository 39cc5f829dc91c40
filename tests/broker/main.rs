//! Tests of the real binary, over sockets and files. One module per area.

#[path = "../support/mod.rs"]
mod support;

mod alter_configs;
mod cli_consume;
mod cli_consume_group;
mod cli_group;
mod cli_log;
mod cli_produce;
mod cli_topic;
mod cli_topic_changes;
mod cluster;
mod commits;
mod compaction;
mod config_file;
mod configs;
mod connections;
mod delete_records;
mod fetch;
mod file_limits;
mod groups_admin;
mod groups_classic;
mod groups_consumer;
mod groups_coordinator;
mod groups_migration;
mod groups_recovery;
mod idempotence;
mod leaders;
mod log_dirs;
mod offsets;
mod produce;
mod produce_settings;
mod recovery;
mod retention;
mod segments;
mod sessions;
mod startup;
mod topics;
mod versions;
