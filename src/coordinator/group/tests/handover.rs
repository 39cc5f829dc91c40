//! A partition that a cooperative member is giving up, when something else happens to the group.

use super::Broker;
use super::members::{Kind, Member, Reply};

/// A member of the first topic, with the reply that it waits for.
struct Reader(Member, Option<Reply>);

impl Reader {
    fn new(kind: Kind, instance_id: &str) -> Self {
        Self(Member::new(kind, Some(instance_id.to_owned()), [0].into()), None)
    }

    /// Sends a request unless one is waiting, and hears its reply if there is one.
    fn call(&mut self, broker: &mut Broker) {
        let mut reply = self.1.take().unwrap_or_else(|| self.0.send(broker));
        if let Reply::Later(awaited) = reply {
            let answer = broker.answers.iter().find(|(ticket, _)| *ticket == awaited);
            let Some((_, answer)) = answer else { return self.1 = Some(reply) };
            reply = Reply::Answer(answer.clone());
        }
        self.0.hear(reply, broker);
    }
}

fn take_turns(readers: &mut [&mut Reader], broker: &mut Broker) {
    (0..10).for_each(|_| readers.iter_mut().for_each(|reader| reader.call(broker)));
}

/// The first member still reads both partitions. It has assigned itself one, and the other to nobody.
fn in_mid_handover() -> (Broker, Reader, Reader) {
    let mut broker = Broker::new(0);
    let [mut first, mut second] = ["first", "second"].map(|name| Reader::new(Kind::Cooperative, name));
    take_turns(&mut [&mut first], &mut broker);
    second.call(&mut broker);
    (0..2).for_each(|_| first.call(&mut broker));
    first.1 = Some(first.0.send(&mut broker));
    take_turns(&mut [&mut second], &mut broker);
    assert_eq!((first.0.owned.len(), second.0.owned.len()), (2, 0));
    (broker, first, second)
}

#[test]
fn a_move_to_the_consumer_protocol_gives_it_to_nobody_until_it_is_let_go() {
    let (mut broker, mut first, mut second) = in_mid_handover();
    let mut third = Reader::new(Kind::Consumer, "third");
    take_turns(&mut [&mut third, &mut second], &mut broker);
    assert_eq!(second.0.owned.len() + third.0.owned.len(), 0);
    take_turns(&mut [&mut first, &mut second, &mut third], &mut broker);
    assert_eq!((first.0.owned.len(), second.0.owned.len() + third.0.owned.len()), (1, 1));
}

#[test]
fn a_restart_of_its_static_owner_does_not_leave_it_unread() {
    let (mut broker, _, mut second) = in_mid_handover();
    let mut restarted = Reader::new(Kind::Cooperative, "first");
    restarted.0.partitions_seen = broker.image.partition_count;
    take_turns(&mut [&mut restarted, &mut second], &mut broker);
    assert_eq!((restarted.0.owned.len(), second.0.owned.len()), (1, 1));
}
