//! Carries calls between the threads of one node. Nothing is encoded, so any types can be used.

use crate::runtime::env::{Runtime, TaskLimit};

/// The place for the one reply to a request.
pub struct ReplyTo<R>(flume::Sender<R>);

/// Returns the place for a reply, and a future that gives the reply, or `None` if the place is dropped unused.
pub fn reply_channel<R>() -> (ReplyTo<R>, impl Future<Output = Option<R>>) {
    let (sender, receiver) = flume::bounded(1);
    (ReplyTo(sender), async move { receiver.recv_async().await.ok() })
}

impl<R> ReplyTo<R> {
    /// Delivers the reply, or drops it if the caller has stopped waiting.
    pub fn send(self, reply: R) {
        let _ = self.0.try_send(reply);
    }

    /// Returns whether the caller has stopped waiting.
    pub fn is_abandoned(&self) -> bool {
        self.0.is_disconnected()
    }
}

struct LocalCall<Q, R> {
    request: Q,
    reply_to: ReplyTo<R>,
}

/// Sends requests of type `Q` to another thread, which answers with replies of type `R`.
pub struct LocalClient<Q, R>(flume::Sender<LocalCall<Q, R>>);

/// The receiving end of some [`LocalClient`]s.
pub struct LocalServer<Q, R>(flume::Receiver<LocalCall<Q, R>>);

/// Makes a channel in which `capacity` requests can wait. Further callers wait until there is space.
pub fn local_channel<Q, R>(capacity: usize) -> (LocalClient<Q, R>, LocalServer<Q, R>) {
    let (sender, receiver) = flume::bounded(capacity);
    (LocalClient(sender), LocalServer(receiver))
}

impl<Q, R> Clone for LocalClient<Q, R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Q: 'static, R: 'static> LocalClient<Q, R> {
    /// Sends a request and waits for its reply, with no timeout. Returns `None` if the server drops the request.
    ///
    /// The client is dropped as soon as the request is queued. [`LocalServer::serve`] ends when no client is left, so a
    /// call that waits for its reply does not keep the server running.
    pub async fn call<E: Runtime>(self, request: Q) -> Option<R> {
        let (reply_to, reply) = reply_channel();
        E::await_other_thread(async {
            self.0
                .into_send_async(LocalCall { request, reply_to })
                .await
                .ok()?;
            reply.await
        })
        .await
    }
}

impl<Q, R: 'static> LocalServer<Q, R> {
    /// Runs `handle` for each request in a task of its own, until every client has been dropped. While `tasks` is
    /// full, requests wait in the channel.
    pub async fn serve<E: Runtime, const MAX: usize, F: Future<Output = Option<R>> + 'static>(
        self,
        tasks: TaskLimit<MAX>,
        handle: impl Fn(Q) -> F,
    ) {
        while let Ok(LocalCall { request, reply_to }) = E::await_other_thread(self.0.recv_async()).await {
            let handling = handle(request);
            tasks.spawn::<E>(async move || {
                if let Some(reply) = handling.await {
                    reply_to.send(reply);
                }
            });
            tasks.until_not_full().await;
        }
    }
}
