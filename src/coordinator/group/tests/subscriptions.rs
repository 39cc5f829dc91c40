//! Tests which topics a consumer group's regular expressions match.

use std::net::Ipv4Addr;
use std::rc::Rc;

use super::{Broker, GROUP, TOPICS, caller};
use crate::coordinator::group::Caller;
use crate::protocol::wire::ConsumerGroupHeartbeatRequest;
use crate::protocol::wire::special_epoch::{JOIN, LEAVE};
use crate::security::policy::{Identity, Policy};

/// Sends a heartbeat whose expression matches only the first topic. Returns how many topics the group then reads.
fn heartbeat(
    broker: &mut Broker,
    member_id: &str,
    member_epoch: i32,
    acl_identity: Option<&Rc<Identity>>,
) -> usize {
    let request = ConsumerGroupHeartbeatRequest {
        group_id: GROUP.to_owned(),
        member_id: member_id.to_owned(),
        member_epoch,
        subscribed_topic_regex: Some(TOPICS[0].to_owned()),
        ..Default::default()
    };
    let sender = Caller {
        acl_identity,
        ..caller(1)
    };
    broker
        .run(|groups, context| groups.consumer_heartbeat(&request, sender, context))
        .unwrap();
    broker.coordinator.groups[GROUP]
        .subscribed_topics()
        .unwrap()
        .len()
}

#[test]
fn a_topic_matches_again_once_the_member_that_may_not_describe_it_has_left() {
    let policy = Policy {
        has_acls: true,
        ..Policy::default()
    };
    let limited = Rc::new(policy.identify("User:limited".to_owned(), Ipv4Addr::LOCALHOST.into()));
    let mut broker = Broker::new(0);
    assert_eq!(heartbeat(&mut broker, "unlimited", JOIN, None), 1);
    assert_eq!(heartbeat(&mut broker, "limited", JOIN, Some(&limited)), 0);
    assert_eq!(heartbeat(&mut broker, "limited", LEAVE, Some(&limited)), 1);
}
