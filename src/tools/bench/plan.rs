//! Which connection serves which partitions.

use super::{BenchError, Result};
use crate::client::Topic;
use crate::protocol::ids::BrokerId;

/// Each connection's leader and partitions. Every partition gets a connection, and every connection
/// at least `width` partitions. Only if `may_share` do connections outnumber their leader's partitions.
pub fn assign(
    topic: &Topic,
    connections: usize,
    width: usize,
    may_share: bool,
) -> Result<Vec<(BrokerId, Vec<i32>)>> {
    let leaders = topic.partitions_by_leader();
    let mut plan = Vec::new();
    for (index, (&leader, led)) in leaders.iter().enumerate() {
        if led.len() < width {
            let problem =
                format!("a request cannot carry {width} partitions: broker {leader} leads {}", led.len());
            return Err(BenchError::Settings(problem));
        }
        let most = if may_share { usize::MAX } else { led.len() };
        let count = (share(connections as u64, index, leaders.len()) as usize).clamp(1, most);
        for connection in 0..count {
            let first = connection * led.len() / count;
            let end = (connection + 1) * led.len() / count;
            plan.push((leader, (first..end.max(first + width)).map(|at| led[at % led.len()]).collect()));
        }
    }
    Ok(plan)
}

/// Part `index` of `total`, split as evenly as it can be into `parts`.
pub fn share(total: u64, index: usize, parts: usize) -> u64 {
    total / parts as u64 + u64::from((index as u64) < total % parts as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ids::Uuid;

    fn plan(leaders: &[i32], connections: usize, width: usize, may_share: bool) -> Result<Vec<Vec<i32>>> {
        let leaders = leaders.iter().copied().map(BrokerId).collect();
        let plan =
            assign(&Topic { name: String::new(), id: Uuid::NONE, leaders }, connections, width, may_share)?;
        Ok(plan.into_iter().map(|(_, partitions)| partitions).collect())
    }

    #[test]
    fn every_leader_and_partition_gets_a_connection() {
        assert_eq!(plan(&[1, 2, 1, 2, 1], 1, 1, true).unwrap(), [vec![0, 2, 4], vec![1, 3]]);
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
