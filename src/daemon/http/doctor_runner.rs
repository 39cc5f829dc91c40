//! Runs doctor for the dashboard: on a thread of its own, only while somebody looks, and one run at a time.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::task::{spawn_blocking, spawn_local};

use super::access::Viewer;
use crate::client::{self, Cluster, Login, Mechanism, Pem, TlsSettings};
use crate::config::NodeConfig;
use crate::metadata::Image;
use crate::security::listener::{ListenerConfig, SaslMechanism};
use crate::security::tls::{ClientAuth, Tls};
use crate::tools::doctor::{self, Report};

/// A viewer's report is renewed when it is this old, or sooner after a failure.
const RENEW_AFTER: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// An older one is not shown any more.
const FORGET_AFTER: Duration = Duration::from_secs(300);
/// Each viewer has a report of their own, since it holds what they may see.
const MAX_REPORTS: usize = 16;
const INTERVAL: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(3);

struct Examination {
    principal: Option<String>,
    ended: Instant,
    outcome: Result<Report, String>,
}

pub struct Examiner {
    config: Arc<NodeConfig>,
    bootstraps: Vec<String>,
    is_running: Cell<bool>,
    /// The newest first.
    done: RefCell<VecDeque<Examination>>,
}

impl Examiner {
    pub fn new(config: Arc<NodeConfig>, bootstraps: Vec<String>) -> Rc<Self> {
        Rc::new(Self { config, bootstraps, is_running: Cell::new(false), done: RefCell::default() })
    }

    /// Gives the viewer's latest report at once, and starts the next one if that is due.
    pub fn report(self: &Rc<Self>, viewer: Viewer, image: Arc<Image>) -> Value {
        self.done.borrow_mut().retain(|it| it.ended.elapsed() < FORGET_AFTER);
        let done = self.done.borrow();
        let latest = done.iter().find(|it| it.principal == viewer.principal);
        let is_due = latest.is_none_or(|it| it.outcome.is_err() || it.ended.elapsed() >= RENEW_AFTER);
        let has_rested = done.front().is_none_or(|it| it.ended.elapsed() >= RETRY_AFTER);
        if is_due && has_rested && !image.nodes.is_empty() && !self.is_running.replace(true) {
            spawn_local(self.clone().run(viewer, image));
        }
        json!({
            "age_seconds": latest.map(|it| it.ended.elapsed().as_secs_f64()),
            "report": latest.and_then(|it| it.outcome.as_ref().ok()),
            "error": latest.and_then(|it| it.outcome.as_ref().err()),
        })
    }

    async fn run(self: Rc<Self>, viewer: Viewer, image: Arc<Image>) {
        let config = self.config.clone();
        let bootstraps = self.bootstraps.clone();
        let principal = viewer.principal.clone();
        let outcome = spawn_blocking(move || examine(&config, &bootstraps, viewer, &image)).await;
        let outcome = outcome.unwrap_or_else(|error| Err(error.to_string()));
        let mut done = self.done.borrow_mut();
        done.retain(|it| it.principal != principal);
        done.truncate(MAX_REPORTS - 1);
        done.push_front(Examination { principal, ended: Instant::now(), outcome });
        self.is_running.set(false);
    }
}

/// Logs in as the viewer if they gave a password, and otherwise as the node.
fn examine(
    config: &NodeConfig,
    bootstraps: &[String],
    viewer: Viewer,
    image: &Image,
) -> Result<Report, String> {
    let policy = &config.security;
    let login_at = |door: &ListenerConfig| {
        let given = viewer.password.as_ref()?;
        let fits = |offered: &&SaslMechanism| match offered {
            SaslMechanism::Plain => true,
            SaslMechanism::Scram(hash) => policy.credential(&image.users, &given.user, *hash).is_some(),
        };
        let best = door.mechanisms.iter().filter(fits).min_by_key(|it| **it == SaslMechanism::Plain)?;
        let mechanism: Mechanism = best.name().parse().ok()?;
        Some(Login { mechanism, user: given.user.clone(), password: given.password.clone() })
    };
    let ways =
        policy.listeners.iter().zip(bootstraps).map(|(door, bootstrap)| (door, bootstrap, login_at(door)));
    let (door, bootstrap, login) = ways
        .filter(
            |(door, _, login)| {
                if viewer.password.is_some() { login.is_some() } else { !door.protocol.has_sasl() }
            },
        )
        .max_by_key(|(door, ..)| {
            (door.requires_authentication(), door.tls.is_some() == viewer.principal.is_some())
        })
        .ok_or("no listener offers a mechanism that this user has a password for")?;
    let is_node = login.is_none();
    let options = client::Options {
        client_id: "raudal-dashboard".to_owned(),
        connect_timeout: TIMEOUT,
        request_timeout: TIMEOUT,
        retry_timeout: TIMEOUT,
        tls: door.tls.as_ref().map(|tls| as_client(config, tls, door.client_auth)).transpose()?,
        login,
    };
    let mut report = Cluster::connect(bootstrap, options)
        .and_then(|mut it| {
            doctor::examine(&mut it, &doctor::Options { interval: INTERVAL, timeout: TIMEOUT })
        })
        .map_err(|error| error.to_string())?;
    // This one quotes a record, which the node may read and the viewer perhaps not.
    if is_node && viewer.is_limited {
        report.findings.retain(|finding| finding.id != "hot-key");
    }
    Ok(report)
}

/// Trusts the authorities of the listener, the cluster port and the system, and whatever is in its own chain.
fn as_client(
    config: &NodeConfig,
    tls: &Tls,
    client_auth: ClientAuth,
) -> Result<Arc<rustls::ClientConfig>, String> {
    let files = &tls.files;
    let origin = || "the listener's certificate".to_owned();
    let mut text = String::new();
    let of_nodes =
        config.security.nodes.certificate.iter().flat_map(|cluster| &cluster.tls.files.authorities);
    for path in files.authorities.iter().chain(of_nodes).chain([&files.chain]) {
        let bytes =
            std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        text += &(String::from_utf8_lossy(&bytes) + "\n");
    }
    let [certificate, key] = [&files.chain, &files.key].map(|path| {
        (client_auth != ClientAuth::None).then(|| Pem::File { origin: origin(), path: path.clone() })
    });
    TlsSettings {
        authorities: Some(Pem::Text { origin: origin(), text }),
        trusts_the_system_too: true,
        certificate,
        key,
        ..Default::default()
    }
    .load()
}
