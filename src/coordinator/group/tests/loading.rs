//! Tests loading a log while it is being compacted.

use super::members::{Kind, Member};
use super::{Broker, GROUP};

#[test]
fn a_member_that_came_back_does_not_regain_its_old_target_when_the_cleaner_overtakes_a_load() {
    let mut broker = Broker::new(0);
    let [mut first, mut again] =
        [[0].into(), [].into()].map(|topics| Member::new(Kind::Consumer, None, topics));
    first.send(&mut broker);
    again.id.clone_from(&first.id);
    first.leave(&mut broker);
    again.send(&mut broker);
    let described = |broker: &Broker| {
        broker
            .coordinator
            .describe_consumer(GROUP, &broker.image)
            .unwrap()
    };
    let live = described(&broker);
    broker.compact(1..broker.log.len(), false);
    broker.restart();
    assert_eq!(described(&broker), live);
}
