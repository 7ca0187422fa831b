"""Each way in which a server's reply can fail has its own deadline, remedy or count."""

import socket
import threading
import time
from contextlib import closing, suppress

import pytest

import act
from act.config.settings import ModelSettings
from act.data.chats import turns
from act.inference.endpoint import Endpoint
from act.inference.protocol import SamplingParams
from tests.stand_in import serving


@pytest.fixture
def server(tiny_model, monkeypatch):
    with serving(tiny_model) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        server.chat = lambda _: {"content": "Yes."}
        yield server


def ask(count=1, **settings):
    with closing(Endpoint("x", ModelSettings(concurrent_requests=1, **settings))) as endpoint:
        return endpoint.answer([turns("?")] * count, SamplingParams(50), think=True)


def test_the_timeout_bounds_an_answer_that_trickles(monkeypatch):
    def trickle():
        with suppress(OSError), listener.accept()[0] as client:
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n")
            for _ in range(100):
                time.sleep(0.1)
                client.sendall(b" ")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{listener.getsockname()[1]}/v1")
        started = time.monotonic()
        with pytest.raises(act.ActError, match="timed out"):
            ask(request_timeout_seconds=1, request_retries=0)
    assert time.monotonic() - started < 6


def test_a_key_is_trimmed(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-1\r\n")
    ask()
    assert server.requests[0][2] == "Bearer sk-1"


def test_a_spent_quota_is_named_and_not_tried_again(server):
    server.faults = [lambda *_: (429, {"error": {"code": "insufficient_quota"}})]
    with pytest.raises(act.ActError, match="quota is used up"):
        ask()
    assert len(server.requests) == 1


def test_a_model_that_refuses_a_temperature_is_asked_without_one(server, capsys):
    refusal = {"error": {"message": "Unsupported value: 'temperature' does not support 0."}}
    server.faults = [lambda *_: (400, refusal)]
    assert [reply.text for reply in ask(2)] == ["Yes."] * 2
    assert ["temperature" in body for _, body, _ in server.requests] == [True, False, False]
    assert "takes no temperature" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("message", "reason", "tokens", "cause"),
    [
        ({"refusal": "No."}, "stop", 2, "refused by the model"),
        ({"content": "Som"}, "content_filter", 2, "stopped by a content filter"),
        ({"reasoning_content": "Hm"}, "length", 50, "all thought"),
        ({"content": "<think>Hm</think>"}, "stop", 9, "all thought"),
        ({"content": "Som"}, "length", 20, "cut by the model's context"),
        ({"content": "Som"}, "length", 50, "cut by the limit on their tokens"),
    ],
)
def test_a_failed_reply_is_counted_by_its_cause(message, reason, tokens, cause, server, capsys):
    choice = {"message": message, "finish_reason": reason}
    server.faults = [
        lambda *_: (200, {"choices": [choice], "usage": {"completion_tokens": tokens}})
    ]
    ask(2)
    assert f"1 replies of x failed: 1 {cause}." in capsys.readouterr().err
