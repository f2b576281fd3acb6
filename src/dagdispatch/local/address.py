"""Where the local server listens."""

from urllib.parse import quote

from dagdispatch.local.home import Home
from dagdispatch.state.keys import DEFAULT_NAMESPACE, Keys
from dagdispatch.state.server import Server


class Address(Server):
    """The local server, for those who can count on it being up."""

    shared = False

    def __init__(self, home: Home, namespace: str) -> None:
        super().__init__(f"unix://{quote(home.server_socket)}", namespace)
        self.home = home
        self.storage_folder = str(home.storage / namespace)
        self.keys = Keys(namespace, "rq")  # Its users' environments need not agree.
        self.label = f"{home.root} (the local server)"

    def __str__(self) -> str:
        default = self.namespace == DEFAULT_NAMESPACE
        return str(self.home) if default else f"{self.home} (namespace {self.namespace})"
