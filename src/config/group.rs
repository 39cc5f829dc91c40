//! Declares and checks the group settings, and works out the values that apply to one group.

use jiff::SpanRelativeTo;
use jiff::fmt::temporal::SpanParser;

use super::{Kind, Overrides, SettingError, Settings};

const OFFSET_RESET: &str = "share.auto.offset.reset";
const ISOLATION_LEVEL: &str = "share.isolation.level";
const RENEW_ENABLE: &str = "share.renew.acknowledge.enable";
pub const DEAD_LETTER_TOPIC: &str = "errors.deadletterqueue.topic.name";
const COPY_RECORD_ENABLE: &str = "errors.deadletterqueue.copy.record.enable";
const NO_EFFECT: &str = "Has no effect in Raudal, which computes each assignment at once.";

/// A group setting that is a number. One broker setting gives its default and its help text, and two others its range.
pub struct GroupNumber {
    pub name: &'static str,
    pub broker_name: &'static str,
    /// Reads the lowest value, the default and the highest value from the broker's settings.
    from_broker: fn(&Settings) -> [i32; 3],
}

const CONSUMER_HEARTBEAT: GroupNumber = GroupNumber {
    name: "consumer.heartbeat.interval.ms",
    broker_name: "group.consumer.heartbeat.interval.ms",
    from_broker: |it| {
        [
            it.min_consumer_heartbeat_ms,
            it.consumer_heartbeat_interval_ms,
            it.max_consumer_heartbeat_ms,
        ]
    },
};
const CONSUMER_SESSION: GroupNumber = GroupNumber {
    name: "consumer.session.timeout.ms",
    broker_name: "group.consumer.session.timeout.ms",
    from_broker: |it| {
        [
            it.min_consumer_session_ms,
            it.consumer_session_timeout_ms,
            it.max_consumer_session_ms,
        ]
    },
};
const DELIVERY_LIMIT: GroupNumber = GroupNumber {
    name: "share.delivery.count.limit",
    broker_name: "group.share.delivery.count.limit",
    from_broker: |it| [it.min_delivery_limit, it.delivery_limit, it.max_delivery_limit],
};
const SHARE_HEARTBEAT: GroupNumber = GroupNumber {
    name: "share.heartbeat.interval.ms",
    broker_name: "group.share.heartbeat.interval.ms",
    from_broker: |it| {
        [
            it.min_share_heartbeat_ms,
            it.share_heartbeat_ms,
            it.max_share_heartbeat_ms,
        ]
    },
};
const LOCK_LIMIT: GroupNumber = GroupNumber {
    name: "share.partition.max.record.locks",
    broker_name: "group.share.partition.max.record.locks",
    from_broker: |it| [it.min_lock_limit, it.lock_limit, it.max_lock_limit],
};
const LOCK_DURATION: GroupNumber = GroupNumber {
    name: "share.record.lock.duration.ms",
    broker_name: "group.share.record.lock.duration.ms",
    from_broker: |it| {
        [
            it.min_lock_duration_ms,
            it.lock_duration_ms,
            it.max_lock_duration_ms,
        ]
    },
};
const SHARE_SESSION: GroupNumber = GroupNumber {
    name: "share.session.timeout.ms",
    broker_name: "group.share.session.timeout.ms",
    from_broker: |it| {
        [
            it.min_share_session_ms,
            it.share_session_ms,
            it.max_share_session_ms,
        ]
    },
};

pub const GROUP_NUMBERS: &[GroupNumber] = &[
    CONSUMER_HEARTBEAT,
    CONSUMER_SESSION,
    DELIVERY_LIMIT,
    SHARE_HEARTBEAT,
    LOCK_LIMIT,
    LOCK_DURATION,
    SHARE_SESSION,
];

/// A group setting that no broker setting gives a default.
pub struct GroupOption {
    pub name: &'static str,
    pub kind: Kind,
    pub default: &'static str,
    pub help: &'static str,
}

pub const GROUP_OPTIONS: &[GroupOption] = &[
    GroupOption {
        name: OFFSET_RESET,
        kind: Kind::String,
        default: "latest",
        help: "Where a share group starts in a topic that it has not read yet: `latest`, `earliest`, or `by_duration:` with an ISO 8601 duration such as `PT6H`.",
    },
    GroupOption {
        name: ISOLATION_LEVEL,
        kind: Kind::String,
        default: "read_uncommitted",
        help: "With `read_committed`, a share group gets no records of aborted or open transactions.",
    },
    GroupOption {
        name: RENEW_ENABLE,
        kind: Kind::Boolean,
        default: "true",
        help: "Whether a share group's members may renew the locks on their records.",
    },
    GroupOption {
        name: DEAD_LETTER_TOPIC,
        kind: Kind::String,
        default: "",
        help: "The topic for a share group's dead letters, which are the records that were rejected or reached the delivery limit. If it is empty, they are dropped.",
    },
    GroupOption {
        name: COPY_RECORD_ENABLE,
        kind: Kind::Boolean,
        default: "false",
        help: "Whether a dead letter has the record's key, value and headers, besides the headers that say where the record is.",
    },
    GroupOption {
        name: "consumer.assignment.interval.ms",
        kind: Kind::Int,
        default: "1000",
        help: NO_EFFECT,
    },
    GroupOption {
        name: "consumer.assignor.offload.enable",
        kind: Kind::Boolean,
        default: "true",
        help: NO_EFFECT,
    },
    GroupOption {
        name: "share.assignment.interval.ms",
        kind: Kind::Int,
        default: "1000",
        help: NO_EFFECT,
    },
    GroupOption {
        name: "share.assignor.offload.enable",
        kind: Kind::Boolean,
        default: "true",
        help: NO_EFFECT,
    },
];

