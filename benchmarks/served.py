"""Whether an export, behind a real server, gives the plain `openai` client act's own actions.

python -m benchmarks.served RUN --server llama.cpp --server transformers
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import urlopen

import openai

import act
from act.agents.policy import PolicyAgent
from act.data.pairs import read_pairs
from act.data.records import State, normalise
from act.data.runs import Run
from act.data.tool_calls import format_calls, parse_calls
from act.prompts.messages import messages

SERVERS = {"llama.cpp": "gguf", "transformers": "merged"}
_SECONDS_TO_START = 240


@contextmanager
def serving(server: str, export: Path) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    commands = {
        "llama.cpp": ["llama-server", "-m", str(export / "model.gguf"), "--jinja", "-np", "1"],
        "transformers": [str(Path(sys.executable).with_name("transformers")), "serve", str(export)],
    }
    command = [*commands[server], "--host", "127.0.0.1", "--port", port]
    with (export.parent / f"{server}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        _wait(process, f"http://127.0.0.1:{port}/health", Path(log.name))
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
            yield client
    finally:
        process.kill()
        process.wait()


def _wait(process: subprocess.Popen[bytes], url: str, log: Path) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urlopen(url, timeout=5):
            return
        time.sleep(0.5)
    raise RuntimeError(f"The server did not start:\n{log.read_text()[-2000:]}")


def served_action(client: openai.OpenAI, model: str, state: State) -> str | None:
    """A call counts only if it comes as `tool_calls`, and not as text."""
    chat: Any = messages(replace(state, admissible=None), native=True)
    for call in (call for message in chat for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    tools = json.loads(state.tools or "[]")
    try:
        done = client.chat.completions.create(
            model=model, messages=chat, tools=tools, temperature=0, max_tokens=128
        )
    except (openai.BadRequestError, openai.InternalServerError):
        # This is how these servers report a call that they cannot parse.
        return None
    reply: Any = done.choices[0].message
    calls = [
        (one.function.name, json.loads(one.function.arguments)) for one in reply.tool_calls or ()
    ]
    said = (reply.content or "").strip()
    return format_calls(calls) or (None if parse_calls(said) else said or None)


def compare(run: Path, servers: Sequence[str], count: int) -> Iterator[dict[str, Any]]:
    episodes = read_pairs(Run.open(run).data).episodes_in("id")
    states = [episode.state(step) for episode in episodes for step in episode.targets()][:count]
    with PolicyAgent.open(str(run), {"dtype": "fp32"}) as agent:
        own = agent.act(states)
    for server in servers:
        with TemporaryDirectory() as scratch:
            export = act.export(run, Path(scratch, "agent"), settings={"format": SERVERS[server]})
            with serving(server, export) as client:
                served = [served_action(client, str(export), state) for state in states]
        both = list(zip(own, served, strict=True))
        differing = [(a, b) for a, b in both if not a or normalise(a) != normalise(b or "")]
        calls = sum(bool(parse_calls(action or "")) for action in served)
        counts = {"states": len(states), "equal": len(both) - len(differing), "tool_calls": calls}
        yield {"server": server, **counts, "differing": differing}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--server", action="append", choices=SERVERS)
    parser.add_argument("--states", type=int, default=200)
    options = parser.parse_args()
    for row in compare(options.run, options.server or list(SERVERS), options.states):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
