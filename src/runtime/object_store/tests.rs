//! Tests the client against a directory, and against a scripted HTTP server on the loopback address.
//! `scripts/test-tiering` runs it against a real S3 server.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;

use super::StoreErrorKind::{Invalid, NotFound, Refused, Unavailable};
use super::*;
use crate::protocol::wire::Secret;

fn kind<T: std::fmt::Debug>(
    store: &StoreClient,
    call: impl Future<Output = Result<T, StoreError>>,
) -> StoreErrorKind {
    store.block_on(call).unwrap_err().kind
}

fn directory_store() -> (tempfile::TempDir, StoreClient) {
    let dir = tempfile::tempdir().unwrap();
    let config = StoreConfig::directory(dir.path().join("a store/100%"));
    config.url.create_directory().unwrap();
    (dir, StoreClient::start(&config).unwrap())
}

#[test]
fn a_directory_returns_what_was_put_and_tells_missing_from_short() {
    let (_dir, store) = directory_store();
    store.block_on(store.put("a/b/c", "0123456789".into())).unwrap();
    assert_eq!(store.block_on(store.get("a/b/c", 10)).unwrap(), "0123456789");
    assert_eq!(store.block_on(store.get_range("a/b/c", 7..10)).unwrap(), "789");
    assert_eq!(kind(&store, store.get("a/b/c", 9)), Invalid);
    for range in [7..11, 10..11, 3..3] {
        assert_eq!(kind(&store, store.get_range("a/b/c", range)), Invalid);
    }
    assert_eq!(kind(&store, store.put("../escaped", Bytes::new())), Refused);
    for _ in 0..2 {
        store.block_on(store.delete("a/b/c")).unwrap();
    }
    assert_eq!(kind(&store, store.get("a/b/c", 10)), NotFound);
    assert_eq!(kind(&store, store.get_range("a/b/c", 0..1)), NotFound);
    assert!(store.block_on(store.list_dirs("")).unwrap().is_empty());
}

#[test]
fn a_range_reaches_a_local_file_only_if_it_passes_the_check() {
    let (dir, store) = directory_store();
    let path = dir.path().join("cached");
    store.block_on(store.put("a", "0123456789".into())).unwrap();
    let accept = |bytes: &[u8]| Ok(bytes.len());
    assert_eq!(
        kind(&store, store.get_to_file("a", 2..5, &path, accept)),
        StoreErrorKind::LocalFile
    );
    fs::write(&path, "").unwrap();
    let reject = |_: &[u8]| Err::<(), _>("damaged".to_owned());
    assert_eq!(kind(&store, store.get_to_file("a", 2..9, &path, reject)), Invalid);
    assert_eq!(store.block_on(store.get_to_file("a", 2..5, &path, accept)), Ok(3));
    assert_eq!(fs::read(&path).unwrap(), b"234");
}

#[test]
fn a_directory_is_listed_in_order_and_in_pages() {
    let (_dir, store) = directory_store();
    for name in ["t/b/2", "t/a/1", "tx/0", "t/b/1", "t/c"] {
        store.block_on(store.put(name, name.into())).unwrap();
    }
    let page = |dir, after| -> Vec<_> {
        let objects = store.block_on(store.list(dir, after, 3)).unwrap();
        assert!(
            objects
                .iter()
                .all(|object| object.size_bytes == object.name.len() as u64)
        );
        objects.into_iter().map(|object| object.name).collect()
    };
    assert_eq!(page("t", None), ["t/a/1", "t/b/1", "t/b/2"]);
    assert_eq!(page("t", Some("t/b/2")), ["t/c"]);
    assert_eq!(page("", Some("t/b/2")), ["t/c", "tx/0"]);
    assert!(page("none", None).is_empty());
    assert_eq!(store.block_on(store.list_dirs("t")).unwrap(), ["a", "b"]);
    assert_eq!(store.block_on(store.list_dirs("")).unwrap(), ["t", "tx"]);
}

