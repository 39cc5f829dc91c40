//! Reports the node's state to a service manager, by the protocol of systemd's `Type=notify`.

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

pub const STARTING: &str = "STATUS=Recovering logs, and waiting for any peers";
pub const READY: &str = "READY=1\nSTATUS=Serving";
pub const STOPPING: &str = "STOPPING=1\nSTATUS=Handing over and syncing";

/// The longest wait for a send. A service manager that does not read its socket must not keep the node from serving or
/// stopping.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);

/// Sends `state` to the socket named by `NOTIFY_SOCKET`, if that variable is set. A failure is only logged.
pub fn report_state(state: &str) {
    if let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty())
        && let Err(error) = send(&name, state)
    {
        tracing::warn!("cannot notify the service manager at {}: {error}", name.display());
    }
}

fn send(name: &OsStr, state: &str) -> io::Result<()> {
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(name),
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(SEND_TIMEOUT))?;
    socket.send_to_addr(state.as_bytes(), &address?).map(drop)
}
