//! Runs the checks of `raudal doctor` for the dashboard. A run starts only when an open page asks for the report. It
//! happens off the HTTP thread, and never at the same time as another run.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use openssl::x509::X509;
use serde_json::{Value, json};
use tokio::task::{JoinError, spawn_blocking, spawn_local};

use super::access::Viewer;
use super::collector::MetricsCollector;
use super::doctor_basis::{Examination, Facts};
use super::doctor_batches;
use super::tables::{Survey, Tables};
use crate::client::{self, Cluster, Login};
use crate::config::NodeConfig;
use crate::metadata::Image;
use crate::security::listener::{ListenerConfig, SaslMechanism};
use crate::security::tls::{self, ClientAuth, Tls};
use crate::security::trust::ServerVerifier;
use crate::tools::doctor::{self, BatchSource, Report};

/// A viewer's report is renewed when it is this old. A run that failed or is outdated is repeated sooner.
const RENEW_AFTER: Duration = Duration::from_secs(30);
/// The shortest pause between two runs, even if they are for different viewers.
const PAUSE_BETWEEN_RUNS: Duration = Duration::from_secs(5);
/// A report of this age is no longer shown.
const FORGET_AFTER: Duration = Duration::from_secs(300);
/// The most reports that are kept. Each viewer has their own, because a report shows only what that viewer's ACLs
/// allow.
const MAX_REPORTS: usize = 16;
/// The time between the samples that doctor compares.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(3);

/// The reason that a run produced no report. The dashboard shows its text.
#[derive(Debug, thiserror::Error)]
enum RunError {
    #[error("no listener offers a mechanism that this user has a password for")]
    NoUsableListener,
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Client(#[from] client::ClientError),
    #[error(transparent)]
    Thread(#[from] JoinError),
}

/// The result of one run for one viewer.
struct FinishedRun {
    principal: Option<String>,
    ended: Instant,
    outcome: Result<Examination, RunError>,
}

/// Starts doctor's runs, and keeps each viewer's latest report.
pub struct DoctorRunner {
    collector: Rc<MetricsCollector>,
    bootstraps: Vec<String>,
    tables: Rc<Tables>,
    is_running: Cell<bool>,
    /// The latest run of each viewer, the newest first.
    finished: RefCell<VecDeque<FinishedRun>>,
}

impl DoctorRunner {
    pub fn new(collector: Rc<MetricsCollector>, bootstraps: Vec<String>, tables: Rc<Tables>) -> Rc<Self> {
        Rc::new(Self {
            collector,
            bootstraps,
            tables,
            is_running: Cell::new(false),
            finished: RefCell::default(),
        })
    }

    /// Returns the viewer's latest report as JSON, without the findings that are outdated. It starts a new run if one
    /// is due, and does not wait for that.
    pub async fn report(self: &Rc<Self>, viewer: Viewer) -> Value {
        let survey = self.tables.survey().await;
        let facts = Facts {
            survey: &survey,
            groups: &self.tables.latest_groups(),
        };
        self.finished
            .borrow_mut()
            .retain(|run| run.ended.elapsed() < FORGET_AFTER);
        let finished = self.finished.borrow();
        let latest = finished.iter().find(|run| run.principal == viewer.principal);
        let examination = latest.and_then(|run| run.outcome.as_ref().ok());
        let mut current = examination.map(|examination| examination.still_true(&facts));
        // Viewers without a login share one report, and only those on this host may see what records hold.
        if let Some(current) = &mut current
            && viewer
                .rights
                .check_records_are_shown(&self.collector.config)
                .is_err()
        {
            // This finding quotes a record's key.
            current.report.findings.retain(|finding| finding.id != "hot-key");
        }
        let is_outdated = current.as_ref().is_some_and(|current| current.is_outdated);
        let is_due = latest.is_none_or(|run| run.outcome.is_err() || run.ended.elapsed() >= RENEW_AFTER);
        let has_paused = finished
            .front()
            .is_none_or(|run| run.ended.elapsed() >= PAUSE_BETWEEN_RUNS);
        let has_joined = !survey.image.nodes.is_empty();
        if (is_due || is_outdated) && has_paused && has_joined && !self.is_running.replace(true) {
            spawn_local(self.clone().run(viewer, survey.clone()));
        }
        json!({
            "age_seconds": latest.map(|run| run.ended.elapsed().as_secs_f64()),
            "report": current.map(|current| current.report),
            "is_outdated": is_outdated,
            "has_controller": survey.controller.is_some(),
            "error": latest.and_then(|run| run.outcome.as_ref().err()).map(ToString::to_string),
        })
    }

    /// Runs doctor on a blocking thread, and stores the result as the viewer's latest. The report is tied to the facts
    /// from before the run, so that a change during the run outdates it too.
    async fn run(self: Rc<Self>, mut viewer: Viewer, survey: Rc<Survey>) {
        let groups = self.tables.groups().await;
        let config = self.collector.config.clone();
        let bootstraps = self.bootstraps.clone();
        let principal = viewer.principal.clone();
        let image = survey.image.clone();
        let rights = std::mem::take(&mut viewer.rights);
        let (source, queries) = doctor_batches::channel();
        let answering = spawn_local(queries.answer(self.collector.clone(), image.clone(), rights));
        let outcome = spawn_blocking(move || examine(&config, &bootstraps, viewer, &image, source)).await;
        // Doctor may have given up on a thread that still holds the source.
        answering.abort();
        let outcome = outcome.unwrap_or_else(|error| Err(error.into()));
        let facts = Facts {
            survey: &survey,
            groups: &groups,
        };
        let mut finished = self.finished.borrow_mut();
        finished.retain(|run| run.principal != principal);
        finished.truncate(MAX_REPORTS - 1);
        finished.push_front(FinishedRun {
            principal,
            ended: Instant::now(),
            outcome: outcome.map(|report| Examination::new(report, &facts)),
        });
        self.is_running.set(false);
    }
}

/// Connects to this node as a Kafka client, and runs doctor. It logs in as the viewer if they gave a password.
/// Otherwise it connects *as the node*: without SASL, and with the listener's own certificate if the listener asks for
/// one.
fn examine(
    config: &NodeConfig,
    bootstraps: &[String],
    viewer: Viewer,
    image: &Image,
    source: BatchSource,
) -> Result<Report, RunError> {
    let Endpoint {
        listener,
        bootstrap,
        login,
    } = choose_endpoint(config, bootstraps, &viewer, image).ok_or(RunError::NoUsableListener)?;
    let options = client::Options {
        client_id: "raudal-dashboard".to_owned(),
        connect_timeout: TIMEOUT,
        request_timeout: TIMEOUT,
        retry_timeout: TIMEOUT,
        tls: listener
            .tls
            .as_ref()
            .map(|tls| client_tls(config, tls, listener.client_auth))
            .transpose()?,
        ignores_host_name: true,
        login,
    };
    let mut cluster = Cluster::connect(bootstrap, options)?;
    let options = doctor::Options {
        interval: SAMPLE_INTERVAL,
        timeout: TIMEOUT,
    };
    Ok(doctor::examine(&mut cluster, &options, Some(source))?)
}

/// A listener through which doctor can connect, and the login to use there.
struct Endpoint<'a> {
    listener: &'a ListenerConfig,
    bootstrap: &'a str,
    login: Option<Login>,
}

/// Chooses a listener that accepts the viewer's password, or one without SASL if the viewer gave none. It prefers a
/// listener that requires authentication. Among equals, it prefers TLS for a viewer who has a principal, and plaintext
/// for one who has none.
fn choose_endpoint<'a>(
    config: &'a NodeConfig,
    bootstraps: &'a [String],
    viewer: &Viewer,
    image: &Image,
) -> Option<Endpoint<'a>> {
    let endpoints = config
        .security
        .listeners
        .iter()
        .zip(bootstraps)
        .map(|(listener, bootstrap)| Endpoint {
            listener,
            bootstrap,
            login: login_for(config, listener, viewer, image),
        });
    let is_usable = |endpoint: &Endpoint<'_>| match viewer.password {
        Some(_) => endpoint.login.is_some(),
        None => !endpoint.listener.protocol.has_sasl(),
    };
    endpoints
        .filter(is_usable)
        .max_by_key(|Endpoint { listener, .. }| {
            (
                listener.requires_authentication(),
                listener.tls.is_some() == viewer.principal.is_some(),
            )
        })
}

