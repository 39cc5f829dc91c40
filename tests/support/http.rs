//! Sends requests to a node's HTTP port, and parses its metrics.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::{Node, TEST_TIMEOUT, quick_group_flags, wait_for};

pub const WITH_HTTP: [&str; 2] = ["--http", "127.0.0.1:0"];

/// Returns the header of HTTP Basic authentication.
pub fn basic(user: &str, password: &str) -> String {
    format!(
        "Authorization: Basic {}",
        BASE64_STANDARD.encode(format!("{user}:{password}"))
    )
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Reply {
    /// Sends a GET request and returns the reply. Each of `headers` is `NAME: VALUE`.
    #[track_caller]
    pub fn to_get(mut stream: impl Read + Write, path: &str, headers: &[&str]) -> Self {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        stream
            .write_all(format!("GET {path} HTTP/1.1\r\n{headers}\r\n").as_bytes())
            .unwrap();
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            head: head.into(),
            body: body.into(),
        }
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }
}

/// Repeats a request about a topic or a group until its reply lacks nothing. A reply may be refused or incomplete while
/// the cluster's protocol version has yet to be raised, or if a shard is slow.
#[track_caller]
pub fn complete_reply(get: impl Fn() -> Reply) -> Reply {
    const GAPS: [&str; 3] = [
        r#""unread":[{"#,
        r#""stopped_after":"5 seconds""#,
        r#""end":null"#,
    ];
    wait_for("a complete reply", || {
        Some(get()).filter(|reply| reply.status != 503 && !GAPS.iter().any(|gap| reply.body.contains(gap)))
    })
}

/// The value of each series, by its name and labels as `/metrics` prints them.
#[derive(Debug)]
pub struct Metrics(pub BTreeMap<String, f64>);

impl Metrics {
    pub fn get(&self, series: &str) -> Option<f64> {
        self.0.get(series).copied()
    }

    /// Returns the names of the series that begin with `prefix`.
    pub fn named(&self, prefix: &str) -> Vec<&str> {
        self.0
            .keys()
            .map(String::as_str)
            .filter(|series| series.starts_with(prefix))
            .collect()
    }

    /// Returns the sum of a metric over all its labels. Panics if it has no series.
    #[track_caller]
    pub fn sum(&self, name: &str) -> f64 {
        let series = self.named(&format!("{name}{{")).into_iter().chain([name]);
        series
            .filter_map(|series| self.get(series))
            .reduce(|sum, value| sum + value)
            .expect(name)
    }
}

impl Node {
    pub fn with_http(shards: usize, settings: &[&str]) -> Self {
        Self::start(shards, &[quick_group_flags(settings), WITH_HTTP.into()].concat())
    }

    pub fn connect_to_http(&self) -> TcpStream {
        let address = wait_for("the HTTP port", || {
            self.logged::<String>("http listening", "address").pop()
        });
        let stream = TcpStream::connect(address.replace("0.0.0.0", "127.0.0.1")).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        Reply::to_get(self.connect_to_http(), path, &["Host: localhost"])
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        let reply = self.get("/metrics");
        let mut all = BTreeMap::new();
        assert_eq!(reply.status, 200);
        for line in reply.body.lines().filter(|line| !line.starts_with('#')) {
            let (series, value) = line.rsplit_once(' ').unwrap();
            assert_eq!(
                all.insert(series.to_owned(), value.parse().unwrap()),
                None,
                "{series} is repeated"
            );
        }
        Metrics(all)
    }

    #[track_caller]
    pub fn wait_for_metrics(&self, what: &str, test: impl Fn(&Metrics) -> bool) -> Metrics {
        wait_for(what, || Some(self.metrics()).filter(&test))
    }
}
