//! The stored progress of share groups: what `raudal log` shows of it, and what happens when its file is lost.

use std::fs;
use std::path::Path;

use raudal::protocol::wire::acknowledge_type::{ACCEPT, RELEASE};
use serde_json::{Value, json};

use crate::support::*;

fn log(words: &str, path: &Path) -> Process {
    Process::spawn(raudal().arg("log").args(words.split(' ')).arg(path))
}

#[test]
fn a_dump_shows_the_journaled_progress_and_a_removed_file_stops_the_partition_until_its_loss_is_accepted() {
    let flags = quick_group_flags(&["offsets.topic.num.partitions=1"]);
    let mut node = Node::start(1, &flags);
    let mut partition = node.new_partition(&[]);
    let topic = partition.topic.clone();
    partition.append(&batch(&["a", "b", "c", "d"]));
    let group = node.queue(&topic, &[]);
    let mut consumer = group.share_consumer(partition);
    assert_eq!(consumer.take(4), [(0, 3, 1)]);
    assert_eq!(
        consumer.acknowledge(&[(0, 0, ACCEPT), (1, 1, RELEASE), (2, 3, ACCEPT)]),
        OK
    );
    node.stop(Stop::Kill);

    let dir = node.dir_of(&topic);
    let dump = log("dump --json", &dir).assert_succeeds();
    let dumped = &dump.lines().last().unwrap().parse::<Value>().unwrap()["share_group"];
    assert_eq!(
        (&dumped["id"], &dumped["start_offset"]),
        (&json!(group.id), &json!(1))
    );
    assert_eq!(
        dumped["ranges"],
        json!([
            { "first_offset": 1, "last_offset": 1, "status": "available", "deliveries": 1 },
            { "first_offset": 2, "last_offset": 3, "status": "done", "deliveries": 0 },
        ])
    );
    assert!((log("dump", &dir).assert_succeeds()).ends_with("offsets=2-3 done deliveries=0\n"));

    node.start_again(1, &flags);
    assert_eq!(node.group_named(&group.id).share_offsets(), [(0, 1, 1)]);
    node.stop(Stop::Terminate);
    log("verify", &node.dir()).assert_succeeds();
    fs::remove_file(dir.join("share.state")).unwrap();
    let mut verify = log("verify", &node.dir());
    assert!(!verify.wait().success());
    assert!(
        String::from_utf8(verify.stdout())
            .unwrap()
            .contains("share.state")
    );

    node.start_again(1, &flags);
    node.wait_for_log_line("share.state is missing");
    node.wait_for_leader(&topic, -1);
    node.run(&format!("cluster accept-loss {} 0", topic.name), "");
    let mut group = node.group_named(&group.id);
    group.share_member(&[&topic]).assigned(1);
    // The group starts again at the first record, because it cannot know which ones it has dealt with.
    wait_for("the group's state", || {
        (group.share_offsets() == [(0, 0, 4)]).then_some(())
    });
}
