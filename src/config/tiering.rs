//! The topic settings of tiered storage, and the rules that they must meet together.

use super::switches::is_on;
use super::{Overrides, SettingError, Settings, TopicSettings};

pub const REMOTE_STORAGE_ENABLE: &str = "remote.storage.enable";
pub(super) const COPY_DISABLE: &str = "remote.log.copy.disable";
pub(super) const DELETE_ON_DISABLE: &str = "remote.log.delete.on.disable";
/// The value of a local retention setting that stands for the retention of the whole log.
const AS_WHOLE_LOG: i64 = -2;

/// A limit by age and a limit by size. `None` stands for no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AgeAndSize {
    pub ms: Option<i64>,
    pub bytes: Option<u64>,
}

impl AgeAndSize {
    /// Takes the values of two settings, in which a negative number stands for no limit.
    fn new(ms: i64, bytes: i64) -> Self {
        Self {
            ms: Some(ms).filter(|ms| *ms >= 0),
            bytes: bytes.try_into().ok(),
        }
    }

    /// Returns whether a segment is past either limit. `later_bytes` is the size of all that follows the segment.
    pub fn is_passed_by(self, age_ms: i64, later_bytes: u64) -> bool {
        self.ms.is_some_and(|ms| age_ms > ms) || self.bytes.is_some_and(|bytes| later_bytes >= bytes)
    }
}

/// The part of [`TopicSettings`] that is about the object store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TieringSettings {
    /// The value of `remote.storage.enable`.
    pub is_enabled: bool,
    /// The value of `remote.log.copy.disable`.
    pub is_copy_disabled: bool,
    local_retention_ms: i64,
    local_retention_bytes: i64,
    copy_lag_ms: i64,
    copy_lag_bytes: i64,
}

fn wrong_value(name: &str, value: impl ToString, expected: impl ToString) -> Result<(), SettingError> {
    Err(SettingError::Value {
        name: name.to_owned(),
        value: value.to_string(),
        expected: expected.to_string(),
    })
}

/// Returns whether a topic with these settings is tiered.
pub fn is_tiered(overrides: &Overrides) -> bool {
    is_on(overrides, REMOTE_STORAGE_ENABLE)
}

/// Refuses a change of a topic's settings that would turn tiering off without permission to delete the remote records.
pub fn check_tiering_change(before: &Overrides, after: &Overrides) -> Result<(), SettingError> {
    if is_tiered(before) && !is_tiered(after) && !is_on(after, DELETE_ON_DISABLE) {
        let expected = format!(
            "true, unless {DELETE_ON_DISABLE}=true allows the remote records to be deleted (to keep them and only stop \
             the uploads, set {COPY_DISABLE}=true)"
        );
        return wrong_value(REMOTE_STORAGE_ENABLE, false, expected);
    }
    Ok(())
}

impl TieringSettings {
    /// `merged` holds the broker's settings with the topic's `overrides` on top.
    pub(super) fn new(merged: &Settings, overrides: &Overrides) -> Self {
        Self {
            is_enabled: is_tiered(overrides),
            is_copy_disabled: is_on(overrides, COPY_DISABLE),
            local_retention_ms: merged.local_retention_ms,
            local_retention_bytes: merged.local_retention_bytes,
            copy_lag_ms: merged.copy_lag_ms,
            copy_lag_bytes: merged.copy_lag_bytes,
        }
    }

    /// Returns whether new records are uploaded.
    pub fn uploads(&self) -> bool {
        self.is_enabled && !self.is_copy_disabled
    }
}

impl TopicSettings {
    /// Returns the retention of the whole log, which has no limit unless `cleanup.policy` includes `delete`.
    pub fn retention(&self) -> AgeAndSize {
        AgeAndSize {
            ms: self.retention_ms.filter(|_| self.deletes),
            bytes: self.retention_bytes.filter(|_| self.deletes),
        }
    }

    /// Returns how much of a tiered log stays on the disk once it is uploaded.
    pub fn local_retention(&self) -> AgeAndSize {
        let tiering = &self.tiering;
        let mut local = AgeAndSize::new(tiering.local_retention_ms, tiering.local_retention_bytes);
        if tiering.local_retention_ms == AS_WHOLE_LOG {
            local.ms = self.retention_ms;
        }
        if tiering.local_retention_bytes == AS_WHOLE_LOG {
            local.bytes = self.retention_bytes;
        }
        local
    }

    /// Returns how long a segment waits before it is uploaded, or `None` if it need not wait.
    pub fn copy_lag(&self) -> Option<AgeAndSize> {
        let tiering = &self.tiering;
        let given = AgeAndSize::new(tiering.copy_lag_ms, tiering.copy_lag_bytes);
        let local = self.local_retention();
        (given.ms != Some(0) && given.bytes != Some(0)).then_some(AgeAndSize {
            ms: given.ms.or(local.ms),
            bytes: given.bytes.or(local.bytes),
        })
    }

    /// Checks that a tiered topic's settings are consistent with each other.
    pub(super) fn check_tiering(&self) -> Result<(), SettingError> {
        let tiering = &self.tiering;
        if !tiering.is_enabled {
            return Ok(());
        }
        if self.compacts {
            let expected = "false in a topic whose cleanup.policy includes compact";
            return wrong_value(REMOTE_STORAGE_ENABLE, true, expected);
        }
        let retention_bytes = self.retention_bytes.map(|bytes| bytes as i64);
        let limits = [
            (
                "ms",
                self.retention_ms,
                tiering.local_retention_ms,
                tiering.copy_lag_ms,
            ),
            (
                "bytes",
                retention_bytes,
                tiering.local_retention_bytes,
                tiering.copy_lag_bytes,
            ),
        ];
        for (unit, whole, given_local, copy_lag) in limits {
            let whole = whole.unwrap_or(-1);
            let local = if given_local == AS_WHOLE_LOG {
                whole
            } else {
                given_local
            };
            let local_name = format!("local.retention.{unit}");
            if whole >= 0 && !(0..=whole).contains(&local) {
                return wrong_value(
                    &local_name,
                    local,
                    format!("at most retention.{unit}, which is {whole}"),
                );
            }
            if tiering.is_copy_disabled && local != whole {
                let expected = format!("-2 or equal to retention.{unit} while {COPY_DISABLE} is true");
                return wrong_value(&local_name, local, expected);
            }
            if (0..copy_lag).contains(&local) {
                let expected = format!("at most the local retention, which is {local}");
                return wrong_value(&format!("remote.copy.lag.{unit}"), copy_lag, expected);
            }
        }
        Ok(())
    }
}
