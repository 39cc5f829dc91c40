//! The ACLs that the APIs for producer ids and transactions need.

use super::{Authorize, Filtered, authorize_whole_request, remove_denied};
use crate::broker::api::txn_offset_commit;
use crate::broker::session::Authorizer;
use crate::metadata::INTERNAL_TOPICS;
use crate::protocol::wire::*;
use crate::security::acl::Operation::*;
use crate::security::acl::ResourceType::{Group, Topic, TransactionalId};

authorize_whole_request!(
    EndTxnRequest: |authorizer, request| authorizer.authorize(Write, TransactionalId, &request.transactional_id)
);
authorize_whole_request!(AddOffsetsToTxnRequest: |authorizer, request| {
    authorizer
        .authorize(Write, TransactionalId, &request.transactional_id)
        .and_then(|()| authorizer.authorize(Read, Group, &request.group_id))
});
authorize_whole_request!(InitProducerIdRequest: |authorizer, request| match &request.transactional_id {
    Some(id) => authorizer.authorize(Write, TransactionalId, id),
    None if authorizer.may_write_some_topic() => Ok(()),
    None => authorizer.authorize_on_cluster(IdempotentWrite),
});

impl Authorize for AddPartitionsToTxnRequest {
    /// Denies the whole request if any topic is denied, because either all the partitions are added or none.
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        let request_verdict =
            authorizer.authorize(Write, TransactionalId, &self.v3_and_below_transactional_id);
        let check = |topic: &TopicToAdd| {
            request_verdict?;
            if INTERNAL_TOPICS.contains(&topic.name.as_str()) {
                return Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED);
            }
            authorizer.authorize(Write, Topic, &topic.name)
        };
        let verdicts: Vec<_> = self.v3_and_below_topics.iter().map(check).collect();
        if request_verdict.is_ok() && verdicts.iter().all(Result::is_ok) {
            return Ok(AddPartitionsToTxnResponse::default());
        }
        let results = self
            .v3_and_below_topics
            .drain(..)
            .zip(verdicts)
            .map(|(topic, verdict)| {
                let partition_error_code = verdict.err().unwrap_or(ErrorCode::OPERATION_NOT_ATTEMPTED);
                let deny = |partition_index| AddedPartition {
                    partition_index,
                    partition_error_code,
                };
                AddedTopic {
                    name: topic.name,
                    results_by_partition: topic.partitions.into_iter().map(deny).collect(),
                }
            });
        Err(AddPartitionsToTxnResponse {
            throttle_time_ms: 0,
            results_by_topic_v3_and_below: results.collect(),
        })
    }
}

impl Authorize for TxnOffsetCommitRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, version: i16) -> Filtered<Self> {
        let request_verdict = authorizer
            .authorize(Write, TransactionalId, &self.transactional_id)
            .and_then(|()| authorizer.authorize(Read, Group, &self.group_id));
        let by_id = version >= txn_offset_commit::FIRST_WITH_TOPIC_IDS;
        let check = |topic: &TxnCommitTopic| {
            request_verdict.and_then(|()| {
                authorizer.authorize_on_topic(Read, &topic.name, by_id.then_some(topic.topic_id))
            })
        };
        let deny = |topic: TxnCommitTopic, error_code| {
            let partitions = topic.partitions.iter().map(|partition| PartitionOutcome {
                partition_index: partition.partition_index,
                error_code,
            });
            TxnCommittedTopic {
                partitions: partitions.collect(),
                name: topic.name,
                topic_id: topic.topic_id,
            }
        };
        let denied = TxnOffsetCommitResponse {
            throttle_time_ms: 0,
            topics: remove_denied(&mut self.topics, check, deny),
        };
        if self.topics.is_empty() {
            Err(denied)
        } else {
            Ok(denied)
        }
    }

    fn filter_response(
        response: &mut TxnOffsetCommitResponse,
        denied: TxnOffsetCommitResponse,
        _: &Authorizer<'_>,
    ) {
        response.topics.extend(denied.topics);
    }
}

impl Authorize for DescribeTransactionsRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        let deny = |transactional_id, error_code| DescribedTransaction {
            error_code,
            transactional_id,
            ..Default::default()
        };
        let transaction_states = remove_denied(
            &mut self.transactional_ids,
            |id| authorizer.authorize(Describe, TransactionalId, id),
            deny,
        );
        Ok(DescribeTransactionsResponse {
            throttle_time_ms: 0,
            transaction_states,
        })
    }

    /// Hides each transaction's topics that the client may not describe, and adds the denied transactional ids.
    fn filter_response(response: &mut Self::Response, denied: Self::Response, authorizer: &Authorizer<'_>) {
        for transaction in &mut response.transaction_states {
            transaction
                .topics
                .retain(|topic| authorizer.may_describe_topic(&topic.topic));
        }
        response.transaction_states.extend(denied.transaction_states);
    }
}

impl Authorize for ListTransactionsRequest {
    fn filter_request(&mut self, _: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        Ok(ListTransactionsResponse::default())
    }

    fn filter_response(response: &mut Self::Response, _: Self::Response, authorizer: &Authorizer<'_>) {
        response.transaction_states.retain(|transaction| {
            authorizer.is_allowed(Describe, TransactionalId, &transaction.transactional_id)
        });
    }
}
