"""`egolap serve`. Each client has a thread, and they take turns at the model."""

import hmac
import ipaddress
import logging
import signal
import socket
import threading
import time
from http import HTTPStatus

from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync import server

from egolap import files, wire
from egolap.errors import UserError
from egolap.policy import Policy
from egolap.serving import protocol

MAX_MESSAGE_BYTES = 32 << 20  # five raw 1080p images
MAX_CLIENTS = 128
log = logging.getLogger(__name__)


class Connection(server.ServerConnection):
    recv_bufsize = 1 << 20  # a request's images in one read


def serve(
    checkpoint: files.PathLike,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str = "",
    precision: str = "float32",
    seed: int = 0,
    embodiment: str | None = None,
) -> None:
    """Until SIGINT or SIGTERM. The port is claimed at once, and listens when the model is compiled."""
    with _bind(host, port, token) as listener:
        handler = Handler(Policy(checkpoint, precision, seed, embodiment), token)
        listener.listen()
        quiet = logging.Logger("websockets", logging.CRITICAL)  # which takes a health check for a failed handshake
        with server.serve(
            handler.converse, sock=listener, process_request=handler.admit, logger=quiet, compression=None,
            max_size=MAX_MESSAGE_BYTES, max_queue=1, create_connection=Connection,
            origins=None if token else [None],  # or any web page could reach it through a browser
        ) as running:  # fmt: skip
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, signal.default_int_handler)
            log.info("listening on ws://%s:%d", *listener.getsockname()[:2])
            try:
                running.serve_forever()
            except KeyboardInterrupt:
                handler.dismiss()


def _bind(host: str, port: int, token: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not token and not ipaddress.ip_address(address[0]).is_loopback:
            raise UserError(f"--host {host} is open to other machines; set EGOLAP_TOKEN, and give it to clients")
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None
    return listener


class Handler:
    def __init__(self, policy: Policy, token: str) -> None:
        policy.compile()
        self._policy, self._token, self._turn = policy, token, threading.Lock()
        self._clients: set[server.ServerConnection] = set()

    def admit(self, connection: server.ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = "".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
        if self._token and not hmac.compare_digest(given, f"Api-Key {self._token}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "give the server's token as the client's api_key\n")
        if len(self._clients) >= MAX_CLIENTS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"{MAX_CLIENTS} clients are connected\n")
        return None

    def converse(self, client: server.ServerConnection) -> None:
        """The server speaks first. An error is a text frame, and the connection stays open."""
        self._clients.add(client)
        previous: dict[str, float] = {}
        try:
            client.send(wire.pack(protocol.metadata(self._policy)))
            for frame in client:
                start = time.perf_counter()
                client.send(self._reply(frame, start, previous))
                previous = {"prev_total_ms": _since(start)}
        except ConnectionClosed:
            pass
        finally:
            self._clients.discard(client)

    def dismiss(self) -> None:
        for client in list(self._clients):
            client.close(CloseCode.GOING_AWAY)

    def _reply(self, frame: bytes | str, start: float, previous: dict[str, float]) -> bytes | str:
        try:
            request, mode = protocol.read_request(frame)
            with self._turn:
                began = time.perf_counter()
                (answer,) = self._policy.answer([request], mode)
        except UserError as error:
            return str(error)
        except Exception:
            log.exception("a request failed")
            return "the request failed; see the server's log"
        timings = {
            "policy_timing": {"infer_ms": _since(began)},
            "server_timing": {"infer_ms": _since(start)} | previous,
        }
        return wire.pack(protocol.write_reply(answer) | timings)


def _since(start: float) -> float:
    return 1000 * (time.perf_counter() - start)
