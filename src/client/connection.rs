//! A blocking connection to one broker. It negotiates API versions, logs in, and sends one request at a time.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::login::missing_login;
use super::{ClientError, Login, Result, Stream, check, tls};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{
    ApiVersion, ApiVersionsRequest, ApiVersionsResponse, ErrorCode, Request, SaslHandshakeRequest,
    decode_response, encode_request,
};
use crate::security::validity::Validity;

/// The largest response that the client accepts.
pub const MAX_RESPONSE_BYTES: usize = 256 << 20;
/// The first version of ApiVersions that names the client's software. Every broker since Kafka 2.4 supports
/// it.
const API_VERSIONS_VERSION: i16 = 3;
/// The first byte of a TLS alert record, which is how a TLS server answers a plaintext request. The second byte is the
/// major version of TLS's record layer, which is always 3.
const TLS_ALERT: u8 = 21;
const ENABLE_TLS_HINT: &str = "pass --tls or --tls-ca, or set security.protocol";

/// The settings that all of a client's connections share.
#[derive(Clone, Debug)]
pub struct Options {
    pub client_id: String,
    pub connect_timeout: Duration,
    /// The timeout of each read from and each write to the socket.
    pub request_timeout: Duration,
    /// The time limit of each series of retries, such as a wait for a leader.
    pub retry_timeout: Duration,
    /// The TLS configuration, built from [`super::TlsSettings`], or `None` for plaintext.
    pub tls: Option<Arc<rustls::ClientConfig>>,
    /// Whether `tls` accepts a certificate that is for another host name.
    pub ignores_host_name: bool,
    /// The SASL credentials, if the client logs in.
    pub login: Option<Login>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            client_id: "raudal".to_owned(),
            connect_timeout: Duration::from_secs(5),
            request_timeout: Duration::from_secs(30),
            retry_timeout: Duration::from_secs(30),
            tls: None,
            ignores_host_name: false,
            login: None,
        }
    }
}

/// A connection to one broker, with at most one request in flight.
pub struct Connection {
    stream: Stream,
    address: String,
    options: Options,
    /// The API versions that the broker supports. The list is empty until ApiVersions has been answered.
    versions: Vec<ApiVersion>,
    /// The correlation id of the latest request.
    correlation_id: i32,
    /// The latest response, without its size prefix.
    frame: Vec<u8>,
    broken: bool,
    /// Whether the broker has answered any request other than ApiVersions, which it answers even before a
    /// login.
    is_past_api_versions: bool,
    /// When the next SASL login is due.
    next_login: Option<Instant>,
    throttled_until: Option<Instant>,
}

impl Connection {
    /// Connects to `HOST:PORT`, learns which versions the broker speaks, and logs in.
    pub fn open(address: &str, options: &Options) -> Result<Self> {
        let mut connection = Self {
            stream: connect(address, options)?,
            address: address.to_owned(),
            options: options.clone(),
            versions: Vec::new(),
            correlation_id: 0,
            frame: Vec::new(),
            broken: false,
            is_past_api_versions: false,
            next_login: options.login.as_ref().map(|_| Instant::now()),
            throttled_until: None,
        };
        connection.negotiate()?;
        connection.renew_login()?;
        Ok(connection)
    }

