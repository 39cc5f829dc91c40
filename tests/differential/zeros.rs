//! Puts zeros in place of the protocol's defaults, like a client whose language fills unset fields with zero.

use std::any::Any;

use raudal::protocol::wire::*;

/// Turns each value that stands for "none", and each other default that is not zero, into zero.
pub fn zeroed<R: Any>(mut request: R) -> R {
    fn zero<T: Default + PartialOrd>(value: &mut T) {
        if *value < T::default() {
            *value = T::default();
        }
    }
    fn change<R: Any>(request: &mut dyn Any, change: impl Fn(&mut R)) {
        request.downcast_mut().into_iter().for_each(change);
    }

    let any: &mut dyn Any = &mut request;
    change(any, |it: &mut InitProducerIdRequest| {
        zero(&mut it.producer_id.0);
        zero(&mut it.producer_epoch);
    });
    // Kafka refuses every fetch with replica id 0, which would hide all other differences. `fetch_as_replica_0` covers
    // that case.
    change(any, |it: &mut FetchRequest| {
        zero(&mut it.session_epoch);
        for partition in it.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
            zero(&mut partition.current_leader_epoch.0);
            zero(&mut partition.last_fetched_epoch.0);
            zero(&mut partition.log_start_offset.0);
        }
    });
    change(any, |it: &mut ListOffsetsRequest| {
        zero(&mut it.replica_id.0);
        let partitions = it.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        partitions.for_each(|partition| zero(&mut partition.current_leader_epoch.0));
    });
    change(any, |it: &mut OffsetForLeaderEpochRequest| {
        zero(&mut it.replica_id.0);
        let partitions = it.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        partitions.for_each(|partition| zero(&mut partition.current_leader_epoch.0));
    });
    change(any, |it: &mut OffsetCommitRequest| {
        zero(&mut it.generation_id_or_member_epoch);
        zero(&mut it.retention_time_ms);
        let partitions = it.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        partitions.for_each(|partition| zero(&mut partition.committed_leader_epoch.0));
    });
    change(any, |it: &mut TxnOffsetCommitRequest| {
        zero(&mut it.generation_id);
        let partitions = it.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        partitions.for_each(|partition| zero(&mut partition.committed_leader_epoch.0));
    });
    change(any, |it: &mut OffsetFetchRequest| {
        it.groups
            .iter_mut()
            .for_each(|group| zero(&mut group.member_epoch));
        if it.groups.is_empty() {
            it.topics.get_or_insert_default();
        }
    });
    change(any, |it: &mut ElectLeadersRequest| {
        _ = it.topic_partitions.get_or_insert_default()
    });
    change(any, |it: &mut JoinGroupRequest| {
        zero(&mut it.rebalance_timeout_ms)
    });
    change(any, |it: &mut ConsumerGroupHeartbeatRequest| {
        zero(&mut it.rebalance_timeout_ms)
    });
    change(any, |it: &mut CreateTopicsRequest| {
        for topic in &mut it.topics {
            zero(&mut topic.num_partitions);
            zero(&mut topic.replication_factor);
        }
    });
    change(any, |it: &mut ListTransactionsRequest| {
        zero(&mut it.duration_filter)
    });
    change(any, |it: &mut MetadataRequest| {
        it.allow_auto_topic_creation = false
    });
    change(any, |it: &mut DescribeClusterRequest| it.endpoint_type = 0);
    change(any, |it: &mut DescribeTopicPartitionsRequest| {
        it.response_partition_limit = 0
    });
    change(any, |it: &mut AlterPartitionReassignmentsRequest| {
        it.allow_replication_factor_change = false
    });
    change(any, |it: &mut ApiVersionsRequest| zero(&mut it.node_id.0));
    request
}
