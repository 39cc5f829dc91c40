//! The topic settings that turn a feature on.

use super::Overrides;
use super::tiering::{COPY_DISABLE, DELETE_ON_DISABLE, REMOTE_STORAGE_ENABLE};

pub const DEAD_LETTERS_ENABLE: &str = "errors.deadletterqueue.group.enable";

/// A topic setting that is `true` or `false`, and that no broker setting gives a default. It is `false` unless set.
pub struct TopicSwitch {
    pub name: &'static str,
    pub help: &'static str,
}

pub const TOPIC_SWITCHES: &[TopicSwitch] = &[
    TopicSwitch {
        name: DEAD_LETTERS_ENABLE,
        help: "Whether share groups may write their dead letters to the topic.",
    },
    TopicSwitch {
        name: COPY_DISABLE,
        help: "Whether a tiered topic pauses its uploads. Its remote records stay readable, and newer ones stay on the disks.",
    },
    TopicSwitch {
        name: DELETE_ON_DISABLE,
        help: "Whether tiering may be turned off for the topic, which deletes its remote records.",
    },
    TopicSwitch {
        name: REMOTE_STORAGE_ENABLE,
        help: "Whether the topic is tiered, so that its records are uploaded to the object store.",
    },
];

pub(super) fn is_on(overrides: &Overrides, name: &str) -> bool {
    overrides.get(name).is_some_and(|value| value == "true")
}

/// Returns whether a topic with these settings may be a share group's dead-letter topic.
pub fn accepts_dead_letters(overrides: &Overrides) -> bool {
    is_on(overrides, DEAD_LETTERS_ENABLE)
}
