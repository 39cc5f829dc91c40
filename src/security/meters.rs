//! Counts what clients use against their quotas, and computes how long to throttle each client.
//!
//! Each account has a debt, which is the time that its quota takes to cover the usage so far. The debt shrinks as time
//! passes. A client is throttled for the part of the debt that exceeds the account's burst. Usage is counted in bytes,
//! nanoseconds, partitions or connections, depending on the kind of quota.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::quotas::{MAX_ENTITY_NAME_BYTES, QuotaKind, Quotas};

/// The most accounts that a shard tracks separately. Beyond that, the new client ids of a user share one account, so
/// that a client that keeps making up ids can neither exhaust the memory nor get a fresh quota for each further id.
const MAX_ACCOUNTS: usize = 10_000;
/// How much unused quota a client may save up, as a time at its full rate.
pub const BURST: Duration = Duration::from_secs(1);
/// The burst of a mutation quota, which is the same as with Kafka's default `controller.quota.window.num`.
const MUTATION_BURST: Duration = Duration::from_secs(11);
/// The longest throttle for request time, as in Kafka. Every request counts towards that quota, so a longer one would make
/// a consumer miss its heartbeats after one slow request.
const MAX_REQUEST_TIME_THROTTLE: Duration = Duration::from_secs(1);
/// The cap on a debt of request time, which is the time after which Kafka forgets a request. Because its throttles are
/// short, such a debt could otherwise grow for hours.
const MAX_REQUEST_TIME_DEBT: Duration = Duration::from_secs(11);
const NANOSECONDS_PER_PERCENT: f64 = 1e7;
/// The cap on a debt, which is the longest time that `throttle_time_ms` can hold.
const MAX_DEBT: Duration = Duration::from_millis(i32::MAX as u64);
/// Separates the user from the client id in an account's key. UTF-8 never contains this byte.
const KEY_SEPARATOR: u8 = 0xff;

/// A quota together with the group of clients that shares it.
#[derive(Clone, Debug)]
pub struct QuotaAccount {
    /// Identifies the account by the kind of quota, the user and the client id.
    key: Vec<u8>,
    /// The length of the part of `key` before the client id. That part is the key of the account that a user's new
    /// client ids share once the shard has [`MAX_ACCOUNTS`] accounts.
    user_key_len: usize,
    kind: QuotaKind,
    usage_per_second: f64,
}

impl QuotaAccount {
    /// Returns the account to which a client's usage is charged, or `None` if no quota applies to the client.
    pub fn of(quotas: &Quotas, kind: QuotaKind, user: &str, client_id: &str) -> Option<Self> {
        let limit = quotas.resolve(kind, user, client_id)?;
        let scope = [kind as u8, limit.per_user.into(), limit.per_client_id.into()];
        let user = if limit.per_user { user } else { "" };
        let client_id = if limit.per_client_id {
            client_id.as_bytes()
        } else {
            &[]
        };
        // A long id is cut to bound the key. The one extra byte keeps it apart from every id that a quota can name.
        let client_id = &client_id[..client_id.len().min(MAX_ENTITY_NAME_BYTES + 1)];
        Some(Self {
            key: [&scope, user.as_bytes(), &[KEY_SEPARATOR], client_id].concat(),
            user_key_len: scope.len() + user.len(),
            kind,
            usage_per_second: match kind {
                QuotaKind::RequestTime => limit.rate * NANOSECONDS_PER_PERCENT,
                _ => limit.rate,
            },
        })
    }

    /// Returns the account to which new connections from `address` are charged, or `None` if it has no quota.
    pub fn of_address(quotas: &Quotas, address: IpAddr) -> Option<Self> {
        let kind = QuotaKind::Connection;
        let address = quotas.has(kind).then(|| address.to_string())?;
        Some(Self {
            usage_per_second: quotas.resolve_address(&address)?,
            key: address.into_bytes(),
            user_key_len: 0,
            kind,
        })
    }

    /// Returns the time that the quota takes to cover `usage`.
    pub fn cost(&self, usage: usize) -> Duration {
        Duration::try_from_secs_f64(usage as f64 / self.usage_per_second).unwrap_or(MAX_DEBT)
    }

    fn burst(&self) -> Duration {
        if self.kind == QuotaKind::Mutation {
            MUTATION_BURST
        } else {
            BURST
        }
    }

    /// Returns the number of bytes in a full burst, which is the most that one fetch response should hold.
    pub fn burst_bytes(&self) -> usize {
        (self.usage_per_second * BURST.as_secs_f64()) as usize
    }
}

#[derive(Default)]
struct Debts {
    /// The time at which each account's debt will be paid off, by the account's key.
    paid_off_at: HashMap<Vec<u8>, Instant>,
    /// The quotas under which the debts arose. Only the pointer is used, to detect a change.
    quotas: Weak<Quotas>,
    /// When the accounts without a debt were last removed.
    pruned_at: Option<Instant>,
}

impl Debts {
    /// Removes the accounts without a debt if the map is full. That scans the map, so it happens at most once per
    /// [`BURST`].
    fn prune_if_full(&mut self, now: Instant) {
        if self.paid_off_at.len() >= MAX_ACCOUNTS && self.pruned_at.is_none_or(|at| now >= at + BURST) {
            self.paid_off_at.retain(|_, paid_off_at| *paid_off_at > now);
            self.pruned_at = Some(now);
        }
    }
}

