//! Lists the Kafka broker settings that Raudal does not implement, or cannot honour with every value, and decides which
//! of them a file may contain.

use super::{ConfigFileError, Property};

/// The settings that are safe to ignore. They tune the JVM broker or its quorum, or a feature that Raudal lacks or that
/// another setting must first turn on. A name that ends in a dot is a prefix. A setting that Raudal implements, or one
/// in [`GUARDED`], is not ignored even if a prefix covers it.
const IGNORED: &str = "
    add.partitions.to.txn. advertised.host.name advertised.port
    alter.log.dirs.replication. auto.include.jmx.reporter background.threads
    broker.heartbeat.interval.ms broker.id.generation.enable
    client.quota.callback.class cluster.id compression.gzip.level compression.lz4.level compression.zstd.level
    config.providers config.providers. confluent.license. confluent.metrics. confluent.support.
    control.plane.listener.name
    controlled.shutdown. controller. cordoned.log.dirs delegation.token. delete.records.purgatory.
    early.start.listeners errors.deadletterqueue. fetch.purgatory. follower.fetch. group. host.name
    initial.broker.registration.timeout.ms inter.broker.listener.name inter.broker.protocol.version
    internal.metadata. kafka.metrics. leader.imbalance. listener.name. log.cleaner.io.buffer.load.factor
    log.cleaner.io.buffer.size log.cleaner.threads log.dir.failure.timeout.ms
    log.flush.offset.checkpoint.interval.ms log.flush.start.offset.checkpoint.interval.ms
    log.index.size.max.bytes log.initial.task.delay.ms log.local.retention. log.message.downconversion.enable
    log.message.format.version log.message.timestamp.difference.max.ms log.preallocate log.remote.
    log.roll.jitter. log.segment.delete.delay.ms metadata. metric.reporters
    metrics. num.io.threads num.network.threads num.recovery.threads.per.data.dir
    num.replica.alter.log.dirs.threads num.replica.fetchers offsets.
    password.encoder. port producer.id.expiration.check.interval.ms
    producer.purgatory. queued.max.request.bytes queued.max.requests quota.window. remote. replica.
    replication.quota. request.timeout.ms reserved.broker.max.id sasl. security.providers
    server.max.startup.time.ms share. socket.connection.setup. socket.listen.backlog.size ssl.
    telemetry.max.bytes transaction. unclean.leader.election.interval.ms unstable.
    zookeeper.
";

/// The values of a [`Guarded`] setting that are harmless, because the node does what they ask for. An empty value is
/// always harmless.
enum Harmless {
    /// No other value is harmless.
    Empty,
    /// This one value is harmless.
    Only(&'static str),
    /// A list with a single item is harmless.
    OneItem,
    /// A list that has both `broker` and `controller` is harmless.
    BothRoles,
}

const ONE_COPY: &str = "without --peers, a node keeps one copy";
const ONE_NODE: &str =
    "Raudal cannot join a Kafka quorum, its nodes have both roles, and --peers names its own voters";
const NO_PLUGINS: &str = "Raudal cannot run a Java policy, so nothing would be checked";

/// A setting that is not safe to ignore, because its value may ask for protection that the operator relies on.
struct Guarded {
    name: &'static str,
    harmless: Harmless,
    /// The explanation in the error for any other value.
    reason: &'static str,
}

const GUARDED: [Guarded; 17] = [
    Guarded {
        name: "alter.config.policy.class.name",
        harmless: Harmless::Empty,
        reason: NO_PLUGINS,
    },
    Guarded {
        name: "controller.quorum.bootstrap.servers",
        harmless: Harmless::OneItem,
        reason: ONE_NODE,
    },
    Guarded {
        name: "controller.quorum.voters",
        harmless: Harmless::OneItem,
        reason: ONE_NODE,
    },
    Guarded {
        name: "create.topic.policy.class.name",
        harmless: Harmless::Empty,
        reason: NO_PLUGINS,
    },
    Guarded {
        name: "default.replication.factor",
        harmless: Harmless::Only("1"),
        reason: ONE_COPY,
    },
    Guarded {
        name: "log.cleaner.enable",
        harmless: Harmless::Only("true"),
        reason: "Raudal always compacts a topic whose policy says so",
    },
    Guarded {
        name: "max.connections.per.ip.overrides",
        harmless: Harmless::Empty,
        reason: "Raudal has one limit for all addresses",
    },
    Guarded {
        name: "min.insync.replicas",
        harmless: Harmless::Only("1"),
        reason: ONE_COPY,
    },
    Guarded {
        name: "offsets.topic.replication.factor",
        harmless: Harmless::Only("1"),
        reason: ONE_COPY,
    },
    Guarded {
        name: "process.roles",
        harmless: Harmless::BothRoles,
        reason: ONE_NODE,
    },
    Guarded {
        name: "remote.log.storage.system.enable",
        harmless: Harmless::Only("false"),
        reason: "Raudal has no tiered storage",
    },
    Guarded {
        name: "security.protocol",
        harmless: Harmless::Only("PLAINTEXT"),
        reason: "that is a client's setting, and a node takes its protocols from `listeners`",
    },
    Guarded {
        name: "share.coordinator.state.topic.min.isr",
        harmless: Harmless::Only("1"),
        reason: ONE_COPY,
    },
    Guarded {
        name: "share.coordinator.state.topic.replication.factor",
        harmless: Harmless::Only("1"),
        reason: ONE_COPY,
    },
    Guarded {
        name: "transaction.state.log.min.isr",
        harmless: Harmless::Only("1"),
        reason: ONE_COPY,
    },
    Guarded {
        name: "transaction.state.log.replication.factor",
        harmless: Harmless::Only("1"),
        reason: ONE_COPY,
    },
    Guarded {
        name: "zookeeper.metadata.migration.enable",
        harmless: Harmless::Only("false"),
        reason: ONE_NODE,
    },
];

/// Returns the full names in this file's lists, as suggestions for a mistyped name.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    let ignored = IGNORED.split_whitespace().filter(|name| !name.ends_with('.'));
    ignored.chain(GUARDED.iter().map(|guarded| guarded.name))
}

/// Returns whether `property` is a Kafka setting that is safe to ignore. Fails if it is a guarded setting whose value
/// asks for something that the node would not provide.
pub(super) fn is_ignorable(property: &Property, is_standalone: bool) -> Result<bool, ConfigFileError> {
    let Property { name, value, .. } = property;
    let Some(Guarded { harmless, reason, .. }) = GUARDED.iter().find(|guarded| guarded.name == name) else {
        let covers = |entry: &str| entry == name || (entry.ends_with('.') && name.starts_with(entry));
        return Ok(IGNORED.split_whitespace().any(covers));
    };
    let has_role = |role| property.items().any(|item| item == role);
    let (is_harmless, remedy) = match harmless {
        Harmless::Empty => (false, String::new()),
        Harmless::Only(only) => (value.eq_ignore_ascii_case(only), format!(", or set it to {only}")),
        Harmless::OneItem => (property.items().count() <= 1, String::new()),
        Harmless::BothRoles => (has_role("broker") && has_role("controller"), String::new()),
    };
    // A node with `--peers` does replicate, and takes its voters from that flag. So it may have a replication factor or
    // a minimum ISR above 1, and a list of several controllers.
    let is_met_by_peers = !is_standalone && (*reason == ONE_COPY || matches!(harmless, Harmless::OneItem));
    if is_harmless || is_met_by_peers || value.is_empty() {
        return Ok(true);
    }
    Err(property.invalid(format_args!(
        "{reason}; remove the line to start without it{remedy}"
    )))
}