    /// Logs in if a login is due. If the broker limits the session's lifetime, the next login is due after
    /// three quarters of it.
    fn renew_login(&mut self) -> Result<()> {
        if self.next_login.take_if(|due| *due <= Instant::now()).is_some()
            && let Some(login) = self.options.login.clone()
        {
            let lifetime = self.log_in(&login).inspect_err(|_| self.broken = true)?;
            self.next_login = lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime / 4 * 3));
        }
        Ok(())
    }

    /// Records a response's `throttle_time_ms`. The broker reads nothing from the connection for that long,
    /// so the client sleeps before its next request. Otherwise the wait would count against that request's
    /// timeout.
    pub fn throttle(&mut self, time_ms: i32) {
        let time = Duration::from_millis(time_ms.max(0) as u64);
        self.throttled_until = Some(Instant::now() + time);
    }

    /// Returns how much of the throttle time is left.
    pub fn throttled_for(&self) -> Duration {
        self.throttled_until.map_or(Duration::ZERO, |until| {
            until.saturating_duration_since(Instant::now())
        })
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Returns whether the broker runs on the same host as this client.
    pub fn is_on_this_host(&self) -> bool {
        let socket = self.stream.socket();
        let addresses = socket.local_addr().ok().zip(socket.peer_addr().ok());
        addresses.is_some_and(|(local, peer)| peer.ip().is_loopback() || peer.ip() == local.ip())
    }

    /// Returns the validity period of the broker's certificate, if the connection uses TLS.
    pub fn certificate_validity(&self) -> Option<Validity> {
        self.stream.certificate_validity()
    }

    /// Returns whether the connection cannot be used again. Either the broker has closed it, as it does after
    /// `connections.max.idle.ms`, or a call has failed halfway, so that requests and responses may no longer pair up.
    pub fn is_broken(&self) -> bool {
        self.broken || self.stream.is_closed_by_peer()
    }

    /// Returns the highest version of `R` that both the client and the broker support.
    pub fn version<R: Request>(&self) -> Result<i16> {
        let unsupported = || self.protocol_error(format!("speaks no version of {} that we do", R::NAME));
        let api = self
            .versions
            .iter()
            .find(|api| api.api_key == R::KEY)
            .ok_or_else(unsupported)?;
        let lowest = api.min_version.max(*R::VERSIONS.start());
        let highest = api.max_version.min(*R::VERSIONS.end());
        if lowest <= highest {
            Ok(highest)
        } else {
            Err(unsupported())
        }
    }

    /// Sends `request` at the highest common version and waits for its response.
    pub fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        self.call_with_records(request, &[])
    }

    /// Works like [`Self::call`], but uses no version above `highest`.
    pub fn call_up_to<R: Request>(&mut self, request: &R, highest: i16) -> Result<R::Response> {
        self.call_at(request, self.version::<R>()?.min(highest), &[])
    }

    /// Works like [`Self::call`] for a request that carries record sets. The encoder leaves a hole for each
    /// record set, and `records` fills the holes in order.
    pub fn call_with_records<R: Request>(&mut self, request: &R, records: &[&[u8]]) -> Result<R::Response> {
        self.call_at(request, self.version::<R>()?, records)
    }

    /// Works like [`Self::call_with_records`], at the given version.
    pub fn call_at<R: Request>(
        &mut self,
        request: &R,
        version: i16,
        records: &[&[u8]],
    ) -> Result<R::Response> {
        self.prepare_to_send()?;
        self.send_at(request, version, records)?;
        self.receive(R::NAME)?;
        self.is_past_api_versions |= R::KEY != ApiVersionsRequest::KEY;
        self.decode::<R>(version)
    }

    /// Sleeps until any throttle has ended, and logs in again if that is due.
    fn prepare_to_send(&mut self) -> Result<()> {
        std::thread::sleep(self.throttled_for());
        if self.versions.is_empty() {
            Ok(())
        } else {
            self.renew_login()
        }
    }

    /// Returns the bytes of the latest response. Its [`crate::protocol::wire::Records`] are ranges within
    /// them.
    pub fn frame(&self) -> &[u8] {
        &self.frame
    }

    /// Gives up the connection's stream, for a caller that does its own framing from here on.
    pub fn into_stream(self) -> Stream {
        self.stream
    }

    /// Fails unless this connection leads to `broker` of the cluster `cluster_id`. A broker that lacks version 5 of
    /// ApiVersions cannot tell, and passes.
    pub fn check_identity(&mut self, cluster_id: &str, broker: BrokerId) -> Result<()> {
        let request = ApiVersionsRequest {
            cluster_id: Some(cluster_id.to_owned()),
            node_id: broker,
            ..api_versions_request()
        };
        match self.call(&request)?.error_code {
            ErrorCode::REBOOTSTRAP_REQUIRED => {
                Err(self.protocol_error(format!("leads to another broker than {broker} of this cluster")))
            }
            code => check(code, None, || format!("ask {} which broker it is", self.address)),
        }
    }

    /// Asks the broker which API versions it supports.
    fn negotiate(&mut self) -> Result<()> {
        let request = api_versions_request();
        self.send_at(&request, API_VERSIONS_VERSION, &[])?;
        self.receive(ApiVersionsRequest::NAME)?;
        // A broker that does not support this version of ApiVersions answers in the format of version 0. The
        // error code follows the four bytes of the correlation id.
        let too_new = self.frame.get(4..6) == Some(&ErrorCode::UNSUPPORTED_VERSION.0.to_be_bytes()[..]);
        let response: ApiVersionsResponse = if too_new {
            self.broken = false;
            self.call_at(&request, 0, &[])?
        } else {
            self.decode::<ApiVersionsRequest>(API_VERSIONS_VERSION)?
        };
        check(response.error_code, None, || {
            format!("ask {} for its versions", self.address)
        })?;
        self.versions = response.api_keys;
        Ok(())
    }

    /// Encodes and writes one request, without reading its response.
    fn send_at<R: Request>(&mut self, request: &R, version: i16, records: &[&[u8]]) -> Result<()> {
        if self.broken {
            return Err(self.protocol_error("was lost by an earlier request".to_owned()));
        }
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let mut encoded = Vec::new();
        let mut holes = Vec::new();
        encode_request(
            request,
            version,
            self.correlation_id,
            &self.options.client_id,
            &mut encoded,
            &mut holes,
        );
        let frame = fill_holes(&encoded, &holes, records);
        let sent = self.stream.write_all(&frame).and_then(|()| self.stream.flush());
        self.broken = sent.is_err();
        sent.map_err(|cause| {
            let cause = self.pending_tls_alert(&cause).unwrap_or(cause);
            self.io_error(R::NAME, cause)
        })
    }

    /// Returns the TLS alert that the broker sent before it closed the connection, if there is one. In TLS 1.3
    /// a server rejects a client's certificate after the handshake, so the client first sees a failed write.
    fn pending_tls_alert(&mut self, write_error: &io::Error) -> Option<io::Error> {
        if !is_hang_up(write_error) {
            return None;
        }
        let read_error = self.stream.read(&mut [0]).err()?;
        tls::explain_failure(&read_error).is_some().then_some(read_error)
    }

    /// Reads one response into `self.frame`. The connection counts as broken until that response is decoded.
    fn receive(&mut self, api: &'static str) -> Result<()> {
        self.broken = true;
        let mut prefix = [0; 4];
        self.stream
            .read_exact(&mut prefix)
            .map_err(|cause| self.io_error(api, cause))?;
        if matches!(prefix, [TLS_ALERT, 3, ..]) {
            return Err(self.security_error(format!("speaks TLS on this port; {ENABLE_TLS_HINT}")));
        }
        let size_bytes = u32::from_be_bytes(prefix) as usize;
        if size_bytes > MAX_RESPONSE_BYTES {
            let problem =
                format!("announced a response of {size_bytes} bytes: is it a plain-text Kafka port?");
            return Err(self.protocol_error(problem));
        }
        // The buffer grows only as bytes arrive, so a false size prefix cannot cause a large allocation.
        self.frame.clear();
        match (&mut self.stream)
            .take(size_bytes as u64)
            .read_to_end(&mut self.frame)
        {
            Ok(read_bytes) if read_bytes == size_bytes => Ok(()),
            Ok(_) => Err(self.io_error(api, ErrorKind::UnexpectedEof.into())),
            Err(cause) => Err(self.io_error(api, cause)),
        }
    }

    /// Decodes the response in `self.frame`, and checks that it answers the latest request.
    fn decode<R: Request>(&mut self, version: i16) -> Result<R::Response> {
        let mut response = R::Response::default();
        let correlation_id = decode_response::<R>(&self.frame, version, &mut response).map_err(|cause| {
            ClientError::Decode {
                address: self.address.clone(),
                api: R::NAME,
                cause,
            }
        })?;
        if correlation_id != self.correlation_id {
            return Err(self.protocol_error(format!(
                "answered request {} as {correlation_id}",
                self.correlation_id
            )));
        }
        self.broken = false;
        Ok(response)
    }

    /// Returns the error for a broker that broke the protocol. `problem` follows its address in the message.
    pub fn protocol_error(&self, problem: String) -> ClientError {
        ClientError::Protocol {
            address: self.address.clone(),
            problem,
        }
    }

    /// Returns the error for a failure of TLS or SASL. `problem` follows the broker's address in the message.
    pub(super) fn security_error(&self, problem: String) -> ClientError {
        ClientError::Security {
            address: self.address.clone(),
            problem,
        }
    }

    /// Turns an I/O error into a client error that names the likely cause. A broker that requires TLS or a
    /// login just closes the connection, which by itself would tell the user nothing.
    fn io_error(&self, api: &'static str, cause: io::Error) -> ClientError {
        if let Some(problem) = tls::explain_failure(&cause) {
            return self.security_error(problem);
        }
        let is_closed_early = is_hang_up(&cause) && !self.is_past_api_versions;
        let is_first_request = self.versions.is_empty();
        // `missing_login` sends a SaslHandshake itself, so a failure of that request must not call it again.
        let may_lack_login =
            !is_first_request && self.options.login.is_none() && api != SaslHandshakeRequest::NAME;
        if is_closed_early
            && may_lack_login
            && let Some(error) = missing_login(&self.address, &self.options)
        {
            return error;
        }
        let cause = match cause.kind() {
            kind if is_closed_early && is_first_request => {
                let need = if self.options.tls.is_some() {
                    "a client certificate"
                } else {
                    "TLS"
                };
                let guess = format!("does it require {need}, or have too many connections?");
                io::Error::new(kind, format!("the broker closed the connection at once; {guess}"))
            }
            ErrorKind::WouldBlock => io::Error::new(ErrorKind::TimedOut, "the broker did not answer in time"),
            ErrorKind::UnexpectedEof => io::Error::new(cause.kind(), "the broker closed the connection"),
            _ => cause,
        };
        ClientError::Io {
            address: self.address.clone(),
            api,
            cause,
        }
    }
}

