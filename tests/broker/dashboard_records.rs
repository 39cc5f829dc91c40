//! The dashboard's pages of records: which records they have, and their limits.

use raudal::protocol::batch::{BatchBuilder, Compression};
use raudal::protocol::wire::special_timestamp::EARLIEST_LOCAL;
use serde_json::{Value, json};

use crate::support::*;

/// The time 2026-01-31T09:00:00Z.
const TIME_MS: i64 = 1_769_850_000_000;

fn ask(node: &Node, topic: &Topic, query: &str) -> Reply {
    complete_reply(|| node.get(&format!("/dashboard/records?topic={}&{query}", topic.name)))
}

/// Follows the cursors to the last page, and returns all pages.
fn pages(node: &Node, topic: &Topic, query: &str) -> Vec<Value> {
    follow(query, |query| ask(node, topic, query))
}

fn follow(query: &str, ask: impl Fn(&str) -> Reply) -> Vec<Value> {
    let mut pages = vec![ask(query).json()];
    while let Some(cursor) = pages.last().unwrap()["cursor"].as_str() {
        assert!(pages.len() < 100, "the pages do not end");
        let next = ask(&format!("{query}&cursor={cursor}"));
        pages.push(next.json());
    }
    pages
}

fn records(node: &Node, topic: &Topic, query: &str) -> Vec<Value> {
    let of_page = |page: &Value| page["records"].as_array().unwrap().clone();
    pages(node, topic, query).iter().flat_map(of_page).collect()
}

/// Returns the values on all pages, separated by spaces.
fn shown(node: &Node, topic: &Topic, query: &str) -> String {
    let value = |record: &Value| record["value"]["bytes"].as_str().unwrap().to_owned();
    Vec::from_iter(records(node, topic, query).iter().map(value)).join(" ")
}

fn numbers(numbers: impl Iterator<Item = i64>) -> String {
    Vec::from_iter(numbers.map(|number| number.to_string())).join(" ")
}

#[test]
fn pages_merge_the_partitions_by_time_and_have_every_record_once() {
    let node = Node::with_http(2, &[]);
    let topic = node.topic(3, &[]);
    let mut partitions = [0, 1, 2].map(|index| node.partition(&topic, index));
    for (number, codec) in (0..18).zip(Compression::ALL.into_iter().cycle()) {
        let words =
            Vec::from_iter((7 * number..7 * (number + 1)).map(|value| format!("k{}={value}", value % 50)));
        partitions[number as usize % 3].append(&keyed_batch(codec, TIME_MS + 7 * number, &words.join(" ")));
    }
    for (query, expected) in [
        ("", numbers((0..126).rev())),
        ("from=oldest", numbers(0..126)),
        ("from=newest&limit=4", numbers((0..126).rev())),
        ("from=time&at=2026-01-31+09:00:00.100", numbers(100..126)),
        ("from=time&at=1h", String::new()),
        ("from=offset&at=38&partitions=2", numbers(122..126)),
        ("from=offset&at=42&partitions=2", String::new()),
        ("key=k3&partitions=all&limit=2", "103 53 3".to_owned()),
        ("key_base64=azM%3D&partitions=0-1&from=oldest", "3 53".to_owned()),
    ] {
        assert_eq!(shown(&node, &topic, query), expected, "{query}");
    }
    for (query, words) in [
        ("from=offset&at=43&partitions=2", "starts at 0 and ends at 42"),
        ("from=offset&at=1", "choose one partition"),
        ("from=offset&at=-1&partitions=2", "expected an offset"),
        ("from=time&at=1769850000", "looks like seconds"),
        ("partitions=0-99999999999", "its last is 2"),
        ("partitions=2-1", "expected partitions"),
        ("key_base64=!", "not base64"),
        ("limit=0", "from 1 to 50"),
        ("cursor=0-1.0-2", "cursor"),
        ("cursor=3-1", "cursor"),
    ] {
        let reply = ask(&node, &topic, query);
        assert!(
            reply.status == 400 && reply.body.contains(words),
            "{query}: {reply:?}"
        );
    }
    assert_eq!(ask(&node, &Topic::unknown(), "").status, 404);

    let metrics = node.metrics();
    assert_eq!(
        metrics.sum("raudal_fetched_records_total") + metrics.sum("raudal_fetched_bytes_total"),
        0.0
    );
}

