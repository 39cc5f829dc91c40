//! Authentication, authorization and quotas: certificates, SASL, ACLs and byte rates. Nothing in this module does I/O.

pub mod acl;
pub(crate) mod cluster_secret;
mod coded;
pub(crate) mod decoy;
pub mod listener;
pub(crate) mod meters;
pub(crate) mod nodes;
pub mod pem;
pub(crate) mod policy;
pub(crate) mod principal;
pub(crate) mod quotas;
pub mod sasl;
pub(crate) mod session;
mod subject;
pub mod tls;
pub(crate) mod users;
pub(crate) mod validity;
