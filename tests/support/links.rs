//! TCP relays between the nodes of a cluster, so that a test can disconnect nodes while clients still reach them all.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkState {
    #[default]
    Connected,
    /// No bytes pass and connections stay open, as behind a broken switch.
    Silent,
    /// Connections are closed and new ones are refused, as if the process at the other end had died.
    Refusing,
}

#[derive(Default)]
struct Shared {
    state: Mutex<LinkState>,
    changed: Condvar,
    streams: Mutex<Vec<TcpStream>>,
}

/// A relay for the connections that one node opens to another.
pub struct Link {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

impl Link {
    /// Starts a relay that forwards each connection to `target`.
    pub fn to(target: String) -> Self {
        let listener = TcpListener::bind("127.0.2.1:0").unwrap();
        let link = Self {
            address: listener.local_addr().unwrap(),
            shared: Arc::default(),
        };
        let shared = link.shared.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                if *shared.state.lock().unwrap() == LinkState::Refusing {
                    return;
                }
                let Ok(far) = TcpStream::connect(&target) else {
                    continue;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let from = from.try_clone().unwrap();
                    let to = to.try_clone().unwrap();
                    let shared = shared.clone();
                    thread::spawn(move || shared.relay(from, to));
                }
                shared.streams.lock().unwrap().extend([near, far]);
            }
        });
        link
    }

    /// Changes the link's state. [`LinkState::Refusing`] is permanent, because it closes the relay's port.
    pub fn set(&self, state: LinkState) {
        *self.shared.state.lock().unwrap() = state;
        self.shared.changed.notify_all();
        if state == LinkState::Refusing {
            // This wakes the listener's thread, which then closes the port.
            let _ = TcpStream::connect(self.address);
            self.shared
                .streams
                .lock()
                .unwrap()
                .drain(..)
                .for_each(|stream| _ = stream.shutdown(Shutdown::Both));
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.set(LinkState::Refusing);
    }
}

impl Shared {
    /// Copies bytes in one direction until the connection ends, and holds them back while the link is silent.
    fn relay(&self, mut from: TcpStream, mut to: TcpStream) {
        let _ = to.set_nodelay(true);
        let mut bytes = vec![0; 64 << 10];
        loop {
            let len = from.read(&mut bytes).unwrap_or(0);
            drop(
                self.changed
                    .wait_while(self.state.lock().unwrap(), |state| *state == LinkState::Silent),
            );
            if len == 0 || to.write_all(&bytes[..len]).is_err() {
                let _ = to.shutdown(Shutdown::Both);
                return;
            }
        }
    }
}
