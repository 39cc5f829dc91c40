//! Runs a cluster of several nodes on loopback addresses, and starts, stops, pauses and wipes them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::{Index, IndexMut};
use std::path::Path;

use raudal::protocol::wire::{Reader, Wire, encode_message};
use rustix::process::Signal;

use super::{
    Connection, Link, LinkState, Node, Process, Stop, TEST_TIMEOUT, WITH_HTTP, quick_group_flags, serve,
    wait_for,
};

/// The nodes of a test cluster. Index it by node id.
pub struct Cluster {
    /// The voters that a node gets in `--peers` at its next start. If this is empty, the node starts standalone.
    pub peers: Vec<i32>,
    /// The nodes that are ready and neither stopped nor paused.
    pub running: BTreeSet<i32>,
    nodes: BTreeMap<i32, Node>,
    shards: usize,
    /// The flags that a node gets at its next start.
    pub args: Vec<String>,
    /// Reserves the cluster port. Node N listens on this port at 127.0.1.N, and holding it at 127.0.0.1 keeps other
    /// tests from choosing it.
    reservation: TcpListener,
    /// The relay for the connections from the first node to the second. Nodes without a relay connect directly.
    links: BTreeMap<(i32, i32), Link>,
}

impl Index<i32> for Cluster {
    type Output = Node;

    fn index(&self, id: i32) -> &Node {
        &self.nodes[&id]
    }
}

impl IndexMut<i32> for Cluster {
    fn index_mut(&mut self, id: i32) -> &mut Node {
        self.nodes.get_mut(&id).expect("a node that was started")
    }
}

impl Cluster {
    /// Returns a cluster of nodes 1, 2 and 3 that are not yet started. Each of `settings` is `NAME=VALUE`.
    pub fn unstarted(shards: usize, settings: &[&str]) -> Self {
        Self {
            peers: vec![1, 2, 3],
            running: BTreeSet::new(),
            nodes: BTreeMap::new(),
            shards,
            args: quick_group_flags(settings)
                .into_iter()
                .map(String::from)
                .collect(),
            reservation: TcpListener::bind("127.0.0.1:0").unwrap(),
            links: BTreeMap::new(),
        }
    }

    /// Starts three nodes that have HTTP ports and that [`Self::set_links`] can disconnect.
    pub fn with_links(shards: usize, settings: &[&str]) -> Self {
        let mut cluster = Self::unstarted(shards, settings);
        cluster.args.extend(WITH_HTTP.map(String::from));
        for from in 1..=3 {
            for to in (1..=3).filter(|&to| to != from) {
                cluster
                    .links
                    .insert((from, to), Link::to(cluster.cluster_address(to)));
            }
        }
        cluster.start(&[1, 2, 3]);
        cluster
    }

    /// Sets the state of the links in both directions between node `id` and each of `others`.
    pub fn set_links(&self, id: i32, others: &[i32], state: LinkState) {
        others
            .iter()
            .flat_map(|&other| [(id, other), (other, id)])
            .for_each(|ends| self.links[&ends].set(state));
    }

    /// Starts nodes 1, 2 and 3, and waits until they are ready.
    pub fn of_three(shards: usize, settings: &[&str]) -> Self {
        let mut cluster = Self::unstarted(shards, settings);
        cluster.start(&[1, 2, 3]);
        cluster
    }

    /// Returns the address at which the other nodes reach node `id`.
    pub fn cluster_address(&self, id: i32) -> String {
        format!("127.0.1.{id}:{}", self.reservation.local_addr().unwrap().port())
    }

