"""Requests to an OpenAI-compatible server: bounded in number, time and retries."""

import os
from collections.abc import Callable, Iterable
from multiprocessing.pool import ThreadPool
from threading import Event
from typing import Any, TypeVar

import openai
from pydantic import ValidationError

from act.config.settings import RequestSettings
from act.errors import ActError

T = TypeVar("T")
R = TypeVar("R")

_SHOWN_CHARS = 300


class RefusedError(ActError):
    """The server answered with an error's status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """The key comes from the environment variable `key_name`. Without `url`, OpenAI's client
    reads OPENAI_BASE_URL, and else uses its own address."""

    def __init__(self, url: str | None, key_name: str, settings: RequestSettings) -> None:
        self._key_name, self._key, self._settings = key_name, os.environ.get(key_name), settings
        # The client reads these from the environment, and they are meant for another server.
        ambient = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
        names = [line.partition(":")[0].strip() for line in ambient]
        unsent: Any = dict.fromkeys([*names, "OpenAI-Organization", "OpenAI-Project"], openai.omit)
        own = {"Authorization": f"Bearer {self._key or 'none'}"}
        self._client = openai.OpenAI(
            base_url=url,
            # The client insists on one, and a local server often wants none.
            api_key=self._key or "none",
            default_headers=unsent | own if url else None,
            timeout=settings.request_timeout_seconds,
            max_retries=settings.request_retries,
        )
        self.url = str(self._client.base_url.copy_with(userinfo=b"", query=None)).rstrip("/")

    def close(self) -> None:
        self._client.close()

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Nothing more is sent after a failure or Ctrl-C, and neither waits for an answer."""
        ended = Event()

        def attempt(numbered: tuple[int, T]) -> tuple[int, R] | None:
            if ended.is_set():
                return None
            try:
                return numbered[0], request(numbered[1])
            except Exception:
                ended.set()
                raise

        # Unlike an executor's, this pool's threads do not hold the process open.
        with ThreadPool(self._settings.concurrent_requests) as threads:
            try:
                done = dict(filter(None, threads.imap_unordered(attempt, enumerate(items))))
            finally:
                ended.set()
        return [done[index] for index in range(len(done))]

    def ask(self, path: str, body: Any, read: Callable[[str], R]) -> R:
        """Posts `body`, or gets `path` without one. `read` raises ValueError for nonsense."""
        tries = self._settings.request_retries + 1
        for _ in range(tries):
            try:
                return read(self._send(path, body))
            except ValidationError as error:
                fault = error.errors()[0]
                reason = f"{'.'.join(map(str, fault['loc'])) or 'the body'}: {fault['msg']}"
            except ValueError as error:
                reason = str(error)
        raise ActError(
            f"{self.url}{path} gave {tries} unusable answers ({reason}). Check what it serves."
        )

    def _send(self, path: str, body: Any) -> str:
        """OpenAI's client does the retrying here, with back-off and by `Retry-After`."""
        where = f"{self.url}{path}"
        try:
            if body is None:
                return self._client.get(path, cast_to=str)
            return self._client.post(path, body=body, cast_to=str)
        except openai.APITimeoutError:
            raise ActError(
                f"{where} timed out on every try. Check the server, lower concurrent_requests, or "
                "raise request_timeout_seconds."
            ) from None
        except openai.APIConnectionError:
            raise ActError(f"Cannot reach {where}. Check that the server is running.") from None
        except openai.APIStatusError as error:
            said = " ".join(error.response.text.split())
            said = (said.replace(self._key, "[key]") if self._key else said)[:_SHOWN_CHARS]
            remedy = {
                401: f" Set {self._key_name}.",
                429: " Lower concurrent_requests, or raise request_retries.",
            }.get(error.status_code, "")
            message = f"{where} answered {error.status_code}: {said.rstrip('.')}.{remedy}"
            raise RefusedError(message, error.status_code) from None
