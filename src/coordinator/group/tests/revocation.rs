//! Tests a partition that a cooperative member is revoking while something else happens to the group.

use super::Broker;
use super::members::{Kind, Member, Reply};

/// A member that subscribes to the first topic.
struct Reader {
    member: Member,
    /// The reply that the member has not handled yet.
    reply: Option<Reply>,
}

impl Reader {
    fn new(kind: Kind, instance_id: &str) -> Self {
        Self {
            member: Member::new(kind, Some(instance_id.to_owned()), [0].into()),
            reply: None,
        }
    }

    /// Sends a request unless one is waiting, and handles its reply if that has arrived.
    fn call(&mut self, broker: &mut Broker) {
        let mut reply = self.reply.take().unwrap_or_else(|| self.member.send(broker));
        if let Reply::Later(awaited) = reply {
            let response = broker.responses.iter().find(|(waiter, _)| *waiter == awaited);
            let Some((_, response)) = response else {
                self.reply = Some(reply);
                return;
            };
            reply = Reply::Delayed(response.clone());
        }
        self.member.handle_reply(reply, broker);
    }
}

/// Lets each reader make ten calls, in rotation.
fn call_in_rotation(readers: &mut [&mut Reader], broker: &mut Broker) {
    (0..10).for_each(|_| readers.iter_mut().for_each(|reader| reader.call(broker)));
}

/// Returns a group in the middle of a revocation. The first member still owns both partitions. As the leader, it has
/// assigned one to itself and the other to nobody.
fn in_mid_revocation() -> (Broker, Reader, Reader) {
    let mut broker = Broker::new(0);
    let [mut first, mut second] = ["first", "second"].map(|name| Reader::new(Kind::Cooperative, name));
    call_in_rotation(&mut [&mut first], &mut broker);
    second.call(&mut broker);
    (0..2).for_each(|_| first.call(&mut broker));
    first.reply = Some(first.member.send(&mut broker));
    call_in_rotation(&mut [&mut second], &mut broker);
    assert_eq!((first.member.owned.len(), second.member.owned.len()), (2, 0));
    (broker, first, second)
}

#[test]
fn a_migration_gives_the_partition_to_nobody_until_it_is_revoked() {
    let (mut broker, mut first, mut second) = in_mid_revocation();
    let mut third = Reader::new(Kind::Consumer, "third");
    call_in_rotation(&mut [&mut third, &mut second], &mut broker);
    assert_eq!(second.member.owned.len() + third.member.owned.len(), 0);
    call_in_rotation(&mut [&mut first, &mut second, &mut third], &mut broker);
    assert_eq!(
        (
            first.member.owned.len(),
            second.member.owned.len() + third.member.owned.len()
        ),
        (1, 1)
    );
}

#[test]
fn a_restart_of_the_static_owner_does_not_leave_the_partition_unassigned() {
    let (mut broker, _, mut second) = in_mid_revocation();
    let mut restarted = Reader::new(Kind::Cooperative, "first");
    restarted.member.partitions_seen = broker.image.partition_count;
    call_in_rotation(&mut [&mut restarted, &mut second], &mut broker);
    assert_eq!((restarted.member.owned.len(), second.member.owned.len()), (1, 1));
}
