"""`egolap serve`: a websocket server for a policy, with one thread for each client."""

import base64
import contextlib
import hmac
import ipaddress
import logging
import signal
import socket
import threading
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import cast

from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.sync import server

from egolap import files, shutdown, wire
from egolap.errors import UserError
from egolap.policy import Policy
from egolap.serving import protocol
from egolap.serving.clients import PING_SECONDS, Clients, Connection

MAX_MESSAGE_BYTES = 32 << 20  # five raw 1080p images
STOP_SECONDS = 2  # that a stop waits for clients and requests
log = logging.getLogger(__name__)


def serve(
    checkpoint: files.PathLike,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str = "",
    precision: str = "float32",
    seed: int = 0,
    embodiment: str | None = None,
    top_speed: float | None = None,
    top_turn_rate: float | None = None,
    top_joint_speed: float | None = None,
    workspace: Sequence[float] | None = None,
    prompt: str | None = None,
    rows: int | None = None,
) -> None:
    """Serves a checkpoint until SIGINT or SIGTERM. The port is bound at once, and listens after compilation.

    `Policy` describes the limits, and `protocol.ClientOptions` `prompt` and `rows`.
    """
    with _bind(host, port, token) as listener:
        policy = Policy(
            checkpoint,
            precision,
            seed,
            embodiment,
            top_speed=top_speed,
            top_turn_rate=top_turn_rate,
            top_joint_speed=top_joint_speed,
            workspace=workspace,
        )
        policy.compile()
        clients = Clients()
        running = listen(listener, Handler(policy, token, clients, protocol.ClientOptions(prompt, rows)))
        # Its clients' threads are daemons too, so that none of them can keep the process alive.
        accepting = threading.Thread(target=running.serve_forever, daemon=True)
        accepting.start()
        try:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, signal.default_int_handler)
            log.info("listening on ws://%s:%d", *listener.getsockname()[:2])
            accepting.join()
        except KeyboardInterrupt:
            stopping = shutdown.Abandonable(target=_stop, args=(running, clients), daemon=True)
            stopping.start()
            stopping.join(STOP_SECONDS)


def listen(listener: socket.socket, handler: "Handler") -> server.Server:
    """Makes a websocket server on a bound socket. The caller runs it."""
    listener.listen()
    return server.serve(
        handler.converse,
        sock=listener,
        process_request=handler.admit,
        create_connection=Connection,
        origins=None if handler.token else [None],  # or any web page could reach it through a browser
        compression=None,
        max_size=MAX_MESSAGE_BYTES,
        max_queue=1,
        ping_interval=PING_SECONDS,
        ping_timeout=None,  # a busy client cannot answer pings; see `Clients`
        logger=logging.Logger("websockets", logging.CRITICAL),  # which takes a health check for a failed handshake
    )


def _stop(running: server.Server, clients: Clients) -> None:
    clients.close_all()
    running.shutdown()
    clients.wait()


def _bind(host: str, port: int, token: str) -> socket.socket:
    """Binds the port. Without a token, only a loopback address is allowed."""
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
    """Admits clients, and answers their requests."""

    def __init__(self, policy: Policy, token: str, clients: Clients, options: protocol.ClientOptions) -> None:
        self._policy, self._options = policy, options
        self.token = token
        self._clients = clients

    def admit(self, connection: server.ServerConnection, request: Request) -> Response | None:
        """Answers a health check, or refuses a bad token or a client too many. None lets the handshake go on."""
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if self.token and not hmac.compare_digest(_given_token(request), self.token.encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "give the server's token as the client's api_key\n")
        if not self._clients.admit(cast(Connection, connection)):
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"{self._clients.places} clients are connected\n")
        return None

    def converse(self, client: server.ServerConnection) -> None:
        """Sends a client the metadata, and then answers its requests until it leaves.

        An error is sent as a text frame, and the connection stays open.
        """
        previous: dict[str, float] = {}
        with contextlib.suppress(ConnectionClosed):
            client.send(wire.pack(protocol.metadata(self._policy)))
            for frame in client:
                start = time.perf_counter()
                client.send(self._reply(frame, start, previous))
                previous = {"prev_total_ms": _ms_since(start)}

    def _reply(self, frame: bytes | str, start: float, previous: dict[str, float]) -> bytes | str:
        try:
            reply = protocol.reply(self._policy, frame, self._options)
        except UserError as error:
            return str(error)
        except Exception:
            log.exception("a request failed")
            return "the request failed; see the server's log"
        timing = {"infer_ms": _ms_since(start)}
        return wire.pack(reply | {"policy_timing": timing, "server_timing": timing | previous})


def _given_token(request: Request) -> bytes:
    """Reads a client's `api_key`, or else the password in its address, since openpi's scripts take only a host."""
    scheme, _, given = (
        "".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape").partition(b" ")
    )
    if scheme == b"Basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(given).partition(b":")[2]
    return given if scheme == b"Api-Key" else b""


def _ms_since(start: float) -> float:
    return 1000 * (time.perf_counter() - start)
