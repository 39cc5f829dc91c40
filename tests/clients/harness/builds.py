"""Compiles the suite's Java and Go programs."""

from collections.abc import Sequence
from pathlib import Path

from harness.commands import KAFKA, run

SUITE = Path(__file__).parents[1]

Command = Sequence[str | Path]


def build_java(name: str, build_dir: Path) -> Command:
    run("javac", "-proc:none", "-cp", _kafka_jars(), "-d", build_dir, SUITE / "java" / f"{name}.java")
    return java_command(name, build_dir)


def java_command(main_class: str, *class_dirs: Path) -> Command:
    logging = KAFKA.parent / "reference-kafka" / "log4j2.properties"
    # These programs end before the JVM's optimising compiler would pay off.
    flags = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", f"-Dlog4j2.configurationFile={logging}")
    return ("java", *flags, "-cp", ":".join([*map(str, class_dirs), _kafka_jars()]), main_class)


def _kafka_jars() -> str:
    return run(KAFKA, "classpath").decode().strip()


def build_go(package: str, build_dir: Path) -> Command:
    binary = build_dir / package.replace("/", "-")
    run("go", "-C", SUITE / package, "build", "-buildvcs=false", "-o", binary)
    return (binary,)
