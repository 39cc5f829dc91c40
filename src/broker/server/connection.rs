//! Serves one client connection: reads its requests, passes each to its API handler, and sends the responses.
//!
//! Produce requests overlap, so the next request is read while earlier appends wait to be acknowledged. Any other
//! request is handled only after all earlier responses have been sent, as in Kafka.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::select;

use super::connection_rates::wait_for_address_quota;
use super::handshake::{AcceptedConnection, establish_session};
use super::watchdog::run_watchdog;
use crate::broker::api::{self, FetchState, ProduceState};
use crate::broker::session::{
    ClientSession, CloseReason, Login, MemoryPermit, RequestFrame, ResponseQueue, handle_sasl_token, throttle,
};
use crate::broker::state::{Phase, Shard};
use crate::net::channel::{Inbox, linger};
use crate::protocol::wire::{FetchRequest, ProduceRequest, Request, RequestHeader, ShareFetchRequest};
use crate::runtime::env::{Env, race};

/// The one [`ProduceState`] that all of a shard's connections take turns to use, so that it stays in the CPU's cache. A
/// connection makes a new one if it finds the cell empty, as when another connection's Produce request is suspended.
pub type SharedProduceState<E> = Cell<Option<Box<ProduceState<E>>>>;

/// Serves a connection from its handshake until it closes. Returns `Ok` if the client finished sending or was idle for
/// too long. When the shard stops, it returns `Ok`, or [`CloseReason::Stopping`] if the stop interrupted a wait.
pub async fn run<E: Env>(
    shard: &Shard<E>,
    produce_state: &SharedProduceState<E>,
    accepted: AcceptedConnection<E>,
) -> Result<(), CloseReason> {
    wait_for_address_quota(shard, accepted.address).await?;
    let login_deadline = E::now() + Duration::from_millis(shard.config.settings.handshake_timeout_ms);
    let client = establish_session(shard, accepted, login_deadline).await?;
    let _gauge_guard = client.register_in_gauges(shard);
    let serving = async {
        let mut response_queue = ResponseQueue::new(shard, &client);
        let result = {
            let _share_sessions = shard.shares.close_sessions_on_drop(client.id);
            let mut request_loop = RequestLoop::new(shard, produce_state, &mut response_queue);
            client
                .request_time
                .measure::<E, _>(pin!(request_loop.run()))
                .await
        };
        client.progress.is_waiting_on_broker.set(false);
        // The client still gets the responses to its earlier requests, unless the socket has failed or a response could
        // not be sent in full.
        let has_send_failed = matches!(
            result,
            Err(CloseReason::Network(_) | CloseReason::Storage(_) | CloseReason::Backlog(_))
        );
        if !has_send_failed && response_queue.flush().await.is_ok() {
            response_queue.release_charge();
            Box::pin(linger::<E>(&client.stream)).await;
        }
        client.login.check_no_token_refused().and(result)
    };
    select(pin!(serving), pin!(run_watchdog(shard, &client, login_deadline)))
        .await
        .factor_first()
        .0
}

/// The loop that reads and handles the requests of one connection.
struct RequestLoop<'a, 'q, E: Env> {
    shard: &'a Shard<E>,
    client: &'a ClientSession<E>,
    inbox: Inbox<'a>,
    /// The memory that is reserved for the request being received, if that is a large one.
    request_permit: Option<MemoryPermit<'a>>,
    response_queue: &'q mut ResponseQueue<'a, E>,
    produce_state: &'q SharedProduceState<E>,
    fetch_state: Option<Box<FetchState<E>>>,
    /// The reads that prepare the next fetch, if the request that has just been answered was a fetch of old records.
    read_ahead: api::ReadAhead<E>,
}

impl<'a, 'q, E: Env> RequestLoop<'a, 'q, E> {
    fn new(
        shard: &'a Shard<E>,
        produce_state: &'q SharedProduceState<E>,
        response_queue: &'q mut ResponseQueue<'a, E>,
    ) -> Self {
        let client = response_queue.client;
        Self {
            shard,
            client,
            inbox: Inbox::new(&shard.buffers, max_frame_bytes(shard, client)),
            request_permit: None,
            response_queue,
            produce_state,
            fetch_state: None,
            read_ahead: api::ReadAhead::default(),
        }
    }

