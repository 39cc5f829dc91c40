//! Gives the cluster port the protection of Kafka's controller and inter-broker listeners, whose work it does.
//!
//! TLS becomes mutual TLS with the listener's stores, and SASL PLAIN a login in the nodes' greeting. Where a listener
//! asks for anything else, the node gets no credentials here, and `daemon/exposure.rs` demands a secret.

use super::peers::Membership;
use super::problems::Problems;
use super::security::SecurityArgs;
use super::{sasl, tls};
use crate::config::{Address, ConfigFile, NodeListener, Roles};
use crate::daemon::{ClusterProtection, HostPort, Listen};
use crate::protocol::wire::Secret;
use crate::security::listener::{Protocol, SaslMechanism};
use crate::security::nodes::{ClusterTls, ListenerRules, NodeLogin};
use crate::security::policy::Policy;
use crate::security::principal::{ANONYMOUS, USER_PREFIX};
use crate::security::sasl::jaas_users::JaasUsers;
use crate::security::tls::{ClientAuth, TlsSources};

/// The most bytes of a user's name and password together, which must fit into a greeting.
const MAX_LOGIN_BYTES: usize = 512;

pub struct BetweenNodes {
    pub protection: ClusterProtection,
    /// The name of the listener whose credentials the cluster port uses.
    pub listener: Option<String>,
}

/// Adds the file's credentials for other nodes to `policy`, unless a flag decides how the nodes authenticate.
pub fn apply(
    file: &ConfigFile,
    membership: &Membership,
    listens: &[Listen],
    flags: &SecurityArgs,
    policy: &mut Policy,
    problems: &mut Problems,
) -> BetweenNodes {
    let mut own_problems = Problems::default();
    let uses_file =
        !membership.peers.is_empty() && !flags.has_cluster_credentials() && !flags.cluster_plaintext;
    let listener = deciding_listener(file, policy)
        .filter(|listener| uses_file && add_credentials(file, listener, policy, &mut own_problems).is_some())
        .map(|listener| listener.name);
    if let Some(name) = &listener {
        tracing::info!("the cluster port authenticates nodes with the credentials of the listener {name}");
        let controller = file.listener_of_controllers();
        let has_open_controllers = controller.is_some_and(|it| it.protocol == Protocol::Plaintext);
        if has_open_controllers && file.has_roles(Roles::BrokerOnly) && lets_anonymous_do_everything(policy) {
            policy.nodes.rules.open_voters = membership.peers.keys().copied().collect();
        }
    }
    let protection = if problems.merge(own_problems) || flags.has_cluster_credentials() {
        ClusterProtection::Configured
    } else {
        protection_in_file(file, membership, listens, policy)
    };
    BetweenNodes { protection, listener }
}

fn lets_anonymous_do_everything(policy: &Policy) -> bool {
    !policy.has_acls || policy.superusers.contains(ANONYMOUS)
}

fn protection_in_file(
    file: &ConfigFile,
    membership: &Membership,
    listens: &[Listen],
    policy: &Policy,
) -> ClusterProtection {
    let controller = file.listener_of_controllers();
    // The files of controllers often name the brokers' listener, which they do not have.
    let (is_protected, has_open_listener) = if file.has_roles(Roles::ControllerOnly) {
        (
            controller
                .as_ref()
                .is_some_and(|it| it.protocol != Protocol::Plaintext),
            true,
        )
    } else {
        let name = file.inter_broker_listener().name;
        let is_port_local = membership.cluster_listen.as_ref().is_some_and(is_loopback);
        let is_as_exposed = |listen: &Listen| is_port_local || !is_loopback(&listen.address);
        let mut listeners = policy.listeners.iter().zip(listens);
        (
            file.protects_listeners_between_nodes(),
            listeners.any(|(own, listen)| {
                own.name == name && own.protocol == Protocol::Plaintext && is_as_exposed(listen)
            }),
        )
    };
    if is_protected {
        ClusterProtection::RequiredByFile
    } else if membership.is_from_file
        && controller.is_some()
        && has_open_listener
        && lets_anonymous_do_everything(policy)
    {
        ClusterProtection::WaivedByFile
    } else {
        ClusterProtection::Unspecified
    }
}

fn is_loopback(address: &HostPort) -> bool {
    let host = address.host.clone();
    Address { host, port: 0 }.is_loopback()
}