#[test]
fn a_key_is_looked_for_where_the_common_clients_put_it() {
    let node = Node::with_http(1, &[]);
    let topic = node.topic(12, &[]);
    for index in [0, 3] {
        node.partition(&topic, index)
            .put(0, &format!("añejo={index} añejo2=other"));
    }
    assert_eq!(
        pages(&node, &topic, "key=a%C3%B1ejo")[0]["partitions"],
        json!([1, 3, 8])
    );
    assert_eq!(shown(&node, &topic, "key=a%C3%B1ejo"), "3");
    assert_eq!(shown(&node, &topic, "key=a%C3%B1ejo&partitions=all"), "3 0");
}

#[test]
fn a_record_keeps_its_bytes_and_headers_and_says_what_was_cut() {
    let node = Node::with_http(1, &[]);
    let mut partition = node.new_partition(&[]);
    let long = "ñ".repeat(30_000);
    let mut builder = BatchBuilder::default();
    builder.push(TIME_MS, Some(b"\xff\0"), None, &[("a", Some(b"1")), ("a", None)]);
    builder.push(TIME_MS, None, Some(long.as_bytes()), &[("", None); 500]);
    let mut batch = Vec::new();
    builder.finish(Compression::None, None, &mut batch).unwrap();
    partition.append(&batch);

    let [first, second] = records(&node, &partition.topic, "from=oldest")
        .try_into()
        .unwrap();
    let whole = |bytes: Value, size: usize| json!({ "bytes": bytes, "size": size, "is_cut": false });
    let name = whole(json!("a"), 1);
    let expected = json!({
        "partition": 0, "offset": 0, "time": "2026-01-31T09:00:00.000Z",
        "key": whole(json!({ "base64": "/wA=" }), 2), "value": null, "header_count": 2,
        "headers": [{ "name": name, "value": whole(json!("1"), 1) }, { "name": name, "value": null }],
    });
    assert_eq!(first, expected);
    assert_eq!(
        second["value"],
        json!({ "bytes": "ñ".repeat(20_971), "size": 60_000, "is_cut": true })
    );
    let header_counts = |record: &Value| {
        (
            record["headers"].as_array().unwrap().len(),
            record["header_count"].clone(),
        )
    };
    assert_eq!(header_counts(&second), (81, json!(500)));
    let alone = &records(&node, &partition.topic, "from=offset&at=1&limit=1")[0];
    assert_eq!(alone["value"], whole(json!(long), 60_000));
    assert_eq!(header_counts(alone), (500, json!(500)));
}

#[test]
fn only_committed_records_are_shown_also_from_the_object_store() {
    let bucket = BucketDir::create();
    let flags = bucket.flags(&[ONE_COORDINATOR, "raudal.remote.segment.bytes=1024"]);
    let node = Node::start(
        1,
        &Vec::from_iter(flags.iter().map(String::as_str).chain(WITH_HTTP)),
    );
    let mut partition = node.new_partition(&[]);
    let topic = partition.topic.clone();
    let mut producer = node.transactional_producer(Generation::Newer);
    for (words, outcome) in [
        ("k=1 k=2", COMMIT),
        ("k=x k=y", ABORT),
        ("k=3", COMMIT),
        ("k=z", ABORT),
    ] {
        producer.transact(&mut partition, words, outcome);
    }
    assert_eq!(shown(&node, &topic, "limit=1"), "3 2 1");

    ONLY_REMOTE
        .iter()
        .for_each(|(name, value)| partition.set(name, value));
    let end = partition.end_offset();
    wait_for("the local segments to go", || {
        (partition.list(EARLIEST_LOCAL).offset.0 == end).then_some(())
    });
    partition.set("local.retention.ms", "-2");
    partition.put(0, "k=4");
    producer.write(&mut partition, "k=5");
    partition.put(0, "k=6");
    assert_eq!(shown(&node, &topic, "limit=1"), "4 3 2 1");
    assert_eq!(shown(&node, &topic, "from=time&at=0"), "1 2 3 4");
    assert_eq!(
        pages(&node, &topic, "")[0]["open_transactions"],
        json!([{ "partition": 0, "offset": end + 1 }])
    );
    producer.end(COMMIT);
    wait_for("the commit", || {
        (shown(&node, &topic, "key=k") == "6 5 4 3 2 1").then_some(())
    });
}

