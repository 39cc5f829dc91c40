"""Runs a real S3 server on the loopback address, and relays that delay its requests or spare it the segments."""

import contextlib
import http.client
import http.server
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from . import host
from .options import ROOT, MeasurementError, Options

SCRIPT = ROOT / "scripts" / "s3-server"
BUCKET = "raudal"
# The server's eight ports begin this far above --port.
PORT_OFFSET = 40
PARALLEL_DOWNLOADS = 32
REQUEST_STARTS = (b"GET /", b"PUT /", b"DELETE /")


def environment() -> dict[str, str]:
    """Returns the variables of the server and its clients, with test keys in place of any real ones."""
    kept = {name: value for name, value in os.environ.items() if not re.search(r"^AWS_|(?i:_proxy)$", name)}
    return kept | {"AWS_ACCESS_KEY_ID": "perf", "AWS_SECRET_ACCESS_KEY": "perf-secret", "NO_COLOR": "1"}


def curl(*args: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([SCRIPT, "curl", *args], env=environment(), capture_output=True, text=True, check=False)


@contextlib.contextmanager
def server(options: Options, niceness: int = 0) -> Iterator[int]:
    """Yields the port of a server with an empty bucket. It runs on the CPUs of the load."""
    subprocess.run([SCRIPT, "install"], check=True)
    port = options.port + PORT_OFFSET
    host.wait_until(lambda: all(map(host.is_free, range(port, port + 8))), f"eight ports from {port}", timeout_s=5)
    home = Path(tempfile.mkdtemp(dir=options.work_dir))
    command = ["nice", "-n", str(niceness), str(SCRIPT), "serve", str(home), str(port)]

    def stores() -> bool:
        curl("-X", "PUT", f"http://127.0.0.1:{port}/{BUCKET}")
        # For its first 15 seconds, the server holds back any object that is too large to keep with its metadata.
        (probe := home / "probe").write_bytes(os.urandom(9 * host.MIB))
        return curl("--upload-file", str(probe), f"http://127.0.0.1:{port}/{BUCKET}/probe").returncode == 0

    with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            host.wait_until(stores, "the S3 server", pause_s=0.3)
            yield port
        finally:
            process.kill()
            process.wait()
            shutil.rmtree(home)
            subprocess.run([SCRIPT, "clean", str(port)], check=True)


def download_mb_per_s(port: int) -> float:
    """Downloads the bucket's segments with curl, many at once, and discards them."""
    bucket = f"http://127.0.0.1:{port}/{BUCKET}"
    listing = curl(f"{bucket}?list-type=2&max-keys=10000").stdout
    names = re.findall(r"<Key>([^<]+\.log)</Key>", listing)
    transfers = [word for name in names for word in (f"{bucket}/{name}", "--output", os.devnull)]
    parallel = ["--parallel", "--parallel-immediate", "--parallel-max", str(PARALLEL_DOWNLOADS)]
    began_s = time.monotonic()
    done = curl(*parallel, "--write-out", "%{size_download}\n", *transfers)
    if done.returncode != 0:
        raise MeasurementError(f"curl: {done.stderr[-1000:]}")
    return sum(map(int, done.stdout.split())) / 1e6 / (time.monotonic() - began_s)


@contextlib.contextmanager
def delayed(port: int, delay_s: float) -> Iterator[int]:
    """Yields a port at which each request reaches the server at `port` after `delay_s`."""

    def pass_answers(far: socket.socket, near: socket.socket) -> None:
        # The bytes stay in the kernel, so that the relay is not what limits a download.
        pipe_out, pipe_in = os.pipe()
        with contextlib.suppress(OSError):
            while waiting := os.splice(far.fileno(), pipe_in, host.MIB):
                while waiting:
                    waiting -= os.splice(pipe_out, near.fileno(), waiting)
            near.shutdown(socket.SHUT_RDWR)
        os.close(pipe_out)
        os.close(pipe_in)

    def pass_requests(near: socket.socket) -> None:
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=pass_answers, args=(far, near), daemon=True)
            answers.start()
            with contextlib.suppress(OSError):
                while data := near.recv(host.MIB):
                    time.sleep(delay_s if data.startswith(REQUEST_STARTS) else 0)
                    far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)
            answers.join()

    def accept(listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=pass_requests, args=listener.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        threading.Thread(target=accept, args=(listener,), daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def discarding(port: int, niceness: int) -> Iterator[int]:
    """Yields a port that receives and discards uploaded segments, and passes other requests to the server at `port`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self) -> None:
            left = int(self.headers.get("Content-Length", 0))
            status, body = 200, b""
            if self.command == "PUT" and self.path.endswith(".log"):
                while left and (piece := self.rfile.read(min(left, 64 * 1024))):
                    left -= len(piece)
            else:
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as far:
                    far.request(self.command, self.path, self.rfile.read(left), dict(self.headers))
                    response = far.getresponse()
                    status, body = response.status, response.read()
            self.send_response_only(status)
            self.send_header("ETag", '"unknown"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_DELETE = answer

    def serve(relay: http.server.HTTPServer) -> None:
        # On Linux this applies to the calling thread, and to those that it starts.
        os.nice(niceness)
        relay.serve_forever()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as relay:
        threading.Thread(target=serve, args=(relay,), daemon=True).start()
        try:
            yield relay.server_port
        finally:
            relay.shutdown()