    /// Handles requests until the client has finished sending, the shard stops, or the connection must be closed.
    async fn run(&mut self) -> Result<(), CloseReason> {
        loop {
            if let Some(frame_bytes) = self.inbox.frame_bytes_to_reserve() {
                self.reserve_request_memory(frame_bytes).await?;
            }
            if !self.receive().await? {
                return Ok(());
            }
            E::yield_if_needed().await;
            while self.handle_next_request().await? {
                self.request_permit = None;
                if self.response_queue.is_full() || self.client.throttle.is_pending() {
                    Box::pin(self.pause_reading()).await?;
                }
                self.response_queue.release_charge();
                let read_ahead = std::mem::take(&mut self.read_ahead);
                if self.inbox.frame()?.is_some() {
                    E::yield_if_needed().await;
                } else if !read_ahead.is_empty() {
                    Box::pin(read_ahead.run(&self.client.stream)).await;
                }
            }
        }
    }

    /// Waits until the shard has memory for all of a large request, and sends responses meanwhile. Reserving the whole
    /// size at once keeps half-received requests from waiting for each other's memory.
    async fn reserve_request_memory(&mut self, frame_bytes: usize) -> Result<(), CloseReason> {
        let shard = self.shard;
        let mut reservation = pin!(race(
            shard.clients.reserve_request_memory(frame_bytes),
            shard.lifecycle.reached(Phase::Stopping)
        ));
        let reserved = poll_fn(|cx| {
            let _ = self.response_queue.poll_flush(cx)?;
            let share = reservation.as_mut().poll(cx);
            if share.is_pending() {
                self.inbox.shrink();
            }
            share.map(|share| share.ok_or(CloseReason::Stopping))
        });
        let share = reserved.await?;
        self.inbox.has_reserved_memory = true;
        self.request_permit = Some(self.client.progress.hold(share));
        Ok(())
    }

    /// Waits until more bytes have arrived, and sends responses as they become ready meanwhile. Returns `false` if the
    /// client has finished sending or the shard is stopping.
    #[inline]
    async fn receive(&mut self) -> Result<bool, CloseReason> {
        let received_bytes = poll_fn(|cx| {
            let _ = self.response_queue.poll_flush(cx)?;
            if self.shard.lifecycle.is_stopping() {
                return Poll::Ready(Ok(0));
            }
            let is_memory_short = self.shard.clients.are_requests_waiting();
            let filled = if self.response_queue.is_full() {
                Poll::Pending
            } else {
                self.inbox.poll_fill(cx, &self.client.stream, is_memory_short)
            };
            let is_waiting_for_appends = filled.is_pending() && self.response_queue.is_full_of_appends();
            self.client
                .progress
                .is_waiting_on_broker
                .set(is_waiting_for_appends);
            if filled.is_pending() {
                self.inbox.shrink();
            }
            filled.map_err(CloseReason::from)
        })
        .await?;
        self.client.mark_active();
        self.client.progress.record_transfer(received_bytes);
        Ok(received_bytes > 0)
    }

    /// Handles the next request in the inbox. Returns `false` if no whole request has arrived.
    #[inline]
    async fn handle_next_request(&mut self) -> Result<bool, CloseReason> {
        let shard = self.shard;
        let client = self.client;
        let Some(frame) = self.inbox.frame()? else {
            return Ok(false);
        };
        let frame_bytes = frame.len();
        shard.counters.requests.add(1);
        if client.login.needs_authentication::<E>() {
            Box::pin(handle_before_login(shard, frame, self.response_queue)).await?;
            self.inbox.consume(frame_bytes);
            self.inbox.max_frame_bytes = max_frame_bytes(shard, client);
            return Ok(true);
        }

        let header = RequestHeader::decode(frame)?;
        client.begin_request(shard);
        client.find_request_time_quota(shard, frame)?;
        if header.api_key == ProduceRequest::KEY {
            // Produce validates and appends its batches straight from the read buffer.
            let mut state = self.produce_state.take().unwrap_or_default();
            client.progress.is_waiting_on_broker.set(true);
            api::produce(shard, header, frame, &mut state, self.response_queue).await?;
            client.progress.is_waiting_on_broker.set(false);
            self.produce_state.set(Some(state));
            self.inbox.consume(frame_bytes);
        } else {
            // Any other request may wait for long, so it is copied, and the read buffer can go back to the pool.
            client.remember_client_id(frame);
            let frame = RequestFrame::copy(header, frame, &shard.buffers, self.request_permit.take());
            self.inbox.consume(frame_bytes);
            self.inbox.shrink();
            self.handle_in_order(frame).await?;
        }
        Ok(true)
    }

