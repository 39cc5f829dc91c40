//! Gives the dashboard's doctor the batches that it samples. They come by shard requests, as the dashboard's records do,
//! because fetches would show in the charts as consumers' traffic.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::collector::MetricsCollector;
use super::rights::Rights;
use crate::broker::rpc::ReadBatchesRequest;
use crate::client::{self, ClientError};
use crate::metadata::{Image, ProtocolVersion};
use crate::net::rpc;
use crate::protocol::ids::PartitionIndex;
use crate::protocol::wire::ErrorCode;
use crate::security::acl::{Operation, ResourceType};
use crate::tools::doctor::{BatchQuery, BatchSource};

/// The queries of doctor's threads, which wait for the HTTP thread to answer them.
pub struct Queries(mpsc::Receiver<(BatchQuery, oneshot::Sender<client::Result<Bytes>>)>);

/// Returns a source for doctor, and the queries that it will get. Once those are dropped, every read fails.
pub fn channel() -> (BatchSource, Queries) {
    let (sender, receiver) = mpsc::channel(1);
    let source = move |query: BatchQuery| {
        let (reply_to, reply) = oneshot::channel();
        drop(sender.blocking_send((query.clone(), reply_to)));
        (reply.blocking_recv()).unwrap_or_else(|_| Err(refusal(&query, ErrorCode::REQUEST_TIMED_OUT, None)))
    };
    (Arc::new(source), Queries(receiver))
}

impl Queries {
    /// Answers the queries for the topics that the viewer may read, and refuses the others.
    pub async fn answer(mut self, collector: Rc<MetricsCollector>, image: Arc<Image>, rights: Rights) {
        let (collector, image, rights) = (&*collector, &*image, &rights);
        stream::poll_fn(|cx| self.0.poll_recv(cx))
            .for_each_concurrent(None, |(query, reply_to)| async move {
                drop(reply_to.send(read(collector, image, rights, &query).await));
            })
            .await;
    }
}

async fn read(
    collector: &MetricsCollector,
    image: &Image,
    rights: &Rights,
    query: &BatchQuery,
) -> client::Result<Bytes> {
    if !rights.allows(image, Operation::Read, ResourceType::Topic, &query.name.topic) {
        let reason = "the ACLs do not allow it to this user";
        return Err(refusal(
            query,
            ErrorCode::TOPIC_AUTHORIZATION_FAILED,
            Some(reason),
        ));
    }
    if image.protocol_version < ProtocolVersion::BROWSING {
        let reason = "not every node has been upgraded yet";
        return Err(refusal(query, ErrorCode::UNSUPPORTED_VERSION, Some(reason)));
    }
    let request = ReadBatchesRequest {
        topic_id: query.topic_id,
        index: PartitionIndex(query.name.partition),
        offset: query.from,
        end: query.end,
        max_bytes: query.max_bytes,
        ..Default::default()
    };
    let reply = collector.send(Instant::now() + rpc::TIMEOUT, query.leader, request);
    let mut reply = (reply.await).ok_or_else(|| refusal(query, ErrorCode::REQUEST_TIMED_OUT, None))?;
    match reply.batches.pop().ok_or(reply.error_code) {
        Ok(read) if read.offset == query.from => Ok(read.bytes),
        Ok(_) | Err(ErrorCode::OFFSET_OUT_OF_RANGE) => Ok(Bytes::new()),
        Err(code) => Err(refusal(query, code, None)),
    }
}

fn refusal(query: &BatchQuery, code: ErrorCode, reason: Option<&str>) -> ClientError {
    ClientError::Refused {
        action: format!("read {}", query.name),
        code,
        reason: reason.map(str::to_owned),
    }
}
