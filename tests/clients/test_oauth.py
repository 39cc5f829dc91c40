"""Real clients log in with the tokens of a real OIDC provider, and go on working when those expire.

The node's two shards share one SASL_SSL port.
"""

import json
import time
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from harness.group import QUICK_REBALANCES
from harness.guests import LOGIN_REFUSALS, Confluent, Franz, Guest, Java, Visit
from harness.oidc import AUDIENCE, BRIEF_TOKEN_S, Provider, TokenAccess, providers
from harness.shared_port import LIBRARIES, SharedPortNode
from harness.waiting import wait_until

ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA"]
KINDS = {"java": Java, "confluent": Confluent, "franz": Franz}


@pytest.fixture(scope="module")
def both_providers() -> Iterator[list[Provider]]:
    with providers() as both:
        yield both


@pytest.fixture(scope="module")
def provider(both_providers: list[Provider]) -> Provider:
    return both_providers[0]


@pytest.fixture(scope="module")
def node(binary: Path, provider: Provider) -> Iterator[SharedPortNode]:
    settings = {
        "sasl.oauthbearer.jwks.endpoint.url": f"{provider.issuer}/jwks",
        "sasl.oauthbearer.expected.issuer": provider.issuer,
        "sasl.oauthbearer.expected.audience": AUDIENCE,
    }
    with (
        TemporaryDirectory(prefix="raudal-test-") as directory,
        closing(SharedPortNode(binary, Path(directory))) as node,
    ):
        node.start_securely(*QUICK_REBALANCES, settings=settings)
        yield node


@pytest.fixture(scope="module")
def guests(node: SharedPortNode) -> Iterator[dict[str, Guest]]:
    with ExitStack() as stack:
        yield {library: stack.enter_context(node.guest(library)) for library in LIBRARIES}


@pytest.fixture
def name(node: SharedPortNode, topic: str) -> str:
    """Returns the name of a topic that has one partition on each of the two shards."""
    node.command(f"topic create {topic} --partitions 2")
    partitions = json.loads(node.command(f"topic describe {topic} --json"))["partitions"]
    assert {partition["leader"] for partition in partitions} == {1, 1001}
    return topic


def with_credentials(node: SharedPortNode, provider: Provider, client_id: str) -> TokenAccess:
    return TokenAccess.on(node, f"{provider.issuer}/token", client_id)


def with_token(node: SharedPortNode, token: str, directory: Path) -> TokenAccess:
    (directory / "token").write_text(token)
    return TokenAccess.on(node, f"file:{directory / 'token'}", "unused")


@pytest.mark.parametrize("client", LIBRARIES)
def test_a_client_uses_both_shards_as_the_subject_of_its_token(
    node: SharedPortNode, provider: Provider, guests: dict[str, Guest], client: str, name: str
) -> None:
    access = with_credentials(node, provider, "orders")
    node.command(f"acl add --principal orders --producer --consumer --topic {name} --group {name}")

    assert guests[client].send(access, name, ["uno"]) == Visit()
    node.command(f"produce {name} --partition 1", "dos\n", access)
    assert sorted(guests[client].receive(access.plus(group_id=name), name, 2).values) == ["dos", "uno"]


@pytest.mark.parametrize("client", LIBRARIES)
def test_expired_foreign_and_unsigned_tokens_are_refused(
    node: SharedPortNode,
    both_providers: list[Provider],
    guests: dict[str, Guest],
    client: str,
    name: str,
    scratch: Path,
) -> None:
    own, foreign = both_providers
    valid = own.token("orders")
    # The Java client would not send a token whose third part is empty.
    unsigned = urlsafe_b64encode(b'{"alg":"none"} ').decode() + valid[valid.index(".") :]
    tokens = {"valid": valid, "expired": own.token("expired"), "foreign": foreign.token("orders"), "unsigned": unsigned}
    node.command(f"acl add --principal * --producer --topic {name}")
    guest = guests[client]

    refusals = {kind: guest.send(with_token(node, it, scratch), name, ["uno"]).refusal for kind, it in tokens.items()}
    assert refusals == dict.fromkeys(tokens, LOGIN_REFUSALS[KINDS[client]]) | {"valid": None}


def test_a_token_may_be_signed_with_any_common_algorithm(node: SharedPortNode, provider: Provider, name: str) -> None:
    node.command(f"acl add --principal * --producer --topic {name}")
    for algorithm in ALGORITHMS:
        assert name in node.command("topic list", access=with_credentials(node, provider, algorithm))


def test_consumers_outlast_their_first_token(
    node: SharedPortNode, provider: Provider, guests: dict[str, Guest], name: str
) -> None:
    access = with_credentials(node, provider, "brief")
    node.command(f"acl add --principal brief --consumer --topic {name} --group *")

    with ThreadPoolExecutor() as pool:
        visits = [pool.submit(guests[it].receive, access.plus(group_id=f"{name}-{it}"), name, 1) for it in LIBRARIES]
        wait_until(lambda: node.command("group list").count(name) == len(LIBRARIES), "the consumers to join", 0.1)
        time.sleep(BRIEF_TOKEN_S)
        node.command(f"produce {name}", "late\n")
        assert [visit.result() for visit in visits] == [Visit(["late"])] * len(LIBRARIES)
