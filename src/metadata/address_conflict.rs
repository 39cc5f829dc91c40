//! Finds an address that two nodes both advertise. Clients would take one of the brokers for the other, and hang on
//! the partitions of the one that they never reach.

use std::collections::BTreeMap;
use std::fmt;

use super::{Image, Node};
use crate::config::Address;
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::protocol::wire::structs;
use crate::security::listener::Protocol;

structs! {
    /// An address that a node wants to advertise, and that a shard of another node has.
    AddressConflict {
        address: Address,
        /// The listener and the broker of the node that wants the address.
        listener: String,
        broker: BrokerId,
        other_node: NodeId,
        other_broker: BrokerId,
    }
}

impl fmt::Display for AddressConflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            address,
            listener,
            broker,
            other_node,
            other_broker,
        } = self;
        write!(
            f,
            "broker {broker} cannot advertise {address} on the listener {listener}, because node {other_node} \
             advertises it for broker {other_broker}"
        )
    }
}

/// The addresses that a node advertises on one listener.
struct Advertised<'a> {
    name: &'a str,
    protocol: u8,
    shards: &'a [Address],
}

impl Image {
    /// Returns an address of `node` that a live node also advertises. Only the nodes that pass `counts` are considered.
    pub fn address_conflict(&self, node: &Node, counts: impl Fn(&Node) -> bool) -> Option<AddressConflict> {
        self.nodes
            .values()
            .filter(|other| other.id != node.id && !other.is_fenced && counts(other))
            .find_map(|other| conflict_between(node, other))
    }
}

/// Compares the listeners that one client can be told of together, as [`Node::addresses_for`] pairs them. Any other two
/// may serve separate networks, in which one address means different things.
fn conflict_between(node: &Node, other: &Node) -> Option<AddressConflict> {
    let own_listeners = listeners_of(node);
    let other_listeners = listeners_of(other);
    let may_ignore_names = own_listeners.len() == 1 || other_listeners.len() == 1;
    let is_on_loopback = |node: &Node| node.cluster_address.as_ref().is_some_and(Address::is_loopback);
    let share_a_host = is_on_loopback(node) && is_on_loopback(other);
    for own in &own_listeners {
        let paired = other_listeners.iter().filter(|theirs| {
            theirs.protocol == own.protocol && (may_ignore_names || theirs.name == own.name)
        });
        for theirs in paired {
            let taken = BTreeMap::from_iter(theirs.shards.iter().map(Address::canonical).zip(0..));
            for (shard, address) in (0..).zip(own.shards) {
                let Some(&other_shard) = taken.get(&address.canonical()) else {
                    continue;
                };
                // Nodes on separate hosts may all have the same listener on loopback, for the tools on each host. But
                // if the address belongs to different shards, the nodes were given different ports on purpose, as when
                // containers publish them on one host, and those ranges overlap.
                if address.is_loopback() && shard == other_shard && !share_a_host {
                    continue;
                }
                return Some(AddressConflict {
                    address: address.clone(),
                    listener: own.name.to_owned(),
                    broker: BrokerId::of(node.id, ShardId(shard)),
                    other_node: other.id,
                    other_broker: BrokerId::of(other.id, ShardId(other_shard)),
                });
            }
        }
    }
    None
}

fn listeners_of(node: &Node) -> Vec<Advertised<'_>> {
    if node.listeners.is_empty() {
        return vec![Advertised {
            name: Protocol::Plaintext.name(),
            protocol: Protocol::Plaintext as u8,
            shards: &node.shards,
        }];
    }
    let listeners = node.listeners.iter().map(|listener| Advertised {
        name: &listener.name,
        protocol: listener.protocol,
        shards: &listener.shards,
    });
    listeners.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::NodeListener;

    /// Returns a node of two shards on a host of its own. Each of `listeners` is `NAME HOST PORT`, and the second shard
    /// has the next port.
    fn node(id: u16, listeners: &[&str]) -> Node {
        let listeners = listeners.iter().map(|text| {
            let words: Vec<_> = text.split(' ').collect();
            let shards = (0..2).map(|shard| Address {
                host: words[1].to_owned(),
                port: words[2].parse::<u16>().unwrap() + shard,
            });
            NodeListener {
                name: words[0].to_owned(),
                protocol: u8::from(words[0] == "SSL"),
                shards: shards.collect(),
            }
        });
        Node {
            id: NodeId(id),
            listeners: listeners.collect(),
            cluster_address: Some(Address {
                host: format!("10.0.0.{id}"),
                port: 9093,
            }),
            ..Node::default()
        }
    }

    fn brokers_in_conflict(first: &[&str], second: &[&str]) -> Option<(i32, i32)> {
        let found = conflict_between(&node(2, second), &node(1, first))?;
        Some((found.other_broker.0, found.broker.0))
    }

    #[test]
    fn one_address_conflicts_however_it_is_spelt() {
        for (first, second, brokers) in [
            ("A kafka.test 9092", "A kafka.test 9092", (1, 2)),
            ("A kafka.test 9092", "A Kafka.Test. 9093", (1001, 2)),
            ("A kafka.test 9093", "B kafka.test 9092", (1, 1002)),
            ("A fd00::1 9092", "A FD00:0::1 9092", (1, 2)),
            ("A localhost 9092", "A 127.0.0.1 9093", (1001, 2)),
        ] {
            assert_eq!(
                brokers_in_conflict(&[first], &[second]),
                Some(brokers),
                "{second}"
            );
        }
    }

    #[test]
    fn addresses_that_no_client_can_confuse_do_not_conflict() {
        let cases: [(&[&str], &[&str]); 5] = [
            (&["A kafka.test 9092"], &["A kafka.test 9094"]),
            (&["A one.test 9092"], &["A two.test 9092"]),
            (&["A kafka.test 9092"], &["SSL kafka.test 9092"]),
            (
                &["IN one.test 9092", "OUT two.test 9092"],
                &["IN two.test 9092", "OUT one.test 9092"],
            ),
            (
                &["IN one.test 9092", "LOCAL localhost 9094"],
                &["IN two.test 9092", "LOCAL localhost 9094"],
            ),
        ];
        for (first, second) in cases {
            assert_eq!(brokers_in_conflict(first, second), None, "{second:?}");
        }
    }
}
