"""Runs the programs in perf/clients, for the workloads that `raudal bench` does not have."""

import contextlib
import functools
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import host
from .options import ROOT, MeasurementError
from .results import Sample

EXIT_TIMEOUT_S = 200


@functools.cache
def program() -> Path:
    path = ROOT / "target" / "perf" / "clients"
    subprocess.run(["go", "build", "-C", ROOT / "perf" / "clients", "-o", path], check=True)
    return path


class Workload:
    """A running workload. It prints a report whenever the harness must act, and then waits for a line of input."""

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
    """Runs a workload. Leaving the block waits for the program's final checks, and raises an error if they fail."""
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


def timed(broker_pid: int, command: list[str]) -> Sample:
    """Runs a workload, and adds the CPU that the broker and the workload used between its two reports."""
    with running(command) as workload:
        workload.report()
        broker_s, generator_s = host.cpu_s(broker_pid), host.cpu_s(workload.pid)
        workload.go_on()
        sample = workload.report()
        sample |= {"cpu_s": host.cpu_s(broker_pid) - broker_s, "generator_s": host.cpu_s(workload.pid) - generator_s}
        workload.go_on()
    return sample


def command(workload: str, port: int, topic: str, flags: str = "") -> list[str]:
    return [str(program()), "-port", str(port), "-topic", topic, *flags.split(), workload]


def run(workload: str, port: int, topic: str, flags: str = "") -> None:
    """Runs a workload that prints no report to its end."""
    with running(command(workload, port, topic, flags)):
        pass
