"""What a guard of a tool-calling agent meets, and training never does."""

import json

import pytest
from openai.types.chat import ChatCompletionMessage

import act
from act.data.pairs import read_pairs
from act.envs import ToolEnv, ToolTask
from act.envs.checked import open_checked
from act_cli.guard import review_log
from act_data_builders import build_pairs
from tests.test_live_tools import ORDERS

EXACT = {"dtype": "fp32"}
QUIET = EXACT | {"suggestions": 0}


def calling(arguments):
    function = {"name": "get_order", "arguments": arguments}
    return {
        "role": "assistant",
        "tool_calls": [{"id": "a", "type": "function", "function": function}],
    }


CHAT = [
    {"role": "system", "content": "You work at a help desk."},
    {"role": "user", "content": "Please cancel order A1."},
    calling('{"order": "A1"}'),
    {"role": "tool", "tool_call_id": "a", "content": "shipped"},
    {"role": "assistant", "content": "It has shipped."},
]


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    data = build_pairs(folder / "pairs", {"env": ORDERS, "episodes": 4})
    settings = {"judge": "pointwise", "steps": 2, "dtype": "fp32"}
    return act.train("critic", data, folder / "run", model=tiny_model, settings=settings)


@pytest.fixture(scope="module")
def tools(run):
    return json.loads(read_pairs(run.parent / "pairs").episodes_in("dev")[0].tools)


@pytest.fixture
def guard(run):
    with act.Critic.load(run, settings=EXACT) as critic:
        yield critic


def test_what_a_chat_lacks_comes_from_training_with_a_notice(run, guard, tools, capsys):
    whole = guard.score(CHAT[:2], "No.", tools=tools)
    assert guard.score(CHAT[:2], "No.", tools=tools[:1]) != pytest.approx(whole, abs=1e-6)
    assert guard.score(CHAT[1:2], "No.") == pytest.approx(whole, abs=1e-6)
    said = capsys.readouterr().err
    assert "lists no tools" in said and "no system prompt" in said
    (row,) = review_log([[CHAT[1], {"role": "assistant", "content": "No."}]], run, settings=QUIET)
    assert row["mistake"] == pytest.approx(whole, abs=1e-6)


@pytest.mark.parametrize(
    "action",
    [
        calling('{"order": A1'),
        '<tool_call>{"name": "get_order", "arguments": {"order": A1}}</tool_call>',
        'get_order({"order": A1})',
        'get_order(order="A1")',
    ],
)
def test_a_malformed_call_in_any_form_is_a_mistake(action, guard, tools):
    assert guard.score(CHAT[:2], action, tools=tools) == 1


def test_odd_replies_get_the_score_of_their_plain_forms(guard):
    old = ChatCompletionMessage(
        role="assistant", function_call=CHAT[2]["tool_calls"][0]["function"]
    )
    for odd, usual in ((old, CHAT[2]), ("hi \ud83d", "hi \ufffd")):
        assert guard.score(CHAT[:2], odd) == pytest.approx(guard.score(CHAT[:2], usual), abs=1e-6)
    assert 0 < guard.score(CHAT[:2], "Thought: it is pending.\nIt is cancelled.") < 1
    assert guard.score(CHAT[:2], 'run({"name": "ls", "arguments": "-l"})') < 1


def test_a_review_ranks_malformed_and_interrupted_calls(run):
    broken = [*CHAT[:2], calling('{"order": A1'), *CHAT[3:]]
    interrupted = [*CHAT[:3], {"role": "user", "content": "Stop."}, CHAT[4]]
    rows = review_log([broken, interrupted], run, settings=QUIET)
    assert [row["mistake"] == 1 for row in rows] == [True, False, False, False]


def test_a_review_joins_a_line_for_each_request(run):
    rows = review_log([CHAT[:3], CHAT], run, settings=QUIET)
    assert [(row["episode"], row["step"]) for row in rows] == [(1, 0), (1, 1)]


def test_a_miswritten_call_gets_an_error_and_the_episode_goes_on():
    env = open_checked(ORDERS, None)
    env.reset(env.tasks("id")[0])
    seen = env.step('get_order(order="A330")')
    assert not seen.done and seen.text.startswith("Error: that call cannot be read")
    assert env.step('get_order({"order": "Z"})').text == "Error: 'Z' was not found."


def test_an_argument_named_state_is_refused():
    def set_address(city: str, state: str) -> str:
        return f"{city}, {state}"

    with pytest.raises(act.InputError, match="`state` of set_address"):
        ToolEnv([set_address], {"train": [ToolTask("a", ["Move."])]}, lambda *_: 0)
