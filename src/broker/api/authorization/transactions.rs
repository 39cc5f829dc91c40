//! The rules of the APIs about producer ids and transactions.

use super::{Rule, Screened, sift, whole};
use crate::broker::session::Rights;
use crate::metadata::INTERNAL_TOPICS;
use crate::protocol::wire::*;
use crate::security::acl::Operation::*;
use crate::security::acl::ResourceType::{Group, Topic, TransactionalId};

whole!(EndTxnRequest: |rights, asked| rights.need(Write, TransactionalId, &asked.transactional_id));
whole!(AddOffsetsToTxnRequest: |rights, asked| {
    rights.need(Write, TransactionalId, &asked.transactional_id).and_then(|()| rights.need(Read, Group, &asked.group_id))
});
whole!(InitProducerIdRequest: |rights, asked| match &asked.transactional_id {
    Some(id) => rights.need(Write, TransactionalId, id),
    None if rights.may_write_some_topic() => Ok(()),
    None => rights.need_on_cluster(IdempotentWrite),
});

impl Rule for AddPartitionsToTxnRequest {
    /// All the partitions are added, or none.
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        let own = rights.need(Write, TransactionalId, &self.v3_and_below_transactional_id);
        let check = |it: &TopicToAdd| match INTERNAL_TOPICS.contains(&it.name.as_str()) {
            true => own.and(Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED)),
            false => own.and_then(|()| rights.need(Write, Topic, &it.name)),
        };
        let verdicts: Vec<_> = self.v3_and_below_topics.iter().map(check).collect();
        if own.is_ok() && verdicts.iter().all(Result::is_ok) {
            return Ok(AddPartitionsToTxnResponse::default());
        }
        let results = self.v3_and_below_topics.drain(..).zip(verdicts).map(|(topic, verdict)| {
            let partition_error_code = verdict.err().unwrap_or(ErrorCode::OPERATION_NOT_ATTEMPTED);
            let refuse = |partition_index| AddedPartition { partition_index, partition_error_code };
            AddedTopic {
                name: topic.name,
                results_by_partition: topic.partitions.into_iter().map(refuse).collect(),
            }
        });
        Err(AddPartitionsToTxnResponse {
            throttle_time_ms: 0,
            results_by_topic_v3_and_below: results.collect(),
        })
    }
}

impl Rule for TxnOffsetCommitRequest {
    fn screen(&mut self, rights: &Rights<'_>, version: i16) -> Screened<Self> {
        let own = (rights.need(Write, TransactionalId, &self.transactional_id))
            .and_then(|()| rights.need(Read, Group, &self.group_id));
        let by_id = version >= crate::broker::api::txn_offset_commit::FIRST_WITH_TOPIC_IDS;
        let check = |it: &TxnCommitTopic| {
            own.and_then(|()| rights.need_on_topic(Read, &it.name, by_id.then_some(it.topic_id)))
        };
        let refuse = |it: TxnCommitTopic, error_code| {
            let partitions = it
                .partitions
                .iter()
                .map(|it| PartitionOutcome { partition_index: it.partition_index, error_code });
            TxnCommittedTopic { partitions: partitions.collect(), name: it.name, topic_id: it.topic_id }
        };
        let refused =
            TxnOffsetCommitResponse { throttle_time_ms: 0, topics: sift(&mut self.topics, check, refuse) };
        if self.topics.is_empty() { Err(refused) } else { Ok(refused) }
    }

    fn finish(response: &mut TxnOffsetCommitResponse, refused: TxnOffsetCommitResponse, _: &Rights<'_>) {
        response.topics.extend(refused.topics);
    }
}

impl Rule for DescribeTransactionsRequest {
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        let refuse = |transactional_id, error_code| DescribedTransaction {
            error_code,
            transactional_id,
            ..Default::default()
        };
        let transaction_states =
            sift(&mut self.transactional_ids, |id| rights.need(Describe, TransactionalId, id), refuse);
        Ok(DescribeTransactionsResponse { throttle_time_ms: 0, transaction_states })
    }

    fn finish(response: &mut Self::Response, refused: Self::Response, rights: &Rights<'_>) {
        for transaction in &mut response.transaction_states {
            transaction.topics.retain(|it| rights.may_see_topic(&it.topic));
        }
        response.transaction_states.extend(refused.transaction_states);
    }
}

impl Rule for ListTransactionsRequest {
    fn screen(&mut self, _: &Rights<'_>, _: i16) -> Screened<Self> {
        Ok(ListTransactionsResponse::default())
    }

    fn finish(response: &mut Self::Response, _: Self::Response, rights: &Rights<'_>) {
        response.transaction_states.retain(|it| rights.may(Describe, TransactionalId, &it.transactional_id));
    }
}
