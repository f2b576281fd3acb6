"""A TCP proxy between a test's processes and its server, which fails as networks do."""

import select
import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.lost_replies = 0
        self.rewrite = lambda reply: reply
        self._sockets = set()
        self._doomed = set()
        self._black = self._refusing = False
        self._marker, self._replies_to_lose = b"", 0
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self):
        """End every connection. New ones work."""
        for each in tuple(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def black_hole(self):
        """Swallow all that is sent. Connections that exist before `heal` stay silent for ever."""
        self._black = True
        self._doomed.update(tuple(self._sockets))

    def refuse(self):
        """End every connection, and each new one until `heal`."""
        self._refusing = True
        self.drop()

    def heal(self):
        self._black = self._refusing = False

    def lose_replies(self, count, marker=b"EVALSHA"):
        """The server gets the next requests that contain `marker`; their senders get a hang-up."""
        self._marker, self._replies_to_lose = marker, count

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.drop()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        if self._refusing:
            client.close()
            return
        self._sockets.add(client)
        if self._black:
            self._doomed.add(client)
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._relay(client, server)
        self._sockets.discard(client)
        self._doomed.discard(client)

    def _relay(self, client, server):
        losing = False
        while True:
            source = select.select([client, server], [], [])[0][0]
            data = source.recv(1 << 16)
            if client in self._doomed:
                while client.recv(1 << 16) if data or source is server else None:
                    pass
                return
            if not data:
                return
            if source is client:
                if self._replies_to_lose > 0 and not losing and self._marker in data:
                    self._replies_to_lose -= 1
                    losing = True
                server.sendall(data)
            elif losing:
                self.lost_replies += 1
                return
            else:
                client.sendall(self.rewrite(data))
