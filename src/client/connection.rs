//! One blocking connection to one broker, with the versions that the two sides share.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use super::{ClientError, Result, check};
use crate::wire::{
    ApiVersion, ApiVersionsRequest, ApiVersionsResponse, ErrorCode, Request, decode_response, encode_request,
};

pub const MAX_RESPONSE_BYTES: usize = 256 << 20;
/// The first version that names the client's software. Every broker since Kafka 2.4 speaks it.
const API_VERSIONS_VERSION: i16 = 3;

#[derive(Clone, Debug)]
pub struct Options {
    pub client_id: String,
    pub connect_timeout: Duration,
    /// Bounds each read and write.
    pub request_timeout: Duration,
    /// Bounds each series of retries, such as a wait for a leader.
    pub retry_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            client_id: "raudal".to_owned(),
            connect_timeout: Duration::from_secs(5),
            request_timeout: Duration::from_secs(30),
            retry_timeout: Duration::from_secs(30),
        }
    }
}

pub struct Connection {
    stream: TcpStream,
    address: String,
    client_id: String,
    versions: Vec<ApiVersion>,
    correlation_id: i32,
    frame: Vec<u8>,
    broken: bool,
}

impl Connection {
    /// Connects to `HOST:PORT` and learns which versions the broker speaks.
    pub fn open(address: &str, options: &Options) -> Result<Self> {
        let stream = connect(address, options)
            .map_err(|cause| ClientError::Connect { address: address.to_owned(), cause })?;
        let mut connection = Self {
            stream,
            address: address.to_owned(),
            client_id: options.client_id.clone(),
            versions: Vec::new(),
            correlation_id: 0,
            frame: Vec::new(),
            broken: false,
        };
        connection.negotiate()?;
        Ok(connection)
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Whether a call failed halfway, so that requests and responses no longer pair up.
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// The highest version of `R` that both sides speak.
    pub fn version<R: Request>(&self) -> Result<i16> {
        self.versions
            .iter()
            .find(|api| api.api_key == R::KEY)
            .map(|api| (api.min_version.max(*R::VERSIONS.start()), api.max_version.min(*R::VERSIONS.end())))
            .and_then(|(lowest, highest)| (lowest <= highest).then_some(highest))
            .ok_or_else(|| self.fault(format!("speaks no version of {} that we do", R::NAME)))
    }

    /// Sends `request` at the highest common version and waits for its response.
    pub fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        self.call_with_records(request, &[])
    }

    /// As [`Self::call`], but at no version above `highest`.
    pub fn call_up_to<R: Request>(&mut self, request: &R, highest: i16) -> Result<R::Response> {
        self.call_at(request, self.version::<R>()?.min(highest), &[])
    }

    /// As [`Self::call`], with `records` filling the request's holes in order.
    pub fn call_with_records<R: Request>(&mut self, request: &R, records: &[&[u8]]) -> Result<R::Response> {
        self.call_at(request, self.version::<R>()?, records)
    }

    /// As [`Self::call_with_records`], at a version of the caller's choice.
    pub fn call_at<R: Request>(
        &mut self,
        request: &R,
        version: i16,
        records: &[&[u8]],
    ) -> Result<R::Response> {
        self.send_at(request, version, records)?;
        self.receive(R::NAME)?;
        self.decode::<R>(version)
    }

    /// Sends a request that gets no response, which is a produce with `acks=0`.
    pub fn send<R: Request>(&mut self, request: &R, records: &[&[u8]]) -> Result<()> {
        self.send_at(request, self.version::<R>()?, records)
    }

    /// The last response's frame, in which its [`crate::wire::Records`] lie.
    pub fn frame(&self) -> &[u8] {
        &self.frame
    }

    pub fn into_stream(self) -> TcpStream {
        self.stream
    }

    fn negotiate(&mut self) -> Result<()> {
        let request = ApiVersionsRequest {
            client_software_name: "raudal".to_owned(),
            client_software_version: env!("CARGO_PKG_VERSION").to_owned(),
            ..Default::default()
        };
        self.send_at(&request, API_VERSIONS_VERSION, &[])?;
        self.receive(ApiVersionsRequest::NAME)?;
        // A broker refuses a version in the form of version 0, whichever one was asked for.
        let too_new = self.frame.get(4..6) == Some(&ErrorCode::UNSUPPORTED_VERSION.0.to_be_bytes()[..]);
        let response: ApiVersionsResponse = if too_new {
            self.broken = false;
            self.call_at(&request, 0, &[])?
        } else {
            self.decode::<ApiVersionsRequest>(API_VERSIONS_VERSION)?
        };
        check(response.error_code, None, || format!("ask {} for its versions", self.address))?;
        self.versions = response.api_keys;
        Ok(())
    }

