//! How a host's clocks differ from the true time.

use std::time::Duration;

const MILLION: u128 = 1_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Skew {
    /// Where its monotonic clock starts.
    pub head_start: Duration,
    /// How much faster than the true time that runs, in parts per million.
    pub drift_ppm: i32,
    /// How far its wall clock is ahead.
    pub wall_ms: i64,
}

impl Skew {
    fn rate_ppm(self) -> u128 {
        MILLION.saturating_add_signed(self.drift_ppm.into())
    }

    /// What the monotonic clock shows when `elapsed` has truly passed.
    pub fn shown_after(self, elapsed: Duration) -> Duration {
        self.head_start + Duration::from_nanos((elapsed.as_nanos() * self.rate_ppm() / MILLION) as u64)
    }

    /// The first true time at which it shows `shown` or more.
    pub fn elapsed_at(self, shown: Duration) -> Duration {
        let nanos = (shown.saturating_sub(self.head_start).as_nanos() * MILLION).div_ceil(self.rate_ppm());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}
