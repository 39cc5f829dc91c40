//! Counts clients' bytes against their quotas, and says how long each must pause.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::quotas::{MAX_ENTITY_NAME_BYTES, QuotaKind, Quotas};

/// Beyond this, the client ids of a user that have no meter yet share one.
const MAX_METERS: usize = 10_000;
/// How much unused allowance a client may save up.
const BURST: Duration = Duration::from_secs(1);
const LONGEST_DEBT: Duration = Duration::from_millis(i32::MAX as u64);

/// The allowance that some clients share.
#[derive(Clone, Debug)]
pub struct Account {
    key: Vec<u8>,
    /// The length of the part of the key that leaves out the client id.
    user_bytes: usize,
    bytes_per_second: f64,
}

impl Account {
    pub fn of(quotas: &Quotas, kind: QuotaKind, user: &str, client_id: &str) -> Option<Self> {
        let limit = quotas.resolve(kind, user, client_id)?;
        let user = if limit.per_user { user } else { "" };
        let client_id = if limit.per_client_id { client_id.as_bytes() } else { &[] };
        // No text holds the byte 0xff.
        let key = [
            &[kind as u8, limit.per_user.into(), limit.per_client_id.into()],
            user.as_bytes(),
            &[0xff],
            &client_id[..client_id.len().min(MAX_ENTITY_NAME_BYTES + 1)],
        ];
        Some(Self { key: key.concat(), user_bytes: 3 + user.len(), bytes_per_second: limit.bytes_per_second })
    }

    /// The most that one reply should hold.
    pub fn burst_bytes(&self) -> usize {
        (self.bytes_per_second * BURST.as_secs_f64()) as usize
    }
}

#[derive(Default)]
struct State {
    /// When each account will have paid for what it has used, and saved up a full burst again.
    rested_at: HashMap<Vec<u8>, Instant>,
    quotas: Weak<Quotas>,
    swept_at: Option<Instant>,
}

#[derive(Default)]
pub struct Meters(RefCell<State>);

impl Meters {
    /// Takes `bytes` from the account, and gives how long its client must pause. A change of any quota
    /// forgives all debts.
    pub fn charge(&self, quotas: &Arc<Quotas>, account: &Account, bytes: usize, now: Instant) -> Duration {
        let state = &mut *self.0.borrow_mut();
        if state.quotas.as_ptr() != Arc::as_ptr(quotas) {
            *state = State { quotas: Arc::downgrade(quotas), ..State::default() };
        }
        if state.rested_at.len() >= MAX_METERS && state.swept_at.is_none_or(|at| now >= at + BURST) {
            state.rested_at.retain(|_, rested_at| *rested_at > now);
            state.swept_at = Some(now);
        }
        let has_room = state.rested_at.len() < MAX_METERS || state.rested_at.contains_key(&account.key);
        let key = if has_room { &account.key } else { &account.key[..account.user_bytes] };
        let cost =
            Duration::try_from_secs_f64(bytes as f64 / account.bytes_per_second).unwrap_or(LONGEST_DEBT);
        let rested_at = match state.rested_at.get_mut(key) {
            Some(rested_at) => rested_at,
            None => state.rested_at.entry(key.to_vec()).or_insert(now),
        };
        let debt = (rested_at.saturating_duration_since(now).saturating_add(cost)).min(LONGEST_DEBT);
        *rested_at = now + debt;
        debt.saturating_sub(BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn account(client_id: &str) -> Account {
        Account { key: [b"user", client_id.as_bytes()].concat(), user_bytes: 4, bytes_per_second: 1000.0 }
    }

    #[test]
    fn a_client_pauses_for_what_it_takes_beyond_one_second_of_its_rate() {
        let meters = Meters::default();
        let quotas = Arc::default();
        let start = Instant::now();
        let pause_ms = |bytes, at_ms| {
            meters.charge(&quotas, &account("a"), bytes, start + Duration::from_millis(at_ms)).as_millis()
        };
        assert_eq!(
            [pause_ms(1000, 0), pause_ms(500, 0), pause_ms(0, 200), pause_ms(500, 500)],
            [0, 500, 300, 500]
        );
        assert_eq!(pause_ms(3000, 60_000), 2000);
        assert_eq!(meters.charge(&Arc::default(), &account("a"), 0, start), Duration::ZERO);
    }

    #[test]
    fn ever_new_client_ids_neither_grow_the_meters_nor_escape_the_quota() {
        let meters = Meters::default();
        let quotas = Arc::default();
        let now = Instant::now();
        let pauses: Vec<_> = (0..MAX_METERS + 3)
            .map(|id| meters.charge(&quotas, &account(&id.to_string()), 1000, now).as_secs())
            .collect();
        assert_eq!(pauses[MAX_METERS - 1..], [0, 0, 1, 2]);
        assert_eq!(meters.0.borrow().rested_at.len(), MAX_METERS + 1);
        meters.charge(&quotas, &account("later"), 1, now + 5 * BURST);
        assert_eq!(meters.0.borrow().rested_at.len(), 1);
    }
}