    /// Starts a node without waiting until it is ready. It keeps its data directory if it has run before.
    pub fn launch(&mut self, id: i32) {
        let route = |to| {
            self.links
                .get(&(id, to))
                .map_or(self.cluster_address(to), |link| link.address.to_string())
        };
        let peers: Vec<_> = self
            .peers
            .iter()
            .map(|&peer| format!("{peer}@{}", route(peer)))
            .collect();
        let name = id.to_string();
        let peers = peers.join(",");
        let address = self.cluster_address(id);
        let mut args: Vec<_> = self
            .args
            .iter()
            .map(String::as_str)
            .chain(["--node-id", &name])
            .collect();
        if !self.peers.is_empty() {
            args.extend(["--peers", &peers]);
            args.extend(
                ["--cluster-listen", &address]
                    .into_iter()
                    .filter(|_| !self.peers.contains(&id)),
            );
        }
        let command = |dir: &Path| serve(dir, self.shards, &args);
        match self.nodes.get_mut(&id) {
            Some(node) => node.process = Process::spawn(&mut command(&node.dir())),
            None => drop(self.nodes.insert(id, Node::launch(command))),
        }
    }

    /// Starts nodes together, and waits until every running node lists them.
    pub fn start(&mut self, ids: &[i32]) {
        ids.iter().for_each(|&id| self.launch(id));
        self.wait_until_ready(ids);
    }

    pub fn wait_until_ready(&mut self, ids: &[i32]) {
        ids.iter().for_each(|&id| self[id].wait_until_ready());
        self.running.extend(ids);
        self.wait_for_all("the running nodes to be listed", |connection| {
            let live = connection.live_brokers();
            self.running.iter().all(|id| live.contains(id))
        });
    }

    pub fn stop(&mut self, id: i32, how: Stop) {
        self.running.remove(&id);
        self[id].stop(how);
    }

    /// Kills a node and deletes its data directory.
    pub fn wipe(&mut self, id: i32) {
        self.running.remove(&id);
        self.nodes.remove(&id);
    }

    pub fn pause(&mut self, id: i32) {
        self.running.remove(&id);
        self[id].process.pause();
    }

    pub fn resume(&mut self, id: i32) {
        self[id].process.signal(Signal::CONT);
        self.running.insert(id);
    }

    /// Returns the running node with the lowest id.
    pub fn any(&self) -> &Node {
        &self[*self.running.first().expect("a running node")]
    }

    /// Waits until each running node passes `test`.
    #[track_caller]
    pub fn wait_for_all(&self, what: &str, mut test: impl FnMut(&mut Connection) -> bool) {
        for &id in &self.running {
            let mut connection = self[id].connect();
            wait_for(&format!("{what}, on node {id}"), || {
                test(&mut connection).then_some(())
            });
        }
    }

    /// Waits until a running node is the controller, and returns its id.
    #[track_caller]
    pub fn controller(&self) -> i32 {
        wait_for("a controller", || {
            Some(self.any().connect().quorum()?.0).filter(|id| self.running.contains(id))
        })
    }

    /// Returns the controller's id and then the ids of the other two nodes. A test that stops one of the others does
    /// not have to wait for an election.
    pub fn roles(&self) -> [i32; 3] {
        let controller = self.controller();
        [0, 1, 2].map(|step| (controller - 1 + step) % 3 + 1)
    }

    /// Waits until the metadata quorum has exactly these voters and observers.
    #[track_caller]
    pub fn wait_for_quorum(&self, voters: &[i32], observers: &[i32]) {
        wait_for(
            &format!("the voters {voters:?} and the observers {observers:?}"),
            || {
                let (_, found_voters, found_observers) = self.any().connect().quorum()?;
                (found_voters == voters && found_observers == observers).then_some(())
            },
        );
    }
}

/// Sends one message of the protocol between nodes.
pub fn send_to_node(stream: &mut TcpStream, message: &impl Wire) {
    let mut frame = Vec::new();
    encode_message(message, &mut frame, &mut Vec::new());
    stream.write_all(&frame).unwrap();
}

/// Reads one message of the protocol between nodes.
pub fn receive_from_node<T: Wire>(stream: &mut TcpStream) -> T {
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let mut size = [0; 4];
    stream.read_exact(&mut size).unwrap();
    let mut frame = vec![0; u32::from_be_bytes(size) as usize];
    stream.read_exact(&mut frame).unwrap();
    Reader::new(&frame, 0, true).value().unwrap()
}
