//! Kafka's broker settings that Raudal cannot honour: those it can ignore, and those it must not.

use super::Property;

/// They tune the JVM broker, its quorum, or a feature that is absent or that another setting must turn on.
/// A name that ends in a dot stands for all that start with it.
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
    log.roll.jitter. log.segment.delete.delay.ms max.connection.creation.rate metadata. metric.reporters
    metrics. num.io.threads num.network.threads num.recovery.threads.per.data.dir
    num.replica.alter.log.dirs.threads num.replica.fetchers offsets.
    password.encoder. port producer.id.expiration.check.interval.ms
    producer.purgatory. queued.max.request.bytes queued.max.requests quota.window. remote. replica.
    replication.quota. request.timeout.ms reserved.broker.max.id sasl. security.providers
    server.max.startup.time.ms share. socket.connection.setup. socket.listen.backlog.size ssl.
    telemetry.max.bytes transaction. unclean.leader.election.interval.ms unstable.
    zookeeper.
";

/// What a setting may say without asking for protection that the node would not give.
enum Harmless {
    Empty,
    Only(&'static str),
    OneItem,
    BothRoles,
}

const ONE_COPY: &str = "without --peers, a node keeps one copy";
const ONE_NODE: &str =
    "Raudal cannot join a Kafka quorum, its nodes have both roles, and --peers names its own voters";
const NO_PLUGINS: &str = "Raudal cannot run a Java policy, so nothing would be checked";

const GUARDED: [(&str, Harmless, &str); 17] = [
    ("alter.config.policy.class.name", Harmless::Empty, NO_PLUGINS),
    ("controller.quorum.bootstrap.servers", Harmless::OneItem, ONE_NODE),
    ("controller.quorum.voters", Harmless::OneItem, ONE_NODE),
    ("create.topic.policy.class.name", Harmless::Empty, NO_PLUGINS),
    ("default.replication.factor", Harmless::Only("1"), ONE_COPY),
    ("log.cleaner.enable", Harmless::Only("true"), "Raudal always compacts a topic whose policy says so"),
    ("max.connections.per.ip.overrides", Harmless::Empty, "Raudal has one limit for all addresses"),
    ("min.insync.replicas", Harmless::Only("1"), ONE_COPY),
    ("offsets.topic.replication.factor", Harmless::Only("1"), ONE_COPY),
    ("process.roles", Harmless::BothRoles, ONE_NODE),
    ("remote.log.storage.system.enable", Harmless::Only("false"), "Raudal has no tiered storage"),
    (
        "security.protocol",
        Harmless::Only("PLAINTEXT"),
        "that is a client's setting, and a node takes its protocols from `listeners`",
    ),
    ("share.coordinator.state.topic.min.isr", Harmless::Only("1"), ONE_COPY),
    ("share.coordinator.state.topic.replication.factor", Harmless::Only("1"), ONE_COPY),
    ("transaction.state.log.min.isr", Harmless::Only("1"), ONE_COPY),
    ("transaction.state.log.replication.factor", Harmless::Only("1"), ONE_COPY),
    ("zookeeper.metadata.migration.enable", Harmless::Only("false"), ONE_NODE),
];

/// The names that a typo may have meant.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    let ignored = IGNORED.split_whitespace().filter(|name| !name.ends_with('.'));
    ignored.chain(GUARDED.iter().map(|(name, ..)| *name))
}

/// Whether this is a setting of Kafka's that can be left out. One that must not be is an error.
pub(super) fn is_ignorable(property: &Property, is_standalone: bool) -> Result<bool, String> {
    let Property { name, value, .. } = property;
    let Some((_, harmless, reason)) = GUARDED.iter().find(|(guarded, ..)| guarded == name) else {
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
    let is_moot = !is_standalone && (*reason == ONE_COPY || matches!(harmless, Harmless::OneItem));
    if is_harmless || is_moot || value.is_empty() {
        return Ok(true);
    }
    Err(property.refusal(format_args!("{reason}; remove the line to start without it{remedy}")))
}
