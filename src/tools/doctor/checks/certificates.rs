//! Finds TLS certificates that expire soon. No client can connect to a listener whose certificate has expired.

use std::collections::BTreeMap;

use super::{DAY_S, HOUR_S};
use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::ClusterSnapshot;
use crate::util::words::format_duration;

/// How long before the expiry to warn. Let's Encrypt and cert-manager renew a 90-day certificate well before this, so a
/// warning means that the renewal has failed.
const WARNING_PERIOD_S: f64 = 14.0 * DAY_S;

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    let mut by_node = BTreeMap::new();
    for (&id, broker) in &snapshot.brokers {
        let left_s = broker
            .certificate_expiry_ms
            .map(|expiry_ms| (expiry_ms - snapshot.now_ms).max(0) as f64 / 1e3);
        if let Some(left_s) = left_s.filter(|&left_s| left_s < WARNING_PERIOD_S) {
            by_node
                .entry(snapshot.node_of(id))
                .or_insert((&broker.address, left_s));
        }
    }
    let remedy = match snapshot.is_kafka() {
        true => "Renew the certificate in the broker's key store.",
        false => {
            "Renew the file of --tls-cert, which needs no restart. If that was done, the node's log says why it keeps the old one."
        }
    };
    let finding = |node: i32, address: &str, left_s: f64| Finding {
        id: "certificate-expiring",
        severity: if left_s < HOUR_S {
            Severity::Critical
        } else {
            Severity::Warning
        },
        subject: format!("node {node}"),
        evidence: format!(
            "the certificate at {address} expires in {}, and then no client can connect",
            format_duration(left_s)
        ),
        figures: [("seconds_left", left_s as i64)].into(),
        remedy: remedy.to_owned(),
    };
    by_node
        .into_iter()
        .map(|(node, (address, left_s))| finding(node, address, left_s))
        .collect()
}
