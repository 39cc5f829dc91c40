//! The quotas of users, client ids and IP addresses, and the lookup of the quota that applies to a client.

mod entity;
mod rates;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::entity::{CLIENT_ID, IP, USER, canonical_address};
pub use self::rates::{QuotaKind, Rates};
use crate::protocol::wire::{DecodeError, Reader, Wire, Writer, structs};

pub const MAX_QUOTA_ENTITIES: usize = 10_000;
/// The longest user name or client id in a quota. The limit is large enough for the subject of a certificate.
pub const MAX_ENTITY_NAME_BYTES: usize = 512;

/// The quota that applies to a client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    /// The value, in the unit of its [`QuotaKind`].
    pub rate: f64,
    /// Whether each user gets this rate separately. Otherwise all users share it.
    pub per_user: bool,
    /// Whether each client id gets this rate separately. Otherwise all client ids share it.
    pub per_client_id: bool,
}

/// The user, the client id or the address in a quota's entity.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    /// The entity has no such part, so all users, or all client ids, share the quota.
    #[default]
    Absent,
    /// Kafka's `<default>`. Each user, client id or address that has no quota of its own gets this rate separately.
    Default,
    Exactly(String),
}

structs! {
    /// The user, the client id, the combination of both, or the IP address for which quotas are set.
    #[derive(Eq, PartialOrd, Ord)]
    Entity { user: Name, client_id: Name } + {
        /// The address, in its canonical spelling. The field needs protocol version 2.
        0 => ip: Name [0..],
    }
}

/// A map from [`Name`] to `T`. It can be searched with a `&str`, so that a lookup for a request allocates nothing.
#[derive(Clone, Debug, Default, PartialEq)]
struct ByName<T> {
    exact: BTreeMap<Arc<str>, T>,
    default: T,
    absent: T,
}

impl<T: Default + PartialEq> ByName<T> {
    fn get(&self, name: &Name) -> Option<&T> {
        match name {
            Name::Absent => Some(&self.absent),
            Name::Default => Some(&self.default),
            Name::Exactly(name) => self.exact.get(name.as_str()),
        }
    }

    /// Changes the value for `name`. An exact name whose value becomes empty is removed.
    fn change(&mut self, name: &Name, change: impl FnOnce(&mut T)) {
        match name {
            Name::Absent => change(&mut self.absent),
            Name::Default => change(&mut self.default),
            Name::Exactly(name) => {
                let value = self.exact.entry(name.as_str().into()).or_default();
                change(value);
                if *value == T::default() {
                    self.exact.remove(name.as_str());
                }
            }
        }
    }

    /// Returns the values that apply to `name`, in this order: its own if it has one, the default, and the one for
    /// [`Name::Absent`]. The flag is false only for the last, whose rate all names share. With the other two, each name
    /// gets the whole rate for itself.
    fn matching(&self, name: &str) -> impl Iterator<Item = (&T, bool)> {
        let own = self.exact.get(name).map(|value| (value, true));
        own.into_iter()
            .chain([(&self.default, true), (&self.absent, false)])
    }

    fn iter(&self) -> impl Iterator<Item = (Name, &T)> {
        let exact = self
            .exact
            .iter()
            .map(|(name, value)| (Name::Exactly(name.to_string()), value));
        [(Name::Absent, &self.absent), (Name::Default, &self.default)]
            .into_iter()
            .chain(exact)
    }
}

/// All the quotas in the metadata.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quotas {
    /// The rates by user, and within a user by client id.
    rates: ByName<ByName<Rates>>,
    by_address: ByName<Rates>,
    /// The number of entities that have a quota.
    len: usize,
    /// The number of entities that have each kind of quota.
    len_by_kind: [usize; QuotaKind::ALL.len()],
}

impl Quotas {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns whether any entity has a quota of this kind.
    #[inline]
    pub fn has(&self, kind: QuotaKind) -> bool {
        self.len_by_kind[kind as usize] > 0
    }

    /// Returns the quota that applies to a client, by Kafka's order of precedence. The user's own entities come first,
    /// then the default user's, and then those without a user. Within each of these, the client id is looked up in the
    /// same order.
    pub fn resolve(&self, kind: QuotaKind, user: &str, client_id: &str) -> Option<Limit> {
        self.rates.matching(user).find_map(|(by_client_id, per_user)| {
            by_client_id
                .matching(client_id)
                .find_map(|(rates, per_client_id)| {
                    Some(Limit {
                        rate: rates.get(kind)?,
                        per_user,
                        per_client_id,
                    })
                })
        })
    }