    /// Handles a request other than Produce, after all earlier responses have been sent.
    #[inline]
    async fn handle_in_order(&mut self, frame: RequestFrame<'a>) -> Result<(), CloseReason> {
        let header = frame.header;
        self.client.progress.is_waiting_on_broker.set(false);
        self.response_queue.flush().await?;
        self.client.progress.is_waiting_on_broker.set(true);
        if header.api_key == FetchRequest::KEY {
            let state = self.fetch_state.get_or_insert_default();
            api::fetch(self.shard, frame, state, self.response_queue).await?;
            self.read_ahead = state.take_read_ahead();
            self.fetch_state.take_if(|state| !state.is_small());
        } else if header.api_key == ShareFetchRequest::KEY {
            Box::pin(api::share_fetch(self.shard, frame, self.response_queue)).await?;
        } else {
            api::dispatch(self.shard, frame, self.response_queue).await?;
            self.client.login.check_not_failed()?;
            self.client.stale_metadata.check()?;
        }
        self.client.progress.is_waiting_on_broker.set(false);
        self.client.finish_request(self.shard, header);
        Ok(())
    }

    /// Waits until the client's throttle time is over and the response queue is no longer full.
    async fn pause_reading(&mut self) -> Result<(), CloseReason> {
        self.inbox.shrink();
        throttle(self.shard, self.response_queue).await?;
        poll_fn(|cx| match self.response_queue.poll_flush(cx)? {
            Poll::Pending if self.response_queue.is_full() => {
                self.client
                    .progress
                    .is_waiting_on_broker
                    .set(self.response_queue.is_full_of_appends());
                Poll::Pending
            }
            _ => Poll::Ready(Ok(())),
        })
        .await
    }
}

/// Returns the size limit for the client's frames. A client that has not authenticated has a limit of its own, so that
/// it cannot make the broker hold much memory.
fn max_frame_bytes<E: Env>(shard: &Shard<E>, client: &ClientSession<E>) -> usize {
    let settings = &shard.config.settings;
    if client.identity.get().is_some() {
        settings.max_request_bytes
    } else {
        settings.max_login_bytes
    }
}

/// Handles a frame from a client that has not authenticated, is logging in again, or whose session has expired. Any
/// request other than ApiVersions and the two SASL APIs closes the connection.
async fn handle_before_login<E: Env>(
    shard: &Shard<E>,
    frame: &[u8],
    response_queue: &mut ResponseQueue<'_, E>,
) -> Result<(), CloseReason> {
    let client = response_queue.client;
    response_queue.flush().await?;
    if client.login.expects_bare_token() {
        // A bare token has no field for an error, so the client learns of a failure only from the closed connection.
        if let Ok(token) = handle_sasl_token(shard, client, frame).await {
            response_queue.push_bare_token(&token);
        }
    } else {
        let header = RequestHeader::decode(frame)?;
        if !Login::is_allowed_before_login(header.api_key) {
            let reason = match client.identity.get() {
                Some(_) => "its session has outlasted its token or connections.max.reauth.ms".to_owned(),
                None => format!(
                    "it called API {} before logging in, and this listener needs SASL",
                    header.api_key
                ),
            };
            return Err(CloseReason::Authentication(reason));
        }
        client.begin_request(shard);
        client.remember_client_id(frame);
        api::dispatch(
            shard,
            RequestFrame::copy(header, frame, &shard.buffers, None),
            response_queue,
        )
        .await?;
        client.finish_request(shard, header);
    }
    client.login.check_not_failed()
}
