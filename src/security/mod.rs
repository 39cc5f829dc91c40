//! Authentication, authorization and quotas: certificates, SASL, ACLs and byte rates. The only I/O in this module is
//! the reading of key files.

pub mod acl;
pub(crate) mod cluster_secret;
pub(crate) mod coded;
pub(crate) mod decoy;
pub mod keys;
pub mod listener;
pub(crate) mod meters;
pub(crate) mod nodes;
mod openssl_calls;
pub(crate) mod policy;
pub(crate) mod principal;
pub(crate) mod quotas;
pub mod sasl;
pub(crate) mod session;
mod signature;
mod subject;
pub mod tls;
pub(crate) mod trust;
pub(crate) mod users;
pub(crate) mod validity;
