//! Assigns a topic's partitions to connections.

use super::{BenchError, Result};
use crate::client::Topic;
use crate::protocol::ids::BrokerId;

/// One connection to open: the broker, and the partitions that it uses there.
pub struct ConnectionPlan {
    pub leader: BrokerId,
    pub partitions: Vec<i32>,
}

/// Spreads about `connections` connections over the topic's leaders. Every partition gets a connection, and every
/// connection gets at least `partitions_per_request` partitions. A leader gets more connections than it has
/// partitions only if `may_share` is set.
pub fn assign(
    topic: &Topic,
    connections: usize,
    partitions_per_request: usize,
    may_share: bool,
) -> Result<Vec<ConnectionPlan>> {
    let leaders = topic.partitions_by_leader();
    let mut plan = Vec::new();
    for (index, (&leader, led)) in leaders.iter().enumerate() {
        if led.len() < partitions_per_request {
            let problem = format!(
                "a request cannot carry {partitions_per_request} partitions: broker {leader} leads {}",
                led.len()
            );
            return Err(BenchError::Settings(problem));
        }
        let max_connections = if may_share { usize::MAX } else { led.len() };
        let count = (share(connections as u64, index, leaders.len()) as usize).clamp(1, max_connections);
        for connection in 0..count {
            let first = connection * led.len() / count;
            let end = (connection + 1) * led.len() / count;
            // A connection with too few partitions of its own also takes those that follow, wrapping around.
            let positions = first..end.max(first + partitions_per_request);
            let partitions = positions.map(|position| led[position % led.len()]).collect();
            plan.push(ConnectionPlan { leader, partitions });
        }
    }
    Ok(plan)
}

/// Splits `total` into `parts` as evenly as possible, and returns the part at `index`.
pub fn share(total: u64, index: usize, parts: usize) -> u64 {
    total / parts as u64 + u64::from((index as u64) < total % parts as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ids::Uuid;

    fn plan(
        leaders: &[i32],
        connections: usize,
        partitions_per_request: usize,
        may_share: bool,
    ) -> Result<Vec<Vec<i32>>> {
        let leaders = leaders.iter().copied().map(BrokerId).collect();
        let plan = assign(
            &Topic {
                name: String::new(),
                id: Uuid::NONE,
                leaders,
            },
            connections,
            partitions_per_request,
            may_share,
        )?;
        Ok(plan.into_iter().map(|connection| connection.partitions).collect())
    }

    #[test]
    fn every_leader_and_partition_gets_a_connection() {
        assert_eq!(
            plan(&[1, 2, 1, 2, 1], 1, 1, true).unwrap(),
            [vec![0, 2, 4], vec![1, 3]]
        );
        assert_eq!(plan(&[1; 5], 2, 1, true).unwrap(), [vec![0, 1], vec![2, 3, 4]]);
    }

    #[test]
    fn spare_connections_share_partitions_only_where_allowed() {
        assert_eq!(plan(&[1, 1], 4, 1, true).unwrap(), [[0], [0], [1], [1]]);
        assert_eq!(plan(&[1, 1], 4, 1, false).unwrap(), [[0], [1]]);
    }

    #[test]
    fn a_wide_request_never_names_a_partition_twice() {
        assert_eq!(plan(&[1; 3], 3, 2, true).unwrap(), [[0, 1], [1, 2], [2, 0]]);
        assert!(plan(&[1, 2], 1, 2, true).is_err());
    }
}