#[test]
fn a_directory_that_has_vanished_or_is_unmounted_is_an_outage_and_not_an_empty_store() {
    for leaves_mount_point in [false, true] {
        let (dir, store) = directory_store();
        let (root, away) = (dir.path().join("a store/100%"), dir.path().join("away"));
        store.block_on(store.put("a/b", "x".into())).unwrap();
        fs::rename(&root, &away).unwrap();
        if leaves_mount_point {
            fs::create_dir(&root).unwrap();
        }
        assert_eq!(kind(&store, store.put("a/c", "x".into())), Unavailable);
        assert_eq!(kind(&store, store.get("a/b", 1)), Unavailable);
        assert_eq!(kind(&store, store.get_range("a/b", 0..1)), Unavailable);
        assert_eq!(kind(&store, store.list("a", None, 1)), Unavailable);
        assert_eq!(kind(&store, store.list_dirs("")), Unavailable);
        assert_eq!(kind(&store, store.delete("a/b")), Unavailable);
        fs::rename(&away, &root).unwrap();
        assert_eq!(store.block_on(store.get("a/b", 1)).unwrap(), "x");
    }
}

#[test]
fn the_stores_threads_give_way_to_shards_but_keep_a_share_of_the_cpu() {
    let own_niceness = rustix::process::nice(0).unwrap();
    let (_dir, store) = directory_store();
    for (worker, niceness) in [(&store.reader, READER_NICENESS), (&store.writer, WRITER_NICENESS)] {
        let reading = (worker.runtime).spawn(async { fs::read_to_string("/proc/thread-self/stat").unwrap() });
        let stat = store.block_on(reading).unwrap();
        // proc_pid_stat(5) numbers the fields from 1.
        let field = |number: usize| stat.split(' ').nth(number - 1).unwrap().parse::<i32>().unwrap();
        let expected = ((own_niceness + niceness).min(19), libc::SCHED_BATCH);
        assert_eq!((field(19), field(41)), expected);
    }
}

#[test]
fn a_draft_is_never_listed_and_is_removed_once_it_is_old() {
    let (dir, store) = directory_store();
    let drafts = dir.path().join("a store/100%").join(directory::DRAFTS_DIR);
    fs::create_dir(&drafts).unwrap();
    fs::File::create(drafts.join("new")).unwrap();
    let old = fs::File::create(drafts.join("old")).unwrap();
    old.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    store.block_on(store.put("a", "x".into())).unwrap();
    assert!(drafts.join("new").exists() && !drafts.join("old").exists());
    assert_eq!(store.block_on(store.list("", None, 9)).unwrap().len(), 1);
}

fn s3_store(server: &TcpListener, timeout: Duration) -> StoreClient {
    let secret = |text: &str| Secret(text.into());
    let access = S3Access {
        endpoint: Some(
            format!("http://{}", server.local_addr().unwrap())
                .parse()
                .unwrap(),
        ),
        region: "here".to_owned(),
        is_path_style: true,
        credentials: Credentials::Keys {
            access_key: secret("hidden-access"),
            secret_key: secret("hidden-secret"),
            session_token: Some(secret("hidden-token")),
        },
        authorities_pem: Vec::new(),
    };
    let config = StoreConfig {
        url: "s3://bucket/some/prefix/".parse().unwrap(),
        s3: Some(access),
        timeout,
    };
    assert!(!format!("{config:?}").contains("hidden"));
    StoreClient::start(&config).unwrap()
}

/// Answers one request with an error that repeats the request's headers, as Amazon's does. Returns the headers.
fn refuse_next(server: &TcpListener, status: u16, code: &str) -> String {
    let (mut socket, _) = server.accept().unwrap();
    let lines = BufReader::new(&socket).lines().map(Result::unwrap);
    let headers: String = lines.take_while(|line| !line.is_empty()).collect();
    let body = format!("<Error><Code>{code}</Code><CanonicalRequest>{headers}</CanonicalRequest></Error>");
    let len = body.len();
    let answer = format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len}\r\n\r\n{body}");
    socket.write_all(answer.as_bytes()).unwrap();
    headers
}