/// Returns the request that names this client's software.
pub fn api_versions_request() -> ApiVersionsRequest {
    ApiVersionsRequest {
        client_software_name: "raudal".to_owned(),
        client_software_version: env!("CARGO_PKG_VERSION").to_owned(),
        ..Default::default()
    }
}

/// Returns `encoded` with each record set inserted at the position of its hole.
fn fill_holes(encoded: &[u8], holes: &[usize], record_sets: &[&[u8]]) -> Vec<u8> {
    assert_eq!(holes.len(), record_sets.len(), "every hole takes one record set");
    let mut frame = Vec::new();
    let mut from = 0;
    for (&hole, records) in holes.iter().zip(record_sets) {
        frame.extend_from_slice(&encoded[from..hole]);
        frame.extend_from_slice(records);
        from = hole;
    }
    frame.extend_from_slice(&encoded[from..]);
    frame
}

/// Returns whether `error` means that the broker closed the connection.
fn is_hang_up(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
    )
}

/// Opens the TCP connection, and runs the TLS handshake if the options ask for TLS.
fn connect(address: &str, options: &Options) -> Result<Stream> {
    let failed = |cause| ClientError::Connect {
        address: address.to_owned(),
        cause,
    };
    let stream = Stream::connect(address, options).map_err(failed)?;
    let Some(config) = &options.tls else {
        return Ok(stream);
    };
    stream
        .start_tls(address, config)
        .map_err(|cause| match tls::explain_failure(&cause) {
            Some(problem) => ClientError::Security {
                address: address.to_owned(),
                problem,
            },
            // A hang-up or a timeout suggests a port without TLS, but a broker that is shutting down causes them too.
            // So they are `Connect` errors, which `cli/retry.rs` retries, and not `Security` errors.
            None if is_hang_up(&cause) => failed(io::Error::other(
                "it hung up during the TLS handshake; is it a port without TLS, or does the name lead to the wrong node?",
            )),
            None if cause.kind() == ErrorKind::WouldBlock => failed(io::Error::other(
                "it did not answer the TLS handshake in time; is it a port without TLS?",
            )),
            None => failed(cause),
        })
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener};
    use std::thread;

    use super::*;
    use crate::protocol::wire::{FetchRequest, MetadataRequest, RequestHeader, encode_response};

    /// Connects to a server that sends `bytes` and then nothing more.
    fn open_against(bytes: Vec<u8>) -> Result<Connection> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        thread::spawn(move || {
            let (mut stream, _) = listener.accept()?;
            stream.write_all(&bytes)?;
            stream.shutdown(Shutdown::Write)?;
            io::copy(&mut stream, &mut io::sink())
        });
        Connection::open(&address, &Options::default())
    }

    /// Encodes an ApiVersions response that offers only Metadata.
    fn versions(error_code: ErrorCode, version: i16, correlation_id: i32) -> Vec<u8> {
        let api_keys = vec![ApiVersion {
            api_key: MetadataRequest::KEY,
            min_version: 1,
            max_version: 7,
        }];
        let response = ApiVersionsResponse {
            error_code,
            api_keys,
            ..Default::default()
        };
        let header = RequestHeader {
            api_key: ApiVersionsRequest::KEY,
            version,
            correlation_id,
        };
        let mut bytes = Vec::new();
        encode_response::<ApiVersionsRequest>(&response, header, &mut bytes, &mut Vec::new());
        bytes
    }

    #[test]
    fn an_old_broker_is_asked_again_and_spoken_to_in_its_own_versions() {
        let replies = [
            versions(ErrorCode::UNSUPPORTED_VERSION, 0, 1),
            versions(ErrorCode::NONE, 0, 2),
        ];
        let connection = open_against(replies.concat()).unwrap();
        assert_eq!(connection.version::<MetadataRequest>().unwrap(), 7);
        assert!(connection.version::<FetchRequest>().is_err());
    }

    #[test]
    fn a_bad_reply_is_an_error_that_names_the_address() {
        for (bytes, problem) in [
            (
                b"HTTP/1.1 400 Bad Request".to_vec(),
                "is it a plain-text Kafka port?",
            ),
            (vec![21, 3, 3, 0, 2, 2, 80], "speaks TLS on this port"),
            (vec![1, 0, 0, 0, 9], "closed the connection"),
            (vec![0, 0, 0, 1, 9], "malformed"),
            (
                versions(ErrorCode::NONE, API_VERSIONS_VERSION, 8),
                "answered request 1 as 8",
            ),
        ] {
            let error = open_against(bytes).err().unwrap().to_string();
            assert!(error.contains("127.0.0.1:") && error.contains(problem), "{error}");
        }
    }
}