/// Returns the listener whose protection the cluster port takes. That is the controller listener if it has any, since
/// every node has its settings. It must then not lack TLS or authentication that the inter-broker listener has.
fn deciding_listener(file: &ConfigFile, policy: &Policy) -> Option<NodeListener> {
    let is_secure = |listener: &NodeListener| listener.protocol != Protocol::Plaintext;
    let inter_broker = Some(file.inter_broker_listener())
        .filter(|it| is_secure(it) && !file.has_roles(Roles::ControllerOnly));
    match (file.listener_of_controllers().filter(is_secure), inter_broker) {
        (Some(controller), Some(inter_broker)) => {
            let lacks_tls = inter_broker.protocol.has_tls() && !controller.protocol.has_tls();
            let lacks_login =
                authenticates(file, &inter_broker, policy) && !authenticates(file, &controller, policy);
            (!lacks_tls && !lacks_login).then_some(controller)
        }
        (controller, inter_broker) => controller.or(inter_broker),
    }
}

/// Returns whether the listener turns away peers that do not authenticate, by the file or by a flag.
fn authenticates(file: &ConfigFile, listener: &NodeListener, policy: &Policy) -> bool {
    let mut for_clients = policy.listeners.iter().filter(|own| own.name == listener.name);
    listener.protocol.has_sasl()
        || matches!(
            file.client_auth(&listener.name, false),
            Ok(Some(ClientAuth::Required))
        )
        || for_clients.any(|own| own.requires_authentication())
}

/// Returns `None`, and leaves `policy` as it is, unless the file has all that the listener's protocol needs.
fn add_credentials(
    file: &ConfigFile,
    listener: &NodeListener,
    policy: &mut Policy,
    problems: &mut Problems,
) -> Option<()> {
    let certificate = listener
        .protocol
        .has_tls()
        .then(|| certificate_of(file, &listener.name, problems));
    let rules = listener
        .protocol
        .has_sasl()
        .then(|| login_of(file, listener, problems));
    if matches!(certificate, Some(None)) || matches!(rules, Some(None)) {
        return None;
    }
    problems.note(file.check_no_plugins());
    let admits_anyone = !authenticates(file, listener, policy) && lets_anonymous_do_everything(policy);
    policy.nodes.certificate = certificate.flatten();
    policy.nodes.rules = ListenerRules {
        needs_superuser: policy.has_acls && !admits_anyone,
        ..rules.flatten().unwrap_or_default()
    };
    problems.note(check_admits_itself(policy));
    Some(())
}

fn certificate_of(file: &ConfigFile, listener: &str, problems: &mut Problems) -> Option<ClusterTls> {
    let sources = TlsSources {
        key_store: file.key_store(listener),
        trust_store: file.trust_store(listener),
        needs_tls_1_3: true,
        ignores_host_name: file.ignores_host_names(listener),
    };
    sources.trust_store.certificates.as_ref()?;
    let name_rules = problems.note(file.name_rules(listener));
    Some(ClusterTls {
        tls: tls::load(sources, problems)?,
        name_rules: name_rules?.unwrap_or_default(),
        is_of_listener: true,
    })
}

/// Returns the rules with the listener's PLAIN login, and the users that it accepts.
fn login_of(file: &ConfigFile, listener: &NodeListener, problems: &mut Problems) -> Option<ListenerRules> {
    if !listener.uses_plain {
        return None;
    }
    let mut entries =
        problems.note(file.jaas_entries(&listener.name, SaslMechanism::Plain, &sasl::system_properties()))?;
    let options = &mut entries.first_mut()?.options;
    let (user, password) = (options.get("username")?.clone(), options.get("password")?.clone());
    if user.is_empty() || password.is_empty() || user.len() + password.len() > MAX_LOGIN_BYTES {
        problems.add(format_args!(
            "the username and the password of the listener {} must not be empty, and may have {MAX_LOGIN_BYTES} bytes together",
            listener.name
        ));
        return None;
    }
    // A Kafka broker only dials the controller listener, so its entry for that one lists no users. Here it is dialled too.
    options.entry(format!("user_{user}")).or_insert(password.clone());
    Some(ListenerRules {
        login: Some(NodeLogin {
            user,
            password: Secret(password.into()),
        }),
        users: JaasUsers::new(&entries),
        ..ListenerRules::default()
    })
}

/// Fails if other nodes with the same file would turn this one away.
fn check_admits_itself(policy: &Policy) -> Result<(), String> {
    let nodes = &policy.nodes;
    if let Some(NodeLogin { user, .. }) = &nodes.rules.login
        && !policy.admits_node_login(nodes.rules.login.as_ref())
    {
        return Err(format!(
            "other nodes would refuse this node's login; user_{user} must have its password, and with ACLs \
             {USER_PREFIX}{user} must be in super.users"
        ));
    }
    let Some(cluster) = &nodes.certificate else {
        return Ok(());
    };
    let identity = cluster.tls.identity();
    let own = identity.end_entity_cert().map_err(|error| error.to_string())?;
    policy
        .check_node_certificate(cluster, own)
        .map_err(|error| format!("other nodes would refuse this node: {error}; add it to super.users"))
}