impl GroupNumber {
    /// Returns the names of the broker settings that give the lowest and the highest value.
    pub fn bound_names(&self) -> [String; 2] {
        let (group_type, rest) = self.name.split_once('.').unwrap_or_default();
        ["min", "max"].map(|bound| format!("group.{group_type}.{bound}.{rest}"))
    }

    /// Returns the value in force. A stored value is kept within the range, which may have narrowed since it was set.
    fn value(&self, broker: &Settings, overrides: &Overrides) -> i32 {
        let [min, default, max] = (self.from_broker)(broker);
        let own = overrides.get(self.name).and_then(|text| text.parse::<i32>().ok());
        own.map_or(default, |own| own.min(max).max(min))
    }

    fn check(&self, broker: &Settings, text: &str) -> Result<String, String> {
        let [min, _, max] = (self.from_broker)(broker);
        let number = text.parse::<i32>().ok().filter(|it| (min..=max).contains(it));
        number.map(|number| number.to_string()).ok_or_else(|| {
            let [min_name, max_name] = self.bound_names();
            format!("a whole number from {min} ({min_name}) to {max} ({max_name})")
        })
    }
}

impl GroupOption {
    fn check(&self, text: &str) -> Result<String, String> {
        let stored = match self.kind {
            Kind::Boolean => text.to_ascii_lowercase(),
            _ => text.to_owned(),
        };
        let (is_valid, expected) = match (self.name, self.kind) {
            (OFFSET_RESET, _) => (
                OffsetReset::parse(text).is_some(),
                "latest, earliest, or by_duration: with a duration such as PT6H or P2D",
            ),
            (ISOLATION_LEVEL, _) => (
                ["read_committed", "read_uncommitted"].contains(&text),
                "read_committed or read_uncommitted",
            ),
            (DEAD_LETTER_TOPIC, _) => (
                !text.starts_with("__"),
                "the name of a topic that does not start with two underscores",
            ),
            (_, Kind::Boolean) => (stored.parse::<bool>().is_ok(), "true or false"),
            _ => (
                text.parse::<i32>().is_ok_and(|number| number >= 0),
                "a whole number from 0 up",
            ),
        };
        is_valid.then_some(stored).ok_or_else(|| expected.to_owned())
    }
}

/// Checks one group setting against the ranges in the `broker` settings, and returns its value in the form to store.
pub fn check_group_override(broker: &Settings, name: &str, value: &str) -> Result<String, SettingError> {
    let checked = if let Some(number) = GROUP_NUMBERS.iter().find(|known| known.name == name) {
        number.check(broker, value.trim())
    } else if let Some(option) = GROUP_OPTIONS.iter().find(|known| known.name == name) {
        option.check(value.trim())
    } else {
        let numbers = GROUP_NUMBERS.iter().map(|known| known.name);
        let known = numbers.chain(GROUP_OPTIONS.iter().map(|known| known.name));
        return Err(SettingError::unknown(name, known));
    };
    checked.map_err(|expected| SettingError::Value {
        name: name.to_owned(),
        value: value.to_owned(),
        expected,
    })
}

/// Checks that a group's own settings leave its members time for a heartbeat before their sessions end.
pub fn check_group_timeouts(broker: &Settings, overrides: &Overrides) -> Result<(), SettingError> {
    for pair in [
        [CONSUMER_SESSION, CONSUMER_HEARTBEAT],
        [SHARE_SESSION, SHARE_HEARTBEAT],
    ] {
        let [session, heartbeat] = &pair;
        let [session_ms, heartbeat_ms] = pair.each_ref().map(|number| number.value(broker, overrides));
        if pair.iter().any(|number| overrides.contains_key(number.name)) && session_ms <= heartbeat_ms {
            return Err(SettingError::Value {
                name: session.name.to_owned(),
                value: session_ms.to_string(),
                expected: format!("more than {}, which is {heartbeat_ms}", heartbeat.name),
            });
        }
    }
    Ok(())
}

/// The value of `share.auto.offset.reset`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OffsetReset {
    #[default]
    Latest,
    Earliest,
    /// The group starts at the first record that is at most this old.
    ByDuration {
        ms: i64,
    },
}

