//! The SASL mechanisms, and the JAAS syntax in which Kafka configures them. The module of each mechanism has its
//! messages, for both the client and the server.

pub(crate) mod jaas;
pub(crate) mod jaas_users;
pub mod oauthbearer;
pub(crate) mod plain;
pub mod scram;
