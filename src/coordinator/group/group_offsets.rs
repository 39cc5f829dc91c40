//! How far each group has read, for whoever measures its lag.

use std::ops::Bound;
use std::sync::Arc;

use super::{Coordinator, Membership};
use crate::metadata::Image;
use crate::protocol::ids::Offset;
use crate::protocol::wire::structs;

/// A longer name is cut, and ends in a checksum of all of it.
const MAX_NAME_BYTES: usize = 255;

structs! {
    Standing { name: String, state: String, members: u32, topics: Vec<TopicStanding> }
    TopicStanding { name: String, partitions: Vec<PartitionStanding> }
    #[derive(Copy)]
    PartitionStanding { index: i32, committed: Offset }
    /// What is left for further standings.
    #[derive(Copy)]
    Allowance {
        /// A group takes one for each topic that it has offsets in, and at least one.
        rows: u32,
        offsets: u32,
    }
}

impl Allowance {
    fn take(&mut self, topics: usize, offsets: usize) -> Option<()> {
        let less = |left: u32, wanted: usize| left.checked_sub(wanted.try_into().ok()?);
        *self = Self { rows: less(self.rows, topics.max(1))?, offsets: less(self.offsets, offsets)? };
        Some(())
    }

    /// Says whether there was room.
    pub fn admit(&mut self, group: &Standing) -> bool {
        self.take(group.topics.len(), group.topics.iter().map(|topic| topic.partitions.len()).sum()).is_some()
    }
}

fn shortened(name: &str) -> String {
    if name.len() <= MAX_NAME_BYTES {
        return name.to_owned();
    }
    let start = &name[..name.floor_char_boundary(MAX_NAME_BYTES - 9)];
    format!("{start}~{:08x}", crc32fast::hash(name.as_bytes()))
}

impl Coordinator {
    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// The id of the group that follows `after`, and its standing if `allowance` has room for it.
    pub fn standing_after(
        &self,
        after: Option<&str>,
        image: &Image,
        allowance: &mut Allowance,
    ) -> Option<(Arc<str>, Option<Standing>)> {
        let from = after.map_or(Bound::Unbounded, Bound::Excluded);
        let (id, group) = self.groups.range::<str, _>((from, Bound::Unbounded)).next()?;
        let by_topic = &group.offsets.by_topic;
        let has_room = allowance.take(by_topic.len(), by_topic.values().map(|it| it.len()).sum());
        let standing = has_room.map(|()| {
            let (state, members) = match &group.membership {
                Membership::Classic(classic) => (classic.state.name(), classic.members.len()),
                Membership::Consumer(consumer) => (consumer.state_name(), consumer.members.len()),
            };
            let topics = by_topic.iter().filter_map(|(name, offsets)| {
                let topic = image.topics.get(name.as_str()).map(|topic| &**topic);
                let partitions: Vec<_> = (offsets.iter())
                    .filter(|(_, value)| value.is_for(topic) && value.offset >= Offset(0))
                    .map(|(&index, value)| PartitionStanding { index, committed: value.offset })
                    .collect();
                (!partitions.is_empty()).then(|| TopicStanding { name: name.clone(), partitions })
            });
            let name = shortened(id);
            let state = state.to_owned();
            let members = members as u32;
            Standing { name, state, members, topics: topics.collect() }
        });
        Some((id.clone(), standing))
    }
}