#[test]
fn a_servers_refusal_is_classified_and_shows_no_credential() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let store = s3_store(&server, StoreConfig::DEFAULT_TIMEOUT);
    for (status, code, attempts, expected) in [
        (403, "SignatureDoesNotMatch", 1, Refused),
        (404, "NoSuchKey", 1, NotFound),
        (404, "NoSuchBucket", 1, Refused),
        (416, "InvalidRange", 1, Invalid),
        (503, "SlowDown", 4, Unavailable),
    ] {
        let mut call = Box::pin(store.get_range("a/b", 5..9));
        assert!(call.as_mut().now_or_never().is_none());
        for _ in 0..attempts {
            let headers = refuse_next(&server, status, code);
            assert!(headers.starts_with("GET /bucket/some/prefix/a/b "), "{headers}");
            assert!(headers.contains("hidden-token") && headers.contains("bytes=5-8"));
        }
        let StoreError { kind, message } = store.block_on(call).unwrap_err();
        assert_eq!(kind, expected, "{message}");
        assert!(
            message.starts_with("cannot read s3://bucket/some/prefix/a/b: "),
            "{message}"
        );
        assert!(message.contains(code) && !message.contains("hidden"), "{message}");
    }
}

#[test]
fn a_server_that_never_answers_is_unavailable() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let store = s3_store(&server, Duration::from_millis(20));
    assert_eq!(kind(&store, store.put("a", "x".into())), Unavailable);
    assert_eq!(kind(&store, store.list("", None, 1)), Unavailable);
}

#[test]
fn a_read_does_not_wait_for_uploads_that_hang() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let store = s3_store(&server, Duration::from_secs(3600));
    let mut puts: Vec<_> = (0..2 * MAX_OTHER_REQUESTS)
        .map(|_| Box::pin(store.put("a", "x".into())))
        .collect();
    assert!(puts.iter_mut().all(|put| put.now_or_never().is_none()));
    let _hanging: Vec<_> = server.incoming().take(MAX_OTHER_REQUESTS).collect();
    let mut read = Box::pin(store.get("a", 1));
    assert!(read.as_mut().now_or_never().is_none());
    assert!(refuse_next(&server, 404, "NoSuchKey").starts_with("GET "));
    assert_eq!(kind(&store, read), NotFound);
}

#[test]
fn a_url_is_normalised_or_refused_with_its_cause() {
    for (text, shown) in [
        ("s3://bucket", "s3://bucket"),
        ("s3://bucket/", "s3://bucket"),
        ("s3://my.bucket/a/b/\r", "s3://my.bucket/a/b"),
        ("file:///mnt/a b/", "file:///mnt/a b"),
    ] {
        assert_eq!(text.parse::<StoreUrl>().unwrap().to_string(), shown);
    }
    for (text, cause) in [
        ("/mnt/a", "expected s3://"),
        ("file://mnt/a", "three slashes"),
        ("file:///", "expected a directory"),
        ("s3://", "bucket's name"),
        ("s3://minio:9000/bucket", "--object-store-endpoint"),
        ("s3://key:se/cret@bucket", "credentials"),
        ("s3://bucket/a?region=b", "no options"),
        ("s3://bucket/a/../b", "a part of the path"),
    ] {
        let error = text.parse::<StoreUrl>().unwrap_err();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn the_bucket_goes_before_the_endpoints_host_unless_the_style_is_path() {
    let address = |endpoint: &str, is_path_style| s3::address(&endpoint.parse().unwrap(), "b", is_path_style);
    assert_eq!(
        address("https://s3.example:90/", true).unwrap(),
        "https://s3.example:90"
    );
    assert_eq!(
        address("https://s3.example:90/", false).unwrap(),
        "https://b.s3.example:90"
    );
    assert!(address("http://127.0.0.1:90", false).is_err());
}
