"""Who has a place at the server."""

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
        self.thread, self.heard = threading.current_thread(), time.monotonic()
        super().__init__(*arguments, **options)

    def process_event(self, event: Event) -> None:
        self.heard = time.monotonic()
        super().process_event(event)

    def cut(self) -> None:
        """Ends the connection at once, where `close` would wait for the peer."""
        with contextlib.suppress(OSError):  # it has just ended by itself
            self.socket.shutdown(socket.SHUT_RDWR)


class Clients:
    """The connected clients. A busy one looks like a dead one, so silence costs a place only when it is needed."""

    def __init__(self, places: int = 128, silent_seconds: float = 60) -> None:
        self.places, self._silent_seconds = places, silent_seconds
        self._seated: list[Connection] = []
        self._lock = threading.Lock()

    def peer(self, newcomer: Connection) -> bool:
        """Gives a free place, or that of the client that has been silent for longest. False if there is neither."""
        with self._lock:
            self._seated = [client for client in self._seated if client.thread.is_alive()]
            if len(self._seated) >= self.places:
                quietest = min(self._seated, key=lambda client: client.heard)
                if time.monotonic() - quietest.heard < self._silent_seconds:
                    return False
                self._seated.remove(quietest)
                quietest.cut()
            self._seated.append(newcomer)
            return True

    def dismiss(self) -> None:
        """Tells every client at once that the server is going away."""
        for client in list(self._seated):
            threading.Thread(target=client.close, args=(CloseCode.GOING_AWAY,), daemon=True).start()

    def wait(self) -> None:
        """Returns when every client has left, and no request is under way."""
        for client in list(self._seated):
            client.thread.join()
