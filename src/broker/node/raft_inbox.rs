//! The queue of quorum messages that wait for the Raft loop.

use std::cell::RefCell;
use std::collections::VecDeque;

use super::messages::QuorumMessage;
use crate::protocol::ids::RaftId;
use crate::runtime::env::Signal;

/// The queue length from which the cluster port drops the messages that their sender will repeat.
const MAX_QUEUED_MESSAGES: usize = 256;
/// The queue length from which the cluster port stops reading a connection that brings a controller request.
const MAX_QUEUED_WITH_REQUESTS: usize = 2 * MAX_QUEUED_MESSAGES;

pub struct ReceivedMessage {
    /// The Raft id of the sender.
    pub from: RaftId,
    pub message: QuorumMessage,
}

#[derive(Default)]
pub struct RaftInbox {
    messages: RefCell<VecDeque<ReceivedMessage>>,
    /// Notified when a message is added, when the Raft loop has emptied the queue, and when the service stops.
    pub changed: Signal,
}

impl RaftInbox {
    pub fn push(&self, from: RaftId, message: QuorumMessage) {
        self.messages
            .borrow_mut()
            .push_back(ReceivedMessage { from, message });
        self.changed.notify();
    }

    pub fn take_all(&self) -> VecDeque<ReceivedMessage> {
        self.messages.take()
    }

    pub fn is_empty(&self) -> bool {
        self.messages.borrow().is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.messages.borrow().len() >= MAX_QUEUED_MESSAGES
    }

    /// Waits until a controller request may be added. Such a request is never dropped, because its sender would wait
    /// for the response until it times out.
    pub async fn wait_for_request_space(&self) {
        self.changed
            .until(|| self.messages.borrow().len() < MAX_QUEUED_WITH_REQUESTS)
            .await;
    }
}