#[test]
fn reading_backward_crosses_segments_gaps_and_batches_of_any_size() {
    let node = Node::start(1, &[FREQUENT_CLEANUP, &WITH_HTTP].concat());
    let mut compacted = node.compacted_partition(&[]);
    compacted.put(3 * HOUR_MS, "a=0 b=1");
    compacted.put(2 * HOUR_MS, &["c=old"; 300].join(" "));
    compacted.put(HOUR_MS, "c=302");
    compacted.put(0, "d=303");
    compacted.wait_for_offsets(&[0, 1, 302, 303]);
    assert_eq!(shown(&node, &compacted.topic, "limit=2"), "303 302 1 0");

    let mut mixed = node.new_partition(&[]);
    for len in [10, 200_000, 10, 10, 70_000, 30_000, 30_000, 30_000, 10, 10] {
        mixed.append(&bulky_batch(len));
    }
    assert_eq!(mixed.trim(1), Ok(1));
    let found = records(&node, &mixed.topic, "");
    assert_eq!(
        numbers(found.iter().map(|record| record["offset"].as_i64().unwrap())),
        numbers((1..10).rev())
    );
    // A cursor that retention has passed goes on at the start of the log.
    let page = ask(&node, &mixed.topic, "from=oldest&cursor=0-0&limit=1").json();
    assert_eq!(page["records"][0]["offset"], 1);
}

#[test]
fn a_search_stops_at_its_limit_says_so_and_goes_on_past_what_it_cannot_show() {
    let node = Node::with_http(1, &["raudal.max.decompressed.bytes=100000000"]);
    let mut partition = node.new_partition(&[("max.message.bytes", "20000000")]);
    let zeros = |compression, len| build_batch(compression, [(now_ms(), &vec![0; len][..])]);
    partition.put(0, "k=first");
    partition.append(&zeros(Compression::Zstd, 65 * MIB));
    partition.append(&zeros(Compression::None, 17 * MIB));
    let large = zeros(Compression::Zstd, 33 * MIB);
    (0..2).for_each(|_| _ = partition.append(&large));
    partition.put(0, "k=last");

    let topic = &partition.topic;
    assert_eq!(ask(&node, topic, "limit=1").json()["stopped_after"], Value::Null);
    // On a slow machine the limit on time causes further stops, so every page is taken as it comes.
    let pages = follow("key=k", |query| {
        node.get(&format!("/dashboard/records?topic={}&{query}", topic.name))
    });
    let stops = || pages.iter().filter(|page| !page["stopped_after"].is_null());
    assert!(stops().any(|page| page["offsets_left"] == 3 || page["offsets_left"] == 4));
    for left in [2, 1] {
        assert!(stops().any(|page| page["offsets_left"] == left && page["stopped_after"] == "64 MiB"));
    }
    let rows = pages.iter().flat_map(|page| page["records"].as_array().unwrap());
    let text = |row: &Value| {
        row["unreadable"]
            .as_str()
            .or(row["value"]["bytes"].as_str())
            .unwrap()
            .to_owned()
    };
    assert_eq!(
        Vec::from_iter(rows.map(text)),
        [
            "last",
            "the batch has more than 16777216 bytes",
            "the batch decompresses to more than 67108864 bytes",
            "first"
        ]
    );
}

#[test]
fn any_node_shows_every_partition_and_names_those_that_it_cannot_read() {
    let mut cluster = Cluster::unstarted(2, &[]);
    cluster.args.extend(WITH_HTTP.map(String::from));
    cluster.start(&[1, 2, 3]);
    let group = cluster.group("readers");
    let home = group.broker.0 % 1000;
    let [away, third] = [home % 3 + 1, (home + 1) % 3 + 1];
    let topic = cluster.topic_on(&[away + 1000], &[]);
    cluster.leader(&topic).put(0, "k=a k=b");
    let _member = group.static_worker("desk-1").alone();
    for id in [away, third] {
        assert_eq!(shown(&cluster[id], &topic, ""), "b a");
    }
    let members = complete_reply(|| cluster[third].get("/dashboard/group-members?group=readers")).json();
    assert_eq!(members["members"]["rows"][0]["instance_id"], "desk-1");

    cluster.stop(away, Stop::Kill);
    let page = cluster[third]
        .get(&format!("/dashboard/records?topic={}", topic.name))
        .json();
    assert_eq!(
        (&page["records"], &page["unread"][0]["partition"], &page["cursor"]),
        (&json!([]), &json!(0), &json!("0"))
    );
}
