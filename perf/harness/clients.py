"""Runs the franz-go program in perf/clients, for the workloads that `raudal bench` does not have."""

import contextlib
import functools
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .options import ROOT, MeasurementError
from .results import Sample

EXIT_TIMEOUT_S = 200


@functools.cache
def program() -> Path:
    path = ROOT / "target" / "perf" / "clients"
    subprocess.run(["go", "build", "-C", ROOT / "perf" / "clients", "-o", path], check=True)
    return path


class Workload:
    """The program prints a report at each point where the harness must act, and waits to be told to go on."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self.pid = process.pid
        self._input, self._output = process.stdin, process.stdout

    def report(self) -> Sample:
        if line := self._output.readline():
            return dict(json.loads(line))
        raise EOFError

    def go_on(self) -> None:
        print(file=self._input, flush=True)


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[Workload]:
    """The block's end waits for the program's last checks, and fails if they do."""
    pipe = subprocess.PIPE
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True) as process:
            try:
                yield Workload(process)
                if process.wait(EXIT_TIMEOUT_S) == 0:
                    return
            except (EOFError, BrokenPipeError):
                pass
            finally:
                process.kill()
        errors.seek(0)
        raise MeasurementError(f"{command[-1]}: {errors.read()[-1000:].strip()}")


def command(workload: str, port: int, topic: str, flags: str = "") -> list[str]:
    return [str(program()), "-port", str(port), "-topic", topic, *flags.split(), workload]


def run(workload: str, port: int, topic: str, flags: str = "") -> None:
    """For a workload that reports nothing."""
    with running(command(workload, port, topic, flags)):
        pass
