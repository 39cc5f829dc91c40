//! A directory of backups, and a relay that stops a command at a chosen request.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use raudal::protocol::wire::Request;
use serde_json::Value;
use tempfile::TempDir;

use super::{Cluster, Node, Partition, Process, Stop, Topic, raudal, temp_dir, wait_for};

pub struct Backups {
    parent: TempDir,
}

impl Backups {
    pub fn empty() -> Self {
        Self { parent: temp_dir() }
    }

    /// Returns the directory, which the first backup creates.
    pub fn dir(&self) -> PathBuf {
        self.parent.path().join("backups")
    }

    /// Starts `raudal backup` with `words` and this directory's URL. `node` is for the commands that need a cluster.
    pub fn spawn(&self, words: &str, node: Option<&Node>) -> Process {
        let flag = if words.starts_with("create") {
            "--to"
        } else {
            "--from"
        };
        let mut command = raudal();
        command.arg("backup").args(words.split(' '));
        command.args([flag, &format!("file://{}", self.dir().display())]);
        if let Some(node) = node {
            command.args(["--bootstrap", &node.address(), "--timeout", "600"]);
        }
        Process::spawn(&mut command)
    }

    /// Runs a command that must succeed, perhaps with warnings, and returns each line of its JSON output.
    #[track_caller]
    pub fn run(&self, words: &str, node: Option<&Node>) -> Vec<Value> {
        let mut process = self.spawn(&format!("{words} --json"), node);
        assert!(process.wait().success());
        let lines = String::from_utf8(process.stdout()).unwrap();
        lines.lines().map(|line| line.parse().unwrap()).collect()
    }

    /// Makes a backup, and returns its id and the bytes that it uploaded.
    #[track_caller]
    pub fn create(&self, node: &Node) -> (String, u64) {
        let created = self.run("create", Some(node)).remove(0);
        (
            created["id"].as_str().unwrap().into(),
            created["uploaded_bytes"].as_u64().unwrap(),
        )
    }

    /// Restores partition 0 of a topic from the newest backup, under a new name in the same node.
    #[track_caller]
    pub fn copy_of(&self, topic: &Topic, node: &Node) -> Partition {
        let name = super::fresh_name();
        self.run(&format!("restore --topic {} --as {name}", topic.name), Some(node));
        node.partition(&node.topic_named(&name), 0)
    }

    /// Makes the only backup look `age_ms` older.
    pub fn move_cut_back(&self, age_ms: i64) {
        let path = self.files(".manifest").remove(0);
        let mut bytes = fs::read(&path).unwrap();
        let cut_ms = self.run("list", None)[0]["time_ms"].as_i64().unwrap();
        let at = bytes
            .windows(8)
            .position(|field| field == cut_ms.to_be_bytes())
            .unwrap();
        bytes[at..at + 8].copy_from_slice(&(cut_ms - age_ms).to_be_bytes());
        let (content, checksum) = bytes.split_last_chunk_mut().unwrap();
        *checksum = crc32fast::hash(content).to_be_bytes();
        fs::write(path, bytes).unwrap();
    }

    /// Returns the files whose names end in `suffix`, sorted.
    pub fn files(&self, suffix: &str) -> Vec<PathBuf> {
        fn walk(path: &Path) -> Vec<PathBuf> {
            match fs::read_dir(path) {
                Ok(entries) => entries.flat_map(|entry| walk(&entry.unwrap().path())).collect(),
                Err(_) => vec![path.to_owned()],
            }
        }
        let mut files = walk(&self.dir());
        files.retain(|path| path.to_str().unwrap().ends_with(suffix));
        files.sort();
        files
    }
}

impl Node {
    /// Looks up a topic that the test has not created itself.
    pub fn topic_named(&self, name: &str) -> Topic {
        Topic {
            name: name.into(),
            id: self.connect().describe(name).topic_id,
        }
    }
}

#[derive(Default)]
struct GateState {
    /// The API key at which the gate closes, and how many such requests may still pass.
    closes_at: Option<(i16, usize)>,
    is_reached: bool,
}

/// A relay for the connections to a node's advertised address, which can hold back the requests of one API.
#[derive(Clone, Default)]
pub struct Gate {
    address: String,
    state: Arc<Mutex<GateState>>,
    opened: Arc<Condvar>,
}

impl Gate {
    /// Starts a node of one shard that advertises the gate's address.
    pub fn with_node(args: &[&str]) -> (Self, Node) {
        Self::in_front_of(|address| {
            let node = Node::start(1, &[args, &["--advertise", address]].concat());
            (node.address(), node)
        })
    }

    /// Starts three nodes of one shard, of which node 1 advertises the gate's address.
    pub fn with_cluster(settings: &[&str]) -> (Self, Cluster) {
        Self::in_front_of(|address| {
            let mut cluster = Cluster::unstarted(1, settings);
            [2, 3].into_iter().for_each(|id| cluster.launch(id));
            cluster.args.extend(["--advertise", address].map(String::from));
            cluster.launch(1);
            cluster.wait_until_ready(&[1, 2, 3]);
            (cluster[1].address(), cluster)
        })
    }

    /// `start` gets the gate's address, and returns the address that a node listens on.
    fn in_front_of<T>(start: impl FnOnce(&str) -> (String, T)) -> (Self, T) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (node_address, started) = start(&address);
        let gate = Self {
            address,
            ..Self::default()
        };
        let relay = gate.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (relay, node_address) = (relay.clone(), node_address.clone());
                thread::spawn(move || relay.relay(client, &node_address));
            }
        });
        (gate, started)
    }

    /// Kills the gate's node, and starts it again behind the gate.
    pub fn restart(&self, node: &mut Node) {
        node.stop(Stop::Kill);
        node.start_again(1, &["--listen", &node.address(), "--advertise", &self.address]);
    }

    fn relay(&self, mut client: TcpStream, node_address: &str) -> io::Result<()> {
        let mut node = TcpStream::connect(node_address)?;
        node.set_nodelay(true)?;
        client.set_nodelay(true)?;
        let (mut responses, mut to_client) = (node.try_clone()?, client.try_clone()?);
        thread::spawn(move || {
            let _ = io::copy(&mut responses, &mut to_client);
            to_client.shutdown(Shutdown::Both)
        });
        let mut size = [0; 4];
        while client.read_exact(&mut size).is_ok() {
            let mut frame = vec![0; u32::from_be_bytes(size) as usize];
            client.read_exact(&mut frame)?;
            self.pass(i16::from_be_bytes([frame[0], frame[1]]));
            node.write_all(&[&size[..], &frame].concat())?;
        }
        node.shutdown(Shutdown::Both)
    }

    fn pass(&self, api_key: i16) {
        let mut state = self.state.lock().unwrap();
        match &mut state.closes_at {
            Some((key, 0)) if *key == api_key => {
                state.is_reached = true;
                drop(self.opened.wait_while(state, |state| state.closes_at.is_some()));
            }
            Some((key, passes_left)) if *key == api_key => *passes_left -= 1,
            _ => {}
        }
    }

    /// Starts a command, lets `passes` of its requests of type `R` through, and returns once it waits for the next.
    #[track_caller]
    pub fn stop_at<R: Request>(&self, passes: usize, start: impl FnOnce() -> Process) -> Process {
        *self.state.lock().unwrap() = GateState {
            closes_at: Some((R::KEY, passes)),
            is_reached: false,
        };
        let process = start();
        wait_for(R::NAME, || self.state.lock().unwrap().is_reached.then_some(()));
        process
    }

    pub fn open(&self) {
        self.state.lock().unwrap().closes_at = None;
        self.opened.notify_all();
    }
}
