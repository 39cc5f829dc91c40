//! OffsetDelete: removes a group's offsets for topics that none of its members subscribes to.

use super::offsets::{check_partition, find_topic};
use super::record::Change;
use super::{Coordinator, Membership, OperationContext};
use crate::protocol::ids::{PartitionIndex, Uuid};
use crate::protocol::wire::{ErrorCode, OffsetDeleteRequest, PartitionOutcome, TopicOutcome};

impl Coordinator {
    /// Deletes the requested offsets, and returns a result for each partition. The whole request fails if the group
    /// does not exist, is a share group, or has a member that is not a consumer or whose subscription is malformed.
    pub fn delete_offsets(
        &mut self,
        request: &OffsetDeleteRequest,
        context: &mut OperationContext<'_>,
    ) -> Result<Vec<TopicOutcome>, ErrorCode> {
        self.with_group(&request.group_id, context, |group, context| {
            if group.is_blank() || matches!(group.membership, Membership::Share(_)) {
                return Err(ErrorCode::GROUP_ID_NOT_FOUND);
            }
            let image = context.image;
            let subscribed = group.subscribed_topics().ok_or(ErrorCode::NON_EMPTY_GROUP)?;
            let topics = request.topics.iter().map(|wanted| {
                let name = &wanted.name;
                let topic = find_topic(image, name, Uuid::NONE, 0);
                let partitions = wanted.partitions.iter().map(|partition| {
                    let partition_index = partition.partition_index;
                    let index = PartitionIndex(partition_index);
                    let error_code = match check_partition(topic, index) {
                        Err(code) => code,
                        Ok(_) if subscribed.contains(name) => ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC,
                        Ok(_) => {
                            if group.offsets.get(name, index).is_some() {
                                group.emit(Change::Offset(name.clone(), index, None), context);
                            }
                            ErrorCode::NONE
                        }
                    };
                    PartitionOutcome {
                        partition_index,
                        error_code,
                    }
                });
                TopicOutcome {
                    name: name.clone(),
                    topic_id: Uuid::NONE,
                    partitions: partitions.collect(),
                }
            });
            Ok(topics.collect())
        })
    }
}