/// Returns the viewer's SASL login for `listener`, or `None` if they cannot log in there. SCRAM is preferred to PLAIN.
fn login_for(
    config: &NodeConfig,
    listener: &ListenerConfig,
    viewer: &Viewer,
    image: &Image,
) -> Option<Login> {
    let given = viewer.password.as_ref()?;
    let has_credential = |offered: &&SaslMechanism| match offered {
        SaslMechanism::Plain => {
            listener.jaas_users.contains(&given.user) || config.security.has_user(&image.users, &given.user)
        }
        SaslMechanism::OAuthBearer => false,
        SaslMechanism::Scram(hash) => config
            .security
            .credential(&image.users, &given.user, *hash)
            .is_some(),
    };
    let usable = listener.mechanisms.iter().filter(has_credential);
    let best = usable.min_by_key(|mechanism| **mechanism == SaslMechanism::Plain)?;
    Login::with_password(*best, given.user.clone(), given.password.clone())
}

/// Builds the TLS configuration for connecting to one of the node's own listeners. It trusts the authorities of the
/// listener, of the cluster port and of the system, and the certificates in the listener's own chain. If the listener
/// asks for a client certificate, it presents the listener's.
fn client_tls(
    config: &NodeConfig,
    tls: &Tls,
    client_auth: ClientAuth,
) -> Result<Arc<rustls::ClientConfig>, RunError> {
    let identity = tls.identity();
    let cluster = config.security.nodes.certificate.iter();
    let trusted = (tls.trusted().into_iter())
        .chain(cluster.flat_map(|cluster| cluster.tls.trusted()))
        .chain(identity.cert.iter().flat_map(|der| X509::from_der(der)))
        .chain(client::system_authorities());
    let verifier = ServerVerifier {
        trusted: trusted.collect(),
        ignores_host_name: false,
        allows_sha1: true,
    };
    let identity = Some(identity).filter(|_| client_auth != ClientAuth::None);
    Ok(tls::client_config(tls::provider(), rustls::ALL_VERSIONS, verifier, identity)?.into())
}