/// Tracks the use of quotas on one shard.
#[derive(Default)]
pub struct ClientQuotaManager(RefCell<Debts>);

impl ClientQuotaManager {
    /// Adds to the account's usage, and returns how long its client must be throttled.
    pub fn record(
        &self,
        quotas: &Arc<Quotas>,
        account: &QuotaAccount,
        usage: usize,
        now: Instant,
    ) -> Duration {
        let throttle_time = self
            .add_debt(quotas, account, usage, now)
            .saturating_sub(account.burst());
        match account.kind {
            QuotaKind::RequestTime => throttle_time.min(MAX_REQUEST_TIME_THROTTLE),
            _ => throttle_time,
        }
    }

    /// Returns how much more the account may use before it is over its quota. The result is negative if it already is.
    pub fn available(&self, quotas: &Arc<Quotas>, account: &QuotaAccount, now: Instant) -> f64 {
        let debt = self.add_debt(quotas, account, 0, now);
        (account.burst().as_secs_f64() - debt.as_secs_f64()) * account.usage_per_second
    }

    /// Adds to the account's usage, and returns its debt. A change to any quota cancels the debts of all accounts.
    fn add_debt(&self, quotas: &Arc<Quotas>, account: &QuotaAccount, usage: usize, now: Instant) -> Duration {
        let debts = &mut *self.0.borrow_mut();
        if debts.quotas.as_ptr() != Arc::as_ptr(quotas) {
            *debts = Debts {
                quotas: Arc::downgrade(quotas),
                ..Debts::default()
            };
        }
        debts.prune_if_full(now);
        let gets_own_entry =
            debts.paid_off_at.len() < MAX_ACCOUNTS || debts.paid_off_at.contains_key(&account.key);
        let key = if gets_own_entry {
            &account.key
        } else {
            &account.key[..account.user_key_len]
        };
        let max_debt = match account.kind {
            QuotaKind::RequestTime => MAX_REQUEST_TIME_DEBT,
            _ => MAX_DEBT,
        };
        // Looking the key up first avoids the allocation that `entry` would need on every call.
        let paid_off_at = match debts.paid_off_at.get_mut(key) {
            Some(paid_off_at) => paid_off_at,
            None => debts.paid_off_at.entry(key.to_vec()).or_insert(now),
        };
        let debt = paid_off_at
            .saturating_duration_since(now)
            .saturating_add(account.cost(usage))
            .min(max_debt);
        *paid_off_at = now + debt;
        debt
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::security::quotas::{Entity, Name, Rates};

    fn account(client_id: &str) -> QuotaAccount {
        QuotaAccount {
            key: [b"user", client_id.as_bytes()].concat(),
            user_key_len: 4,
            kind: QuotaKind::Produce,
            usage_per_second: 1000.0,
        }
    }

    #[test]
    fn a_client_pauses_for_what_it_takes_beyond_one_second_of_its_rate() {
        let manager = ClientQuotaManager::default();
        let quotas = Arc::default();
        let start = Instant::now();
        let pause_ms = |bytes, at_ms| {
            manager
                .record(
                    &quotas,
                    &account("a"),
                    bytes,
                    start + Duration::from_millis(at_ms),
                )
                .as_millis()
        };
        assert_eq!(
            [
                pause_ms(1000, 0),
                pause_ms(500, 0),
                pause_ms(0, 200),
                pause_ms(500, 500)
            ],
            [0, 500, 300, 500]
        );
        assert_eq!(pause_ms(3000, 60_000), 2000);
        assert_eq!(
            manager.record(&Arc::default(), &account("a"), 0, start),
            Duration::ZERO
        );
    }

    #[test]
    fn a_throttle_for_request_time_is_short_and_its_debt_is_soon_forgotten() {
        let manager = ClientQuotaManager::default();
        let mut quotas = Quotas::default();
        let entity = Entity {
            client_id: Name::Default,
            ..Entity::default()
        };
        quotas.set(
            &entity,
            Rates {
                request_time: Some(10.0),
                ..Rates::default()
            },
        );
        let quotas = Arc::new(quotas);
        let account = QuotaAccount::of(&quotas, QuotaKind::RequestTime, "", "app").unwrap();
        let start = Instant::now();
        let pauses_ms = [(100, 0), (50, 0), (60_000, 0), (0, 9750)].map(|(used_ms, at_ms): (usize, u64)| {
            let now = start + Duration::from_millis(at_ms);
            manager
                .record(&quotas, &account, used_ms * 1_000_000, now)
                .as_millis()
        });
        assert_eq!(pauses_ms, [0, 500, 1000, 250]);
    }

    #[test]
    fn ever_new_client_ids_neither_grow_the_map_nor_escape_the_quota() {
        let manager = ClientQuotaManager::default();
        let quotas = Arc::default();
        let now = Instant::now();
        let pauses: Vec<_> = (0..MAX_ACCOUNTS + 3)
            .map(|id| {
                manager
                    .record(&quotas, &account(&id.to_string()), 1000, now)
                    .as_secs()
            })
            .collect();
        assert_eq!(pauses[MAX_ACCOUNTS - 1..], [0, 0, 1, 2]);
        assert_eq!(manager.0.borrow().paid_off_at.len(), MAX_ACCOUNTS + 1);
        manager.record(&quotas, &account("later"), 1, now + 5 * BURST);
        assert_eq!(manager.0.borrow().paid_off_at.len(), 1);
    }
}