    /// Returns the new connections per second that are allowed from an address: its own rate, or else the default.
    pub fn resolve_address(&self, address: &str) -> Option<f64> {
        let mut matching = self.by_address.matching(address);
        matching.find_map(|(rates, _)| rates.get(QuotaKind::Connection))
    }

    /// Returns the quotas that are set for exactly this entity, without falling back to defaults.
    pub fn get(&self, entity: &Entity) -> Rates {
        let rates = if entity.is_address() {
            self.by_address.get(&entity.ip)
        } else {
            let by_client_id = self.rates.get(&entity.user);
            by_client_id.and_then(|by_client_id| by_client_id.get(&entity.client_id))
        };
        rates.copied().unwrap_or_default()
    }

    /// Replaces all the quotas of an entity.
    pub fn set(&mut self, entity: &Entity, rates: Rates) {
        let old = self.get(entity);
        self.len = self.len + usize::from(!rates.is_empty()) - usize::from(!old.is_empty());
        old.kinds().for_each(|kind| self.len_by_kind[kind as usize] -= 1);
        rates
            .kinds()
            .for_each(|kind| self.len_by_kind[kind as usize] += 1);
        if entity.is_address() {
            self.by_address.change(&entity.ip, |old| *old = rates);
        } else {
            self.rates.change(&entity.user, |by_client_id| {
                by_client_id.change(&entity.client_id, |old| *old = rates)
            });
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Entity, Rates)> {
        let of_clients = self.rates.iter().flat_map(|(user, by_client_id)| {
            by_client_id.iter().map(move |(client_id, rates)| {
                let entity = Entity {
                    user: user.clone(),
                    client_id,
                    ip: Name::Absent,
                };
                (entity, *rates)
            })
        });
        let of_addresses = self.by_address.iter().map(|(ip, rates)| {
            (
                Entity {
                    ip,
                    ..Entity::default()
                },
                *rates,
            )
        });
        of_clients
            .chain(of_addresses)
            .filter(|(_, rates)| !rates.is_empty())
    }
}

impl Wire for Name {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<(), DecodeError> {
        *self = match from.value::<u8>()? {
            0 => Self::Absent,
            1 => Self::Default,
            2 => Self::Exactly(from.value()?),
            _ => return Err(DecodeError::Unknown("kind of name in a quota")),
        };
        Ok(())
    }

    fn write(&self, to: &mut Writer<'_>) {
        match self {
            Self::Absent => to.bytes(&[0]),
            Self::Default => to.bytes(&[1]),
            Self::Exactly(name) => {
                to.bytes(&[2]);
                name.write(to);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_of_eight_levels_applies_and_says_who_shares_it() {
        let alice = Name::Exactly("alice".into());
        let app = Name::Exactly("app".into());
        let levels = [
            (alice.clone(), app.clone(), true, true),
            (alice.clone(), Name::Default, true, true),
            (alice, Name::Absent, true, false),
            (Name::Default, app.clone(), true, true),
            (Name::Default, Name::Default, true, true),
            (Name::Default, Name::Absent, true, false),
            (Name::Absent, app, false, true),
            (Name::Absent, Name::Default, false, true),
        ]
        .map(|(user, client_id, per_user, per_client_id)| {
            (
                Entity {
                    user,
                    client_id,
                    ip: Name::Absent,
                },
                per_user,
                per_client_id,
            )
        });
        let mut quotas = Quotas::default();
        for (rate, (entity, ..)) in (1..).zip(&levels) {
            quotas.set(
                entity,
                Rates {
                    produce: Some(rate),
                    fetch: (rate == 7).then_some(70),
                    ..Rates::default()
                },
            );
        }
        assert_eq!((quotas.len(), quotas.iter().count()), (8, 8));
        let rate = |kind, user, id| quotas.resolve(kind, user, id).map(|limit| limit.rate);
        assert_eq!(rate(QuotaKind::Produce, "bob", "other"), Some(5.0));
        assert_eq!(
            rate(QuotaKind::Fetch, "alice", "app"),
            Some(70.0),
            "each kind is looked up by itself"
        );
        assert_eq!(rate(QuotaKind::Fetch, "alice", "other"), None);

        for (rate, (entity, per_user, per_client_id)) in (1..).zip(levels) {
            let expected = Limit {
                rate: f64::from(rate),
                per_user,
                per_client_id,
            };
            assert_eq!(quotas.resolve(QuotaKind::Produce, "alice", "app"), Some(expected));
            quotas.set(&entity, Rates::default());
        }
        assert_eq!(quotas, Quotas::default());
    }
}
