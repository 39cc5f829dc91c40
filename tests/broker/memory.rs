//! An idle node gives the memory that it no longer needs back to the system.

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn the_memory_of_deleted_groups_goes_back_to_the_system() {
    const GROUPS: usize = 10_000;
    let node = Node::start(1, &["--fsync", "never"]);
    let topic = node.topic(1, &[]);
    let mut first = node.group();
    first.commit(&topic, &[(0, 1)]);
    let used_bytes = || node.process.memory_bytes("RssAnon");
    let before_bytes = used_bytes();

    let mut connection = node.connect();
    let mut commit = first.commit_request(&topic, &[(0, 1)]);
    commit.topics[0].partitions[0].committed_metadata = Some("m".repeat(100));
    let ids: Vec<_> = (0..GROUPS).map(|number| format!("many-{number}")).collect();
    for id in &ids {
        commit.group_id.clone_from(id);
        let response = connection.call(&commit);
        assert_eq!(response.topics[0].partitions[0].error_code, ErrorCode::NONE);
    }
    let added_bytes = used_bytes() - before_bytes;
    assert!(added_bytes > 10 * MIB, "the groups took only {added_bytes} bytes");

    for batch in ids.chunks(500) {
        let response = connection.call(&DeleteGroupsRequest {
            groups_names: batch.to_vec(),
        });
        assert!(response.results.iter().all(|it| it.error_code == ErrorCode::NONE));
    }
    wait_for("most of the memory to be released", || {
        (used_bytes() < before_bytes + added_bytes / 3).then_some(())
    });
}
