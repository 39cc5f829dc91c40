//! Puts an audit entry into words, which the log, `raudal audit` and the dashboard share.

use std::fmt;

use jiff::Timestamp;

use super::{Action, AuditEntry, Change, FieldChange, Origin};
use crate::config::loggers::AUDIT_TARGET;

impl AuditEntry {
    pub fn time(&self) -> Timestamp {
        Timestamp::from_millisecond(self.time_ms).unwrap_or_default()
    }

    /// Returns the time in UTC, as people are shown it.
    pub fn time_to_the_second(&self) -> String {
        self.time().strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
    }

    pub fn log(&self) {
        log_line(Some(self), &self.origin, &self.change);
    }
}

/// Logs a change that has no entry, because the trail could not take it.
pub fn log_change(origin: &Origin, change: &Change) {
    log_line(None, origin, change);
}

fn log_line(entry: Option<&AuditEntry>, origin: &Origin, change: &Change) {
    tracing::info!(
        target: AUDIT_TARGET,
        id = entry.map(|entry| entry.id),
        time = entry.map(|entry| tracing::field::display(entry.time())),
        principal = origin.principal,
        address = origin.address,
        client_id = origin.client_id,
        request = origin.request,
        action = change.action.name(),
        kind = change.kind.name(),
        name = change.name,
        failure = change.failure,
        changes = change.field_lines(usize::MAX).join("; "),
        "audit"
    );
}

/// Prints what was done to what, such as `alter topic orders`.
impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let space = if self.name.is_empty() { "" } else { " " };
        write!(out, "{} {}{space}{}", self.action, self.kind, self.name)
    }
}

impl Change {
    /// Returns a line for each of up to `limit` fields, such as `retention.ms: unset -> 1000`, and one that counts the
    /// others.
    pub fn field_lines(&self, limit: usize) -> Vec<String> {
        let line = |FieldChange { name, old, new }: &FieldChange| match (self.action, old, new) {
            (Action::Create, None, Some(value)) | (Action::Delete, Some(value), None) => {
                format!("{name}: {value}")
            }
            _ => {
                let [old, new] = [old, new].map(|value| value.as_deref().unwrap_or("unset"));
                format!("{name}: {old} -> {new}")
            }
        };
        let omitted = self.omitted_fields as usize + self.fields.len().saturating_sub(limit);
        let omitted = (omitted > 0).then(|| format!("and {omitted} more"));
        self.fields.iter().take(limit).map(line).chain(omitted).collect()
    }
}
