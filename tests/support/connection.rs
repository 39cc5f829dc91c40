//! A raw Kafka connection to one shard. It neither retries nor negotiates versions, so a test sees each response as it
//! is.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use raudal::protocol::wire::*;

use super::TEST_TIMEOUT;

/// Returns the newest supported version of a request.
pub fn newest<R: Request>() -> i16 {
    *R::VERSIONS.end()
}

/// Returns the frame of a request, with `records` as its record sets.
pub fn frame<R: Request>(request: &R, version: i16, correlation_id: i32, records: &[&[u8]]) -> Vec<u8> {
    let mut frame = Vec::new();
    let mut marks = Vec::new();
    encode_request(request, version, correlation_id, "test", &mut frame, &mut marks);
    fill_holes(&frame, &marks, records)
}

/// Inserts each of `records` into an encoded frame, at the position in `marks` where the encoder left it out.
pub fn fill_holes(frame: &[u8], marks: &[usize], records: &[&[u8]]) -> Vec<u8> {
    assert_eq!(marks.len(), records.len());
    let mut filled = Vec::new();
    let mut done = 0;
    for (&mark, records) in marks.iter().zip(records) {
        filled.extend_from_slice(&frame[done..mark]);
        filled.extend_from_slice(records);
        done = mark;
    }
    filled.extend_from_slice(&frame[done..]);
    filled
}

pub struct Connection {
    pub stream: TcpStream,
    pub tls: Option<rustls::ClientConnection>,
    /// The frame of the last response, which that response's `Records` point into.
    pub reply: Vec<u8>,
    /// The headers of the requests that await a response, oldest first.
    pub unanswered: VecDeque<RequestHeader>,
    sent: i32,
}

impl Connection {
    pub fn open(port: u16) -> Self {
        Self::over(TcpStream::connect(("127.0.0.1", port)).unwrap())
    }

    pub fn over(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
        Self {
            stream,
            tls: None,
            reply: Vec::new(),
            unanswered: VecDeque::new(),
            sent: 0,
        }
    }

    /// Sends a request in its newest version, and returns the response.
    #[track_caller]
    pub fn call<R: Request>(&mut self, request: &R) -> R::Response {
        self.call_in(newest::<R>(), request)
    }

    /// Sends a request in `version`, and returns the response.
    #[track_caller]
    pub fn call_in<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.send(version, request, &[]);
        self.receive::<R>()
    }

    #[track_caller]
    pub fn send<R: Request>(&mut self, version: i16, request: &R, records: &[&[u8]]) {
        self.sent += 1;
        self.unanswered.push_back(RequestHeader {
            api_key: R::KEY,
            version,
            correlation_id: self.sent,
        });
        self.write_all(&frame(request, version, self.sent, records))
            .unwrap();
    }

    /// Reads the next response. Checks that it answers the oldest unanswered request and has no bytes left over.
    #[track_caller]
    pub fn receive<R: Request>(&mut self) -> R::Response {
        let header = self.unanswered.pop_front().unwrap();
        let case = format!("the reply to {} v{}", R::NAME, header.version);
        let mut size = [0; 4];
        self.read_exact(&mut size).expect(&case);
        let mut reply = vec![0; u32::from_be_bytes(size) as usize];
        self.read_exact(&mut reply).expect(&case);
        self.reply = reply;

        let mut response = R::Response::default();
        let correlation_id = decode_response::<R>(&self.reply, header.version, &mut response);
        assert_eq!(correlation_id, Ok(header.correlation_id), "{case}");
        let mut again = Vec::new();
        encode_response::<R>(&response, header, &mut again, &mut Vec::new());
        assert_eq!(again[..4], size, "{case} has bytes left over");
        response
    }

    /// Checks that the broker answers a request. That also shows that the shard's loop has run since this call began.
    #[track_caller]
    pub fn assert_serves(&mut self) {
        assert_eq!(
            self.call_in(0, &ApiVersionsRequest::default()).error_code,
            ErrorCode::NONE
        );
    }

    #[track_caller]
    pub fn assert_no_reply_yet(&self) {
        self.stream.set_nonblocking(true).unwrap();
        assert_eq!(
            self.stream.peek(&mut [0]).map_err(|error| error.kind()),
            Err(ErrorKind::WouldBlock)
        );
        self.stream.set_nonblocking(false).unwrap();
    }

    /// Waits for the broker to close the connection without sending another byte. `case` describes a failure.
    #[track_caller]
    pub fn assert_closed(&mut self, case: &str) {
        let outcome = self.read(&mut [0]).map_err(|error| error.kind());
        assert!(
            matches!(outcome, Ok(0) | Err(ErrorKind::ConnectionReset)),
            "{case}: {outcome:?}"
        );
    }
}

impl Read for Connection {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(tls, &mut self.stream).read(bytes),
            None => self.stream.read(bytes),
        }
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(tls, &mut self.stream).write(bytes),
            None => self.stream.write(bytes),
        }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
