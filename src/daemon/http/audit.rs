//! Builds the JSON behind the dashboard's table of administrative changes.

use hyper::StatusCode;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::access::{HttpError, Viewer};
use super::listing::{self, Row, SortKey};
use super::query::Query;
use crate::metadata::Image;
use crate::metadata::audit::AuditEntry;
use crate::security::acl::{CLUSTER_NAME, Operation, ResourceType};
use crate::util::text::printable;

/// The most values that a row shows. A search covers the others too, and `raudal audit` prints them.
const MAX_LINES: usize = 12;

/// An entry as a row. It is put into words only if it is on the page that was asked for.
struct ChangeRow<'a>(&'a AuditEntry);

impl Serialize for ChangeRow<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let AuditEntry { origin, change, .. } = self.0;
        let row = json!({
            "id": self.0.id,
            "time": self.0.time_to_the_second(),
            "principal": printable(&origin.principal),
            "address": origin.address,
            "change": printable(change),
            "lines": Vec::from_iter(change.field_lines(MAX_LINES).iter().map(printable)),
            "failure": change.failure,
        });
        row.serialize(serializer)
    }
}

impl Row for ChangeRow<'_> {
    fn texts(&self) -> impl Iterator<Item = &str> {
        let AuditEntry { origin, change, .. } = self.0;
        let fields =
            (change.fields.iter()).flat_map(|it| [&it.name].into_iter().chain(&it.old).chain(&it.new));
        let names = [&change.name, &origin.principal, &origin.address].into_iter();
        (names.chain(fields).map(String::as_str)).chain([change.action.name(), change.kind.name()])
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        match column {
            "time" => Some(SortKey::Number(self.0.id.into())),
            "principal" => Some(SortKey::Text(&self.0.origin.principal)),
            _ => None,
        }
    }
}

/// Returns the body of `/dashboard/audit`, with the newest change first. It needs the same ACLs as DescribeAudit, of
/// which every viewer has Describe.
pub fn page(image: &Image, viewer: &Viewer, query: &Query) -> Result<Value, HttpError> {
    if !(viewer.rights).allows(
        image,
        Operation::DescribeConfigs,
        ResourceType::Cluster,
        CLUSTER_NAME,
    ) {
        let reason = "this needs an ACL that allows DescribeConfigs on the cluster";
        return Err(HttpError::new(StatusCode::FORBIDDEN, reason));
    }
    let trail = &image.audit;
    let rows = Vec::from_iter(trail.entries(..).rev().map(ChangeRow));
    let mut page = listing::page(&rows, query)?;
    page["dropped"] = trail.dropped_count().into();
    Ok(page)
}
