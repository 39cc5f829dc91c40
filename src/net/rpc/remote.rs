//! Carries requests between nodes, over shard-to-shard connections that stay open while they are in use.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::{MAX_CONCURRENT_REQUESTS, Request, Service, TIMEOUT};
use crate::net::channel::Channel;
use crate::net::internode::{Link, PeerError};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{DecodeError, Reader, Wire, Writer, encode_message};
use crate::runtime::env::{BufferPool, Env, Runtime, Signal, race};

/// The client closes an unused connection after this time, and the server after twice as long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The largest request or response. It is enough for a transaction that spans the largest possible number of
/// partitions.
const MAX_FRAME_BYTES: usize = 64 << 20;

/// A request or a response on a connection. A response has the id of its request, since it may overtake others.
#[derive(Debug, Default, PartialEq)]
pub struct RpcFrame<T> {
    pub id: u64,
    pub body: T,
}

/// This is the encoding that `structs!` would generate. It is written out because that macro cannot declare a generic
/// type.
impl<T: Wire> Wire for RpcFrame<T> {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<(), DecodeError> {
        self.id.read(from)?;
        self.body.read(from)?;
        from.tagged_fields(|_, _| Ok(()))
    }

    fn write(&self, to: &mut Writer<'_>) {
        self.id.write(to);
        self.body.write(to);
        // Messages between nodes are always flexible, so they end with their number of tagged fields.
        to.varint(0);
    }
}

/// Opens the connections of an [`RpcClient`](super::RpcClient).
pub trait Connector: 'static {
    type Env: Env;

    /// Connects to a broker of another node, which then runs [`serve_connection`].
    async fn connect(&self, broker: BrokerId) -> Result<Channel<Self::Env>, PeerError>;
    fn buffers(&self) -> &BufferPool;
    /// Returns when all connections should be closed, because their owner is stopping.
    async fn stopping(&self);
}

/// Identifies one connection. A client has up to two for each broker: one for [bulk](Request::is_bulk) requests, and
/// one for all others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Route {
    broker: BrokerId,
    is_bulk: bool,
}

/// The state that the callers share with the task that runs their connection.
#[derive(Default)]
struct RpcConnection<R> {
    /// The encoded requests that wait to be sent. The buffer has no limit of its own, because each request belongs to
    /// one client request or one transaction, and the numbers of those are bounded.
    unsent: RefCell<Vec<u8>>,
    pending: RefCell<BTreeMap<u64, Rc<PendingCall<R>>>>,
    last_id: Cell<u64>,
    should_close: Cell<bool>,
    /// Is notified when there is more to send, and when the connection should close.
    changed: Signal,
}

#[derive(Default)]
struct PendingCall<R> {
    response: Cell<Option<R>>,
    is_done: Cell<bool>,
    done: Signal,
}

impl<R> PendingCall<R> {
    fn finish(&self, response: Option<R>) {
        self.response.set(response);
        self.is_done.set(true);
        self.done.notify();
    }
}

type Connections<R> = RefCell<BTreeMap<Route, Rc<RpcConnection<R>>>>;

pub(super) struct RemoteClient<Q: Request, C> {
    connector: Rc<C>,
    connections: Rc<Connections<Q::Response>>,
}

impl<Q: Request, C: Connector> RemoteClient<Q, C> {
    pub fn new(connector: Rc<C>) -> Self {
        Self {
            connector,
            connections: Rc::default(),
        }
    }