    fn send_at<R: Request>(&mut self, request: &R, version: i16, records: &[&[u8]]) -> Result<()> {
        if self.broken {
            return Err(self.fault("was lost by an earlier request".to_owned()));
        }
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let (mut encoded, mut holes) = (Vec::new(), Vec::new());
        encode_request(request, version, self.correlation_id, &self.client_id, &mut encoded, &mut holes);
        assert_eq!(holes.len(), records.len(), "every hole takes one record set");
        let (mut whole, mut from) = (Vec::new(), 0);
        for (hole, records) in holes.into_iter().zip(records) {
            whole.extend_from_slice(&encoded[from..hole]);
            whole.extend_from_slice(records);
            from = hole;
        }
        whole.extend_from_slice(&encoded[from..]);
        let sent = self.stream.write_all(&whole);
        self.broken = sent.is_err();
        sent.map_err(|cause| self.io_error(R::NAME, cause))
    }

    fn receive(&mut self, api: &'static str) -> Result<()> {
        self.broken = true;
        let mut prefix = [0; 4];
        self.stream.read_exact(&mut prefix).map_err(|cause| self.io_error(api, cause))?;
        let size_bytes = u32::from_be_bytes(prefix) as usize;
        if size_bytes > MAX_RESPONSE_BYTES {
            let problem =
                format!("announced a response of {size_bytes} bytes: is it a plain-text Kafka port?");
            return Err(self.fault(problem));
        }
        // The buffer grows with the bytes that really arrive, not on the word of the prefix.
        self.frame.clear();
        match (&self.stream).take(size_bytes as u64).read_to_end(&mut self.frame) {
            Ok(read_bytes) if read_bytes == size_bytes => Ok(()),
            Ok(_) => Err(self.io_error(api, ErrorKind::UnexpectedEof.into())),
            Err(cause) => Err(self.io_error(api, cause)),
        }
    }

    fn decode<R: Request>(&mut self, version: i16) -> Result<R::Response> {
        let mut response = R::Response::default();
        let correlation_id = decode_response::<R>(&self.frame, version, &mut response)
            .map_err(|cause| ClientError::Decode { address: self.address.clone(), api: R::NAME, cause })?;
        if correlation_id != self.correlation_id {
            return Err(self.fault(format!("answered request {} as {correlation_id}", self.correlation_id)));
        }
        self.broken = false;
        Ok(response)
    }

    pub(super) fn fault(&self, problem: String) -> ClientError {
        ClientError::Protocol { address: self.address.clone(), problem }
    }

    fn io_error(&self, api: &'static str, cause: io::Error) -> ClientError {
        let cause = match cause.kind() {
            ErrorKind::WouldBlock => io::Error::new(ErrorKind::TimedOut, "the broker did not answer in time"),
            ErrorKind::UnexpectedEof => io::Error::new(cause.kind(), "the broker closed the connection"),
            _ => cause,
        };
        ClientError::Io { address: self.address.clone(), api, cause }
    }
}

fn connect(address: &str, options: &Options) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("the name has no address");
    for candidate in address.to_socket_addrs()? {
        match TcpStream::connect_timeout(&candidate, options.connect_timeout) {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                stream.set_read_timeout(Some(options.request_timeout))?;
                stream.set_write_timeout(Some(options.request_timeout))?;
                return Ok(stream);
            }
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener};
    use std::thread;

    use super::*;
    use crate::wire::{FetchRequest, MetadataRequest, RequestHeader, encode_response};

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

    fn versions(error_code: ErrorCode, version: i16, correlation_id: i32) -> Vec<u8> {
        let api_keys = vec![ApiVersion { api_key: MetadataRequest::KEY, min_version: 1, max_version: 7 }];
        let response = ApiVersionsResponse { error_code, api_keys, ..Default::default() };
        let header = RequestHeader { api_key: ApiVersionsRequest::KEY, version, correlation_id };
        let mut bytes = Vec::new();
        encode_response::<ApiVersionsRequest>(&response, header, &mut bytes, &mut Vec::new());
        bytes
    }

    #[test]
    fn an_old_broker_is_asked_again_and_spoken_to_in_its_own_versions() {
        let replies = [versions(ErrorCode::UNSUPPORTED_VERSION, 0, 1), versions(ErrorCode::NONE, 0, 2)];
        let connection = open_against(replies.concat()).unwrap();
        assert_eq!(connection.version::<MetadataRequest>().unwrap(), 7);
        assert!(connection.version::<FetchRequest>().is_err());
    }

    #[test]
    fn a_bad_reply_is_an_error_that_names_the_address() {
        for (bytes, problem) in [
            (b"HTTP/1.1 400 Bad Request".to_vec(), "is it a plain-text Kafka port?"),
            (vec![1, 0, 0, 0, 9], "closed the connection"),
            (vec![0, 0, 0, 1, 9], "malformed"),
            (versions(ErrorCode::NONE, API_VERSIONS_VERSION, 8), "answered request 1 as 8"),
        ] {
            let error = open_against(bytes).err().unwrap().to_string();
            assert!(error.contains("127.0.0.1:") && error.contains(problem), "{error}");
        }
    }
}
