//! Leases, which keep a node from acting as a leader after another has taken its place.
//!
//! With each pulse a node asks the voters for a lease, and has one while most of them have granted it. Before the
//! controller fences a node, it records that the node gets no more grants, and waits until most of the voters say
//! that their last one is over. One of those is among any majority that the node could count on. So a lease
//! needs no controller, and no two clocks need to show the same time.
//!
//! A node that is short of voters also asks the others as replicas. One that grants that promises not to act on
//! metadata in which the node is fenced. A partition goes on while all who could lead it have promised so.

mod expiries;
mod granting;
mod holding;

use std::time::Duration;

pub use expiries::Expiries;
pub use granting::Promises;
pub use holding::Holder;

/// A grant lasts `broker.session.timeout.ms`, but that of a replica no longer than this, since it can hold up a stop.
const LONGEST_REPLICA_GRANT: Duration = Duration::from_secs(2);

/// A host that refuses connections seems to have lost its process, but a firewall can look the same. So a grant also
/// ends this soon after its connection does, which leaves time to connect anew.
const AFTER_DISCONNECTION: Duration = Duration::from_millis(25);

/// The part of a grant that its holder uses. The rest allows for clocks that run at different speeds.
fn usable_micros(granted: Duration) -> u64 {
    granted.as_micros() as u64 / 10 * 9
}