    /// Sends a request, connecting first if necessary. Returns `None` after a timeout or a failure of the connection.
    pub async fn send(&self, broker: BrokerId, request: Q) -> Option<Q::Response> {
        let route = Route {
            broker,
            is_bulk: request.is_bulk(),
        };
        let connection = self
            .connections
            .borrow_mut()
            .entry(route)
            .or_insert_with(|| self.open(route))
            .clone();
        connection.last_id.update(|id| id + 1);
        let id = connection.last_id.get();
        let call = Rc::<PendingCall<Q::Response>>::default();
        connection.pending.borrow_mut().insert(id, call.clone());
        encode_message(
            &RpcFrame { id, body: request },
            &mut connection.unsent.borrow_mut(),
            &mut Vec::new(),
        );
        connection.changed.notify();
        if race(call.done.until(|| call.is_done.get()), C::Env::sleep(TIMEOUT))
            .await
            .is_none()
        {
            // The peer may have vanished without closing the connection, so close it and let the next request open a
            // new one. The connection's other pending calls fail too.
            connection.should_close.set(true);
            connection.changed.notify();
        }
        call.response.take()
    }

    /// Spawns the task of a new connection. When the connection ends, the task fails the calls that are still pending.
    fn open(&self, route: Route) -> Rc<RpcConnection<Q::Response>> {
        let handle = Rc::<RpcConnection<Q::Response>>::default();
        let connection = handle.clone();
        let connector = self.connector.clone();
        let connections = self.connections.clone();
        C::Env::spawn(async move {
            let closing = race(
                connection.changed.until(|| connection.should_close.get()),
                connector.stopping(),
            );
            race(connection.run(&*connector, route.broker), closing).await;
            connections.borrow_mut().remove(&route);
            connection
                .pending
                .take()
                .into_values()
                .for_each(|call| call.finish(None));
        });
        handle
    }
}

impl<R: Wire> RpcConnection<R> {
    /// Connects, and then sends requests and delivers responses until the connection fails or is idle.
    async fn run<C: Connector>(&self, connector: &C, broker: BrokerId) -> Result<(), PeerError> {
        let channel = connector.connect(broker).await?;
        let mut link = Link::new(&channel, connector.buffers(), MAX_FRAME_BYTES);
        loop {
            // `unsent` needs no waker of its own. `RemoteClient::open` races this future against a wait on `changed`,
            // which each new request notifies, so the task wakes and polls `input` again.
            let input = poll_fn(|cx| link.poll_sending_from(cx, &self.unsent));
            match race(input, C::Env::sleep(IDLE_TIMEOUT)).await {
                Some(result) => result?,
                None if self.pending.borrow().is_empty() => return Ok(()),
                None => {}
            }
            while let Some((RpcFrame { id, body }, _)) = link.next_message::<RpcFrame<R>>()? {
                if let Some(call) = self.pending.borrow_mut().remove(&id) {
                    call.finish(Some(body));
                }
            }
            C::Env::yield_if_needed().await;
        }
    }
}

/// Answers the requests that arrive on a connection from another node, many at a time.
pub async fn serve_connection<E: Env, S: Service>(
    service: &S,
    channel: &Channel<E>,
    buffers: &BufferPool,
) -> Result<(), PeerError> {
    let mut link = Link::new(channel, buffers, MAX_FRAME_BYTES);
    let mut running = FuturesUnordered::new();
    loop {
        while running.len() < MAX_CONCURRENT_REQUESTS
            && let Some((RpcFrame { id, body }, _)) = link.next_message::<RpcFrame<S::Request>>()?
        {
            running.push(async move {
                RpcFrame {
                    id,
                    body: service.handle(body).await,
                }
            });
        }
        let progress = poll_fn(|cx| {
            let was_full = running.len() >= MAX_CONCURRENT_REQUESTS;
            while let Poll::Ready(Some(response)) = running.poll_next_unpin(cx) {
                link.queue(&response);
            }
            match link.poll_flush(cx)? {
                // Read nothing more from a peer that does not take its responses, or they would pile up.
                Poll::Pending => Poll::Pending,
                Poll::Ready(()) if running.len() >= MAX_CONCURRENT_REQUESTS => Poll::Pending,
                Poll::Ready(()) if was_full => Poll::Ready(Ok(())),
                Poll::Ready(()) => link.poll_input(cx),
            }
        });
        race(progress, E::sleep(2 * IDLE_TIMEOUT))
            .await
            .ok_or_else(PeerError::timed_out)??;
        E::yield_if_needed().await;
    }
}
