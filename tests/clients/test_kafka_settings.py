"""The node's table of Kafka's broker settings is the one that Kafka's jars declare."""

from pathlib import Path

from harness.builds import build_java
from harness.commands import run

TABLE = Path(__file__).parents[2] / "src" / "config" / "file" / "kafka_settings.tsv"


def test_the_table_of_kafkas_settings_matches_its_jars(tmp_path: Path) -> None:
    declared = run(*build_java("BrokerSettings", tmp_path)).decode()
    assert TABLE.read_text().splitlines() == declared.splitlines()
