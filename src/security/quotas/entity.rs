//! Converts quota entities to and from the form that the admin APIs use.

use std::net::IpAddr;

use super::{Entity, Name, QuotaKind};
use crate::protocol::wire::{ApiError, EntityPart, ErrorCode};

pub const USER: &str = "user";
pub const CLIENT_ID: &str = "client-id";
pub const IP: &str = "ip";

/// Returns the one spelling under which an IP address is stored and looked up, or `None` if `text` is no address.
pub fn canonical_address(text: &str) -> Option<String> {
    let without_brackets = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let address: IpAddr = without_brackets.unwrap_or(text).parse().ok()?;
    Some(address.to_canonical().to_string())
}

impl Entity {
    pub fn is_address(&self) -> bool {
        self.ip != Name::Absent
    }

    /// Returns whether a quota of this kind can be set for the entity.
    pub fn takes(&self, kind: QuotaKind) -> bool {
        self.is_address() == (kind == QuotaKind::Connection)
    }

    pub fn from_wire(parts: &[EntityPart]) -> Result<Self, ApiError> {
        let refuse = |reason: String| Err(ErrorCode::INVALID_REQUEST.because(reason));
        let mut entity = Self::default();
        for EntityPart {
            entity_type,
            entity_name,
        } in parts
        {
            let name = match entity_type.as_str() {
                USER => &mut entity.user,
                CLIENT_ID => &mut entity.client_id,
                IP => &mut entity.ip,
                other => {
                    return refuse(format!(
                        "quotas are set for a {USER}, a {CLIENT_ID} or an {IP}, not for '{other}'"
                    ));
                }
            };
            if *name != Name::Absent {
                return refuse(format!("the entity names its {entity_type} more than once"));
            }
            *name = entity_name.clone().map_or(Name::Default, Name::Exactly);
        }
        if parts.is_empty() {
            return refuse(format!(
                "the entity names neither a {USER}, a {CLIENT_ID} nor an {IP}"
            ));
        }
        if entity.is_address() && parts.len() > 1 {
            return refuse(format!(
                "an {IP} cannot be combined with a {USER} or a {CLIENT_ID}"
            ));
        }
        if let Name::Exactly(text) = &mut entity.ip {
            let Some(address) = canonical_address(text) else {
                return refuse(format!("the name of an {IP} entity must be an IP address"));
            };
            *text = address;
        }
        Ok(entity)
    }

    pub fn to_wire(&self) -> Vec<EntityPart> {
        let part = |(entity_type, name): (&str, &Name)| {
            let entity_name = match name {
                Name::Absent => return None,
                Name::Default => None,
                Name::Exactly(name) => Some(name.clone()),
            };
            Some(EntityPart {
                entity_type: entity_type.to_owned(),
                entity_name,
            })
        };
        [(USER, &self.user), (CLIENT_ID, &self.client_id), (IP, &self.ip)]
            .into_iter()
            .filter_map(part)
            .collect()
    }
}
