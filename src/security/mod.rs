//! Authentication, authorization and quotas: certificates, SASL, ACLs and byte rates. Nothing in this module does I/O.

pub mod acl;
pub mod cluster_secret;
mod coded;
pub mod decoy;
pub mod listener;
pub mod meters;
pub mod nodes;
pub mod pem;
pub mod policy;
pub mod principal;
pub mod quotas;
pub mod sasl;
pub mod session;
mod subject;
pub mod tls;
pub mod users;
pub mod validity;
