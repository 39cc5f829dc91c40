//! Retention, DeleteRecords and compaction on replicas, across a change of leader.

use crate::support::*;

const EAGERLY: &[&str] = &["log.retention.check.interval.ms=50", "log.cleaner.backoff.ms=50"];
const COMPACTED: [(&str, &str); 4] = [
    ("cleanup.policy", "compact"),
    ("segment.ms", "60000"),
    ("min.cleanable.dirty.ratio", "0"),
    ("delete.retention.ms", "1"),
];

#[test]
fn trimmed_expired_and_compacted_records_stay_gone_under_a_new_leader_which_carries_on() {
    let mut cluster = Cluster::of_three(1, EAGERLY);
    let [controller, first, other] = cluster.roles();
    let expiring = [("retention.ms", "3600000"), ("segment.ms", "60000")];
    let topics = [&[][..], &expiring, &COMPACTED]
        .map(|configs| cluster.topic_on(&[first, other, controller], configs));
    let [mut trimmed, mut expired, mut compacted] = topics.each_ref().map(|topic| cluster.leader(topic));
    trimmed.put(0, "a=1 b=1 c=1");
    expired.put(2 * HOUR_MS, "a=1");
    expired.put(10 * MINUTE_MS, "b=1");
    compacted.put(2 * HOUR_MS, "a=1 a=2");
    compacted.put(HOUR_MS, "b=1 b=2");
    expired.wait_for_start(1);
    compacted.wait_for_offsets(&[1, 2, 3]);
    assert_eq!(trimmed.trim(2), Ok(2));

    cluster.stop(first, Stop::Kill);
    let [mut trimmed, mut expired, mut compacted] = topics.each_ref().map(|topic| cluster.leader(topic));
    assert_eq!(trimmed.offsets(), [2]);
    expired.wait_for_start(1);
    expired.set("retention.ms", "60000");
    expired.wait_for_start(2);
    compacted.put(0, "c=1");
    compacted.wait_for_offsets(&[1, 3, 4]);
}

#[test]
fn a_replica_that_was_away_until_its_end_was_trimmed_starts_again_from_the_leaders_start() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [leader, other, away] = cluster.roles();
    let topic = cluster.topic_on(&[leader, away, other], &[]);
    let mut partition = cluster.leader(&topic);
    partition.put(0, "a=1");
    cluster.stop(away, Stop::Terminate);
    partition.put(0, "b=1");
    partition.put(0, "c=1 d=1");
    assert_eq!(partition.trim(3), Ok(3));
    cluster.start(&[away]);
    cluster.wait_for_isr(&topic, &[1, 2, 3]);
    cluster.move_leadership(&topic, &[away, leader, other]);
    assert_eq!(cluster.leader(&topic).offsets(), [3]);
}

#[test]
fn a_replica_that_leads_without_having_heard_of_a_deletion_does_not_bring_the_records_back() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [_, leader, away] = cluster.roles();
    let topic = cluster.topic_on(&[leader, away], &[]);
    let mut partition = cluster.leader(&topic);
    partition.put(0, "a=1 b=1 c=1");
    cluster.stop(away, Stop::Terminate);
    assert_eq!(partition.trim(2), Ok(2));
    cluster.stop(leader, Stop::Terminate);
    cluster.start(&[away]);
    cluster.wait_for_leader(&topic, away);
    cluster.start(&[leader]);
    cluster.wait_for_isr(&topic, &[leader, away]);
    cluster.stop(leader, Stop::Terminate);
    assert_eq!(cluster.leader(&topic).offsets(), [2]);
}

#[test]
fn a_tombstone_stays_until_a_replica_that_was_away_has_applied_it() {
    let mut cluster = Cluster::of_three(1, EAGERLY);
    let [leader, other, away] = cluster.roles();
    let topic = cluster.topic_on(&[leader, away, other], &COMPACTED);
    let mut partition = cluster.leader(&topic);
    partition.put(9 * HOUR_MS, "deleted=1 kept=1");
    cluster.stop(away, Stop::Terminate);
    partition.put(8 * HOUR_MS, "deleted");
    // Each pass of compaction removes the previous `round` record, which shows that it ran and could have dropped the
    // tombstone.
    partition.put(7 * HOUR_MS, "round=1");
    for age_hours in [6, 4, 2] {
        let offset = partition.put(age_hours * HOUR_MS, "round=1");
        partition.put((age_hours - 1) * HOUR_MS, "roll=1");
        wait_for("a round of compaction", || {
            let records = partition.records();
            let first = records
                .iter()
                .find(|record| record.key.as_deref() == Some("round"))?;
            (first.offset == offset).then_some(())
        });
    }
    assert_eq!(partition.offsets()[..2], [1, 2]);

    cluster.start(&[away]);
    cluster.wait_for_isr(&topic, &[1, 2, 3]);
    // Only a timestamp in the future is sure to roll a segment that the returning replica has just created.
    partition.put(-5 * MINUTE_MS, "last=1");
    partition.wait_for_offsets(&[1, 8, 9, 10]);
    cluster.move_leadership(&topic, &[away, leader, other]);
    cluster.leader(&topic).wait_for_offsets(&[1, 8, 9, 10]);
}
