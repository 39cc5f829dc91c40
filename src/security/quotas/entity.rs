//! Converts quota entities to and from the form that the admin APIs use.

use super::{Entity, Name};
use crate::protocol::wire::{ApiError, EntityPart, ErrorCode};

pub const USER: &str = "user";
pub const CLIENT_ID: &str = "client-id";
/// The entity type by which Kafka limits the rate of new connections. Raudal has no quotas of this type.
pub const IP: &str = "ip";

impl Entity {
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
                other => {
                    return refuse(format!(
                        "quotas are set for a {USER} or a {CLIENT_ID}, not for '{other}'"
                    ));
                }
            };
            if *name != Name::Absent {
                return refuse(format!("the entity names its {entity_type} more than once"));
            }
            *name = entity_name.clone().map_or(Name::Default, Name::Exactly);
        }
        if parts.is_empty() {
            return refuse(format!("the entity names neither a {USER} nor a {CLIENT_ID}"));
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
        [(USER, &self.user), (CLIENT_ID, &self.client_id)]
            .into_iter()
            .filter_map(part)
            .collect()
    }
}
