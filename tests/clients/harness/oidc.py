"""Real OIDC providers on loopback, and the settings with which each client library logs in with their tokens."""

import json
import subprocess
from base64 import b64encode
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Self

from harness.secure import Access, SecureNode, Settings
from harness.waiting import DEADLINE_S

AUDIENCE = "kafka"
BRIEF_TOKEN_S = 3
"""The lifetime of the tokens of the client `brief`."""
_CLIENT_SECRET = "client-secret"
_MODULE = Path(__file__).parents[3] / "target/oidc/node_modules/oidc-provider/lib/index.js"
_JAVA_PACKAGE = "org.apache.kafka.common.security.oauthbearer"


@dataclass(frozen=True)
class Provider:
    issuer: str

    def token(self, client_id: str) -> str:
        headers = {
            "Authorization": f"Basic {b64encode(f'{client_id}:{_CLIENT_SECRET}'.encode()).decode()}",
            "Content-Type": "application/x-www-form-urlencoded",
        }
        with closing(HTTPConnection(self.issuer.removeprefix("http://"), timeout=DEADLINE_S)) as http:
            http.request("POST", "/token", "grant_type=client_credentials", headers)
            with http.getresponse() as response:
                answer = json.load(response)
        assert "access_token" in answer, answer
        return answer["access_token"]


@contextmanager
def providers() -> Iterator[list[Provider]]:
    """Runs the two providers of oidc_provider.mjs."""
    command = ["node", Path(__file__).with_name("oidc_provider.mjs"), _MODULE]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            issuers = next((line for line in process.stdout if line.startswith("http://")), "")
            assert issuers, "the providers did not start"
            yield [Provider(issuer) for issuer in issuers.split()]
        finally:
            process.kill()


@dataclass(frozen=True)
class TokenAccess(Access):
    """A login with OAUTHBEARER. `user` is the client id at the provider."""

    token_url: str = ""
    """The provider's token endpoint, or the `file:` URL of a token."""

    @classmethod
    def on(cls, node: SecureNode, token_url: str, client_id: str) -> Self:
        return cls(node.admin.bootstrap, node.admin.authority, None, "OAUTHBEARER", client_id, token_url=token_url)

    def for_java(self) -> Settings:
        return super().for_java() | {
            "sasl.jaas.config": f"{_JAVA_PACKAGE}.OAuthBearerLoginModule required;",
            "sasl.login.callback.handler.class": f"{_JAVA_PACKAGE}.OAuthBearerLoginCallbackHandler",
            "sasl.oauthbearer.token.endpoint.url": self.token_url,
            "sasl.oauthbearer.client.credentials.client.id": self.user,
            "sasl.oauthbearer.client.credentials.client.secret": _CLIENT_SECRET,
        }

    def for_librdkafka(self) -> Settings:
        settings = {name: value for name, value in super().for_librdkafka().items() if not name.startswith("sasl.")}
        return settings | {
            "sasl.mechanism": "OAUTHBEARER",
            "sasl.oauthbearer.method": "oidc",
            "sasl.oauthbearer.token.endpoint.url": self.token_url,
            "sasl.oauthbearer.client.id": self.user,
            "sasl.oauthbearer.client.secret": _CLIENT_SECRET,
        }