impl OffsetReset {
    fn parse(text: &str) -> Option<Self> {
        match text {
            "latest" => Some(Self::Latest),
            "earliest" => Some(Self::Earliest),
            _ => {
                let span = SpanParser::new()
                    .parse_span(text.strip_prefix("by_duration:")?)
                    .ok()?;
                let duration = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
                let ms = duration.as_millis().try_into().ok()?;
                (!duration.is_negative()).then_some(Self::ByDuration { ms })
            }
        }
    }
}

/// The settings in force for one group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupSettings<'a> {
    pub consumer_session_timeout_ms: i32,
    pub consumer_heartbeat_interval_ms: i32,
    pub share_session_timeout_ms: i32,
    pub share_heartbeat_interval_ms: i32,
    pub record_lock_duration_ms: i32,
    pub delivery_count_limit: i16,
    /// The value of `share.partition.max.record.locks`.
    pub max_record_locks: usize,
    pub offset_reset: OffsetReset,
    /// Whether `share.isolation.level` is `read_committed`.
    pub reads_committed: bool,
    /// The value of `share.renew.acknowledge.enable`.
    pub allows_renewal: bool,
    /// The value of `errors.deadletterqueue.topic.name`, unless that is empty.
    pub dead_letter_topic: Option<&'a str>,
    /// The value of `errors.deadletterqueue.copy.record.enable`.
    pub copies_dead_letters: bool,
}

impl<'a> GroupSettings<'a> {
    /// Applies a group's `overrides` on top of the broker's settings. This allocates nothing, because every share fetch
    /// calls it.
    pub fn new(broker: &Settings, overrides: &'a Overrides) -> Self {
        let text = |name: &str| overrides.get(name).map(String::as_str);
        Self {
            consumer_session_timeout_ms: CONSUMER_SESSION.value(broker, overrides),
            consumer_heartbeat_interval_ms: CONSUMER_HEARTBEAT.value(broker, overrides),
            share_session_timeout_ms: SHARE_SESSION.value(broker, overrides),
            share_heartbeat_interval_ms: SHARE_HEARTBEAT.value(broker, overrides),
            record_lock_duration_ms: LOCK_DURATION.value(broker, overrides),
            delivery_count_limit: DELIVERY_LIMIT.value(broker, overrides) as i16,
            max_record_locks: LOCK_LIMIT.value(broker, overrides) as usize,
            offset_reset: text(OFFSET_RESET)
                .and_then(OffsetReset::parse)
                .unwrap_or_default(),
            reads_committed: text(ISOLATION_LEVEL) == Some("read_committed"),
            allows_renewal: text(RENEW_ENABLE) != Some("false"),
            dead_letter_topic: text(DEAD_LETTER_TOPIC).filter(|name| !name.is_empty()),
            copies_dead_letters: text(COPY_RECORD_ENABLE) == Some("true"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Setting;

    #[test]
    fn each_number_reads_the_broker_settings_that_it_names() {
        for number in GROUP_NUMBERS {
            let [min_name, max_name] = number.bound_names();
            for (position, name) in [&*min_name, number.broker_name, &*max_name]
                .into_iter()
                .enumerate()
            {
                let setting = Setting::named(name).unwrap();
                let mut broker = Settings::default();
                let mut expected = (number.from_broker)(&broker);
                expected[position] = setting.default as i32 + 1;
                broker.set(name, &expected[position].to_string()).unwrap();
                assert_eq!((number.from_broker)(&broker), expected, "{name}");
            }
        }
    }

    #[test]
    fn the_reported_defaults_are_those_in_force() {
        let broker = Settings::default();
        let defaults = GROUP_OPTIONS.iter().map(|option| {
            let stored = check_group_override(&broker, option.name, option.default).unwrap();
            (option.name.to_owned(), stored)
        });
        assert_eq!(
            GroupSettings::new(&broker, &defaults.collect()),
            GroupSettings::new(&broker, &Overrides::new())
        );
    }

    #[test]
    fn a_stored_number_stays_within_a_range_that_has_narrowed() {
        let overrides = Overrides::from([(DELIVERY_LIMIT.name.to_owned(), "9".to_owned())]);
        let mut broker = Settings::default();
        assert_eq!(GroupSettings::new(&broker, &overrides).delivery_count_limit, 9);
        broker.set("group.share.max.delivery.count.limit", "7").unwrap();
        assert_eq!(GroupSettings::new(&broker, &overrides).delivery_count_limit, 7);
    }

    #[test]
    fn a_duration_is_read_as_iso_8601() {
        let ms = |duration: &str| match OffsetReset::parse(&format!("by_duration:{duration}"))? {
            OffsetReset::ByDuration { ms } => Some(ms),
            _ => None,
        };
        assert_eq!(
            ["PT0S", "PT1.5S", "pt90m", "P2DT1H"].map(ms),
            [0, 1500, 5_400_000, 176_400_000].map(Some)
        );
        assert_eq!(["", "1h", "-PT1H", "P1M"].map(ms), [None; 4]);
    }
}
