"""Tracks the server's clients, and limits how many are connected."""

import contextlib
import socket
import threading
import time
from typing import Any

from websockets.frames import CloseCode
from websockets.protocol import Event
from websockets.sync import server

PING_SECONDS = 10


class Connection(server.ServerConnection):
    """A connection that knows its thread, and when its peer last sent a request or answered a ping."""

    recv_bufsize = 1 << 20  # a request's images in one read

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.thread = threading.current_thread()
        self.last_heard = time.monotonic()
        super().__init__(*arguments, **options)

    def process_event(self, event: Event) -> None:
        """Notes the time of each frame from the peer, and handles it as usual."""
        self.last_heard = time.monotonic()
        super().process_event(event)

    def abort(self) -> None:
        """Ends the connection at once, where `close` would wait for the peer."""
        with contextlib.suppress(OSError):  # it has just ended by itself
            self.socket.shutdown(socket.SHUT_RDWR)


class Clients:
    """The connected clients, at most `places` of them.

    A busy client looks like a dead one, so a silent client is evicted only when a newcomer needs its place.
    """

    def __init__(self, places: int = 128, silent_seconds: float = 60) -> None:
        self.places, self._silent_seconds = places, silent_seconds
        self._connections: list[Connection] = []
        self._lock = threading.Lock()

    def admit(self, newcomer: Connection) -> bool:
        """Registers a client, and returns whether it could. If full, it evicts the one silent for longest, if any."""
        with self._lock:
            self._connections = [client for client in self._connections if client.thread.is_alive()]
            if len(self._connections) >= self.places:
                quietest = min(self._connections, key=lambda client: client.last_heard)
                if time.monotonic() - quietest.last_heard < self._silent_seconds:
                    return False
                self._connections.remove(quietest)
                quietest.abort()
            self._connections.append(newcomer)
            return True

    def close_all(self) -> None:
        """Tells every client at once that the server is going away."""
        for client in list(self._connections):
            threading.Thread(target=client.close, args=(CloseCode.GOING_AWAY,), daemon=True).start()

    def wait(self) -> None:
        """Returns when every client has left, and no request is under way."""
        for client in list(self._connections):
            client.thread.join()
