//! Relays between the nodes of a cluster, so that a test can cut them apart while clients still reach them all.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkState {
    #[default]
    Whole,
    /// Nothing passes and nobody is told, as behind a broken switch.
    Silent,
    /// Connections end and new ones are refused, as if the process at the other end had died.
    Refusing,
}

#[derive(Default)]
struct Shared {
    state: Mutex<LinkState>,
    changed: Condvar,
    streams: Mutex<Vec<TcpStream>>,
}

/// Carries the connections that one node opens to another.
pub struct Link {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

impl Link {
    pub fn to(target: String) -> Self {
        let listener = TcpListener::bind("127.0.2.1:0").unwrap();
        let link = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = link.shared.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                if *shared.state.lock().unwrap() == LinkState::Refusing {
                    return;
                }
                let Ok(far) = TcpStream::connect(&target) else { continue };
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

    /// A link that refuses does so for good.
    pub fn set(&self, state: LinkState) {
        *self.shared.state.lock().unwrap() = state;
        self.shared.changed.notify_all();
        if state == LinkState::Refusing {
            // This wakes the listener's thread, which then closes the port.
            let _ = TcpStream::connect(self.address);
            self.shared.streams.lock().unwrap().drain(..).for_each(|it| _ = it.shutdown(Shutdown::Both));
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.set(LinkState::Refusing);
    }
}

impl Shared {
    fn relay(&self, mut from: TcpStream, mut to: TcpStream) {
        let _ = to.set_nodelay(true);
        let mut bytes = vec![0; 64 << 10];
        loop {
            let len = from.read(&mut bytes).unwrap_or(0);
            drop(self.changed.wait_while(self.state.lock().unwrap(), |state| *state == LinkState::Silent));
            if len == 0 || to.write_all(&bytes[..len]).is_err() {
                let _ = to.shutdown(Shutdown::Both);
                return;
            }
        }
    }
}
