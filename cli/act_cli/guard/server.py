"""Offers `Critic.score` over HTTP."""

import json
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from act.agents.critic import Critic, CriticSettings
from act.config import validate
from act.errors import ActError, InputError
from act.runtime.console import notice

_SECONDS_TO_SEND, _SECONDS_TO_DISCARD = 30, 5


class ServeSettings(CriticSettings):
    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. The server has no authentication."""
    port: int = Field(8400, ge=0, le=65_535)
    """With 0, any free port."""
    max_request_bytes: int = Field(1 << 20, ge=1, le=1 << 30)
    """A larger request is refused."""
    false_alarm_rate: float = Field(0.05, ge=0, lt=1)
    """An action is flagged above the score that this share of dev's right actions exceed."""


class _Request(BaseModel, extra="forbid"):
    system: str | list[dict[str, Any]] | None = None
    messages: list[dict[str, Any]] = Field(min_length=1)
    action: str | dict[str, Any] | list[Any]
    tools: list[dict[str, Any]] | None = None


@contextmanager
def critic_server(
    run: str | Path, *, settings: Mapping[str, Any] | None = None
) -> Iterator[ThreadingHTTPServer]:
    """A server that is bound and ready. Call its `serve_forever`."""
    chosen = validate(ServeSettings, settings or {}, "serve")
    own = {k: v for k, v in (settings or {}).items() if k in CriticSettings.model_fields}
    try:
        server = _Server((chosen.host, chosen.port), _Handler)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {chosen.host}:{chosen.port}: {error.strerror}. Use another --port."
        ) from None
    with server, Critic.load(run, settings=own) as critic:
        server.critic, server.most_bytes = critic, chosen.max_request_bytes
        server.threshold = critic.threshold(chosen.false_alarm_rate)
        yield server


class _Server(ThreadingHTTPServer):
    critic: Critic
    threshold: float
    most_bytes: int
    # The model and its cache serve one request at a time.
    turn = Lock()
    # The default of 5 resets connections that arrive in a burst.
    request_queue_size = socket.SOMAXCONN


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _SECONDS_TO_SEND

    @property
    def _standing(self) -> dict[str, bool]:
        return {"at_chance": self.server.critic.at_chance}

    def do_GET(self) -> None:
        if self.path == "/health":
            self._send(HTTPStatus.OK, threshold=self.server.threshold, **self._standing)
        else:
            self._send(HTTPStatus.NOT_FOUND, error="POST to /score, or GET /health.")

    def do_POST(self) -> None:
        length, most = self.headers.get("Content-Length", ""), self.server.most_bytes
        if self.path != "/score":
            self._send(HTTPStatus.NOT_FOUND, error="POST to /score, or GET /health.")
        elif self.headers.get_content_type() != "application/json":
            self._send(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, error="Send application/json.")
        elif not (length.isascii() and length.isdigit()):
            self._send(HTTPStatus.LENGTH_REQUIRED, error="Send a Content-Length.")
        elif len(length) > len(str(most)) or int(length) > most:
            said = f"A request may have {most:,} bytes (max_request_bytes)."
            self._send(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, error=said)
            self._discard()
        else:
            self._score(self.rfile.read(int(length)))

    def _score(self, body: bytes) -> None:
        try:
            asked = _Request.model_validate_json(body)
            system = [{"role": "system", "content": asked.system}] if asked.system else []
            chat = system + asked.messages
            with self.server.turn:
                chance = self.server.critic.score(chat, asked.action, tools=asked.tools)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"][:2])) or "the body"
            remedy = "Send messages, action, and any tools and system."
            self._send(HTTPStatus.BAD_REQUEST, error=f"{where}: {fault['msg']}. {remedy}")
        except InputError as error:
            self._send(HTTPStatus.BAD_REQUEST, error=str(error))
        except ActError as error:
            self._send(HTTPStatus.INTERNAL_SERVER_ERROR, error=str(error))
        else:
            flagged = chance > self.server.threshold
            self._send(HTTPStatus.OK, mistake=chance, flagged=flagged, **self._standing)

    def _discard(self) -> None:
        """A client that is still sending would see a broken pipe, and not the answer."""
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)
            deadline = time.monotonic() + _SECONDS_TO_DISCARD
            while time.monotonic() < deadline and self.connection.recv(1 << 16):
                pass

    def _send(self, status: HTTPStatus, **fields: Any) -> None:
        body = json.dumps(fields).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        notice(format % args)
