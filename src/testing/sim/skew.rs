//! How a host's clocks differ from the true time.

use std::time::Duration;

const MILLION: u128 = 1_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Skew {
    /// The reading of the host's monotonic clock at simulated time zero.
    pub head_start: Duration,
    /// How much faster the monotonic clock runs than the true time, in parts per million.
    pub drift_ppm: i32,
    /// How far the host's wall clock is ahead of the true time.
    pub wall_ms: i64,
}

impl Skew {
    fn rate_ppm(self) -> u128 {
        MILLION.saturating_add_signed(self.drift_ppm.into())
    }

    /// Returns the reading of the monotonic clock after `elapsed` of true time.
    pub fn shown_after(self, elapsed: Duration) -> Duration {
        self.head_start + Duration::from_nanos((elapsed.as_nanos() * self.rate_ppm() / MILLION) as u64)
    }

    /// Returns the earliest true time at which the monotonic clock reads `shown` or more.
    pub fn elapsed_at(self, shown: Duration) -> Duration {
        let nanos = (shown.saturating_sub(self.head_start).as_nanos() * MILLION).div_ceil(self.rate_ppm());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}
