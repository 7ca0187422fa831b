import json
import random

import pytest

from act.data.pairs import read_pairs
from act.data.records import Step
from act.data.tool_calls import parse_calls
from act.errors import InputError
from tests.logs.samples import SYSTEM, actions, anthropic, build, call, chat, openai, read, write


def test_openai_and_anthropic_logs_give_the_same_episode(tmp_path):
    logs = read(write(tmp_path, [openai(7)]))
    (episode,) = logs.episodes
    assert episode.steps == (
        Step("Refund 7, café.", 'order({"id": 7, "full": true})\nstock({"sku": "S7"})'),
        Step("paid 7\nnone left\nHurry.", 'refund({"id": 7})', results=("paid 7", "none left")),
        Step("", "Refunded 7.", results=("",)),
    )
    assert (episode.system, json.loads(episode.tools)) == (SYSTEM, openai(7)["tools"])
    assert +logs.left_out == {"thoughts": 1}
    assert read(write(tmp_path, [anthropic(7)])).episodes == [episode]


def test_a_chat_without_calls_in_a_tool_log_is_a_tool_episode(tmp_path):
    logs = read(write(tmp_path, [chat("Hi", "Hello"), openai(1), chat("Go", "Action: go")]))
    assert [episode.tools for episode in logs.episodes][::2] == ["[]", None]


def test_sharegpt_calls_and_api_requests(tmp_path):
    calls = json.dumps([{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {}}])
    turns = [("human", "Q"), ("function_call", calls), ("observation", '["x", "y"]'), ("gpt", "A")]
    reply = {"role": "assistant", "tool_calls": [call("f", {"a": 2}, "1")]}
    records = [
        {"conversations": [{"from": who, "value": text} for who, text in turns]},
        {"request": chat("R"), "response": {"choices": [{"message": reply}]}},
    ]
    first, second = read(write(tmp_path, records)).episodes
    assert actions(first) == ['f({"a": 1})\ng({})', "A"] and first.steps[1].results == ("x", "y")
    assert actions(second) == ['f({"a": 2})']


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("THOUGHT: My next action: east.\n ACTION: go east", "go east"),
        ("Thought:\nHm.\n\nAction:\nclick[a] \n\nThen I will buy.", "click[a]"),
        ("Thought: Hm. Action: go east", "go east"),
        ("<think>Action: no</think><action>go east</action>", "go east"),
        ("Think: Hm.\nAct: bash\n\n```\nls\n\npwd\n```", "bash\n\n```\nls\n\npwd\n```"),
    ],
)
def test_thoughts_are_kept_apart_from_actions(tmp_path, reply, action):
    logs = read(write(tmp_path, [chat("Task", reply)]))
    assert actions(logs.episodes[0]) == [action] and logs.left_out["thoughts"] == 1


RULES = "Be brief.\nUse the following format:\nThought:\nwhy\n\nAction:\nwhat\nNever lie."
EXAMPLE = ["Your task is A.", "Action: a", "Observation: done", "Action: stop"]
REAL = ["Your task is B.", "Action: b", "Observation: fine", "Action: c"]
INLINE = f"{RULES}\n---\nHere is an example.\nAction: a\n---\nNow, it's your turn. {REAL[0]}"


@pytest.mark.parametrize(
    ("texts", "counted"),
    [
        ([RULES, "OK", *EXAMPLE, *REAL], "few_shot_turns"),
        ([INLINE, *REAL[1:]], "few_shot_passages"),
    ],
)
def test_examples_and_reply_formats_are_left_out_and_counted(tmp_path, texts, counted):
    logs = read(write(tmp_path, [chat(*texts)]))
    assert logs.episodes[0].steps == (Step("Your task is B.", "b"), Step("fine", "c"))
    assert logs.episodes[0].system == "Be brief.\nNever lie."
    assert logs.left_out[counted] and logs.left_out["reply_formats"] == 1


def test_masked_turns_are_examples_at_the_start_and_unpaired_later(tmp_path):
    records = [chat(*EXAMPLE, f"Your task is {n}", f"go {n}", "no", f"go x{n}") for n in (1, 2)]
    for record in records:
        for index in (1, 3, 7):
            record["messages"][index]["loss"] = False
    data = build(tmp_path, records)
    assert [(p.expert, p.alternative) for p in data.pairs] == [("go 1", "go 2"), ("go 2", "go 1")]
    assert data.manifest["dropped"]["states"] == {"masked": 2}
    assert [e.targets() for e in read_pairs(data.folder).episodes.values()] == [[0], [0]]


def test_transcripts_in_both_styles(tmp_path):
    path = tmp_path / "log.txt"
    path.write_text(
        "Room.\n> think: hm\nOK.\n>go\nHall.\n> stop\n-----\n"
        "Question: q\nThought 1: hm\nAction 1: Search[q]\nObservation 1: r\nAction 2: Finish[r]\n"
    )
    assert [episode.steps for episode in read(path).episodes] == [
        (Step("Room.", "go"), Step("Hall.", "stop")),
        (Step("Question: q", "Search[q]"), Step("r", "Finish[r]")),
    ]


def test_failed_episodes_are_counted_and_a_scale_is_never_guessed(tmp_path):
    outcomes = [{"reward": 1}, {"reward": 0.5}, {"success": "false"}, {"status": "failed"}, {}]
    path = write(tmp_path, [chat("q", "a", id=n, **fields) for n, fields in enumerate(outcomes)])
    logs = read(path)
    assert [e.id for e in logs.episodes] == ["0", "4"] and logs.dropped_episodes == {"failed": 3}
    assert [e.id for e in read(path, min_score=0.5).episodes] == ["0", "1", "4"]
    with pytest.raises(InputError, match=r"line 1: the score 50 .* min_score"):
        read(write(tmp_path, [chat("q", "a", reward=50)]))


def test_ready_made_pairs_in_every_layout(tmp_path):
    def reply(arguments):
        return [{"role": "assistant", "tool_calls": [call("f", arguments, "1")]}]

    asked = chat("q1", "a1", "q2")["messages"]
    whole = {"chosen": chat("q", "yes")["messages"], "rejected": chat("q", "no")["messages"]}
    records = [
        {"prompt": "p", "chosen": "Thought: hm\nAction: open red door", "rejected": "open door"},
        {"prompt": asked, "chosen": reply({"a": "X"}), "rejected": reply({"a": "x"})},
        {"prompt": "q", **whole},
        {"chosen": "\n\nHuman: h\n\nAssistant: good", "rejected": "\n\nHuman: h\n\nAssistant: bad"},
        {"prompt": "s", "chosen": reply({"a": 1, "b": 2}), "rejected": reply({"b": 2, "a": 1})},
        {"prompt": "e", "chosen": "a", "rejected": ""},
    ]
    data = build(tmp_path, records)
    assert [(data.state(p).observation, p.expert, p.alternative) for p in data.pairs] == [
        ("p", "open red door", "open door"),
        ("q2", 'f({"a": "X"})', 'f({"a": "x"})'),
        ("q", "yes", "no"),
        ("h", "good", "bad"),
    ]
    assert {pair.origin for pair in data.pairs} == {"given"}
    dropped = data.manifest["dropped"]["alternatives"]
    assert dropped == {"given/same_as_expert": 1, "given/unparsable": 1}


def any_value(draw, depth=0):
    kind = draw.randrange(5 if depth < 3 else 3)
    if kind < 3:
        text = "".join(draw.choices('ab (){}"\\\n\u2028é😀', k=draw.randrange(6)))
        return [text, draw.randrange(-9, 9), draw.choice([None, True, 0.5])][kind]
    items = [any_value(draw, depth + 1) for _ in range(draw.randrange(3))]
    return items if kind == 3 else {str(any_value(draw, 3)): item for item in items}


@pytest.mark.parametrize("seed", range(5))
def test_any_calls_and_results_survive_reading(tmp_path, seed):
    draw = random.Random(seed)
    turns = [
        [(draw.choice("fg"), {"v": any_value(draw)}) for _ in range(draw.randint(1, 4))]
        for _ in range(30)
    ]
    messages = chat("q")["messages"]
    for calls in turns:
        made = [call(name, arguments, str(i)) for i, (name, arguments) in enumerate(calls)]
        results = [{"role": "tool", "tool_call_id": c["id"], "content": c["id"]} for c in made]
        messages += [{"role": "assistant", "tool_calls": made}, *draw.sample(results, len(made))]
    (episode,) = read(write(tmp_path, [messages])).episodes
    assert list(map(parse_calls, actions(episode))) == turns
    for calls, step in zip(turns, episode.steps[1:], strict=False):
        assert step.results == tuple(map(str, range(len(calls))))


def damage(value, draw):
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = draw.choice(keys)
    if isinstance(value[key], dict | list) and value[key] and draw.random() < 0.8:
        damage(value[key], draw)
    elif draw.random() < 0.3:
        del value[key]
    else:
        value[key] = any_value(draw)


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_record_is_read_or_counted_and_never_crashes(tmp_path, seed):
    draw = random.Random(seed)
    step = {"observation": "o", "action": "a", "admissible": ["a"], "score": "1.0"}
    kinds = [
        openai(1),
        anthropic(2),
        chat(RULES, "OK", *REAL, success=True),
        {"split": "id", "goal": "g", "tools": "[]", "steps": [step, step]},
        {"taskDescription": "g", "fold": "dev", "path": [step, step]},
        {"prompt": chat("q")["messages"], "chosen": chat("q", "a")["messages"], "rejected": "b"},
    ]
    records = json.loads(json.dumps(kinds * 100))
    for record in records:
        damage(record, draw)
    data = build(tmp_path, records, skip_broken=True, min_score=1)
    dropped = data.manifest["dropped"]["episodes"]
    assert dropped["broken"] and len(data.episodes) + sum(dropped.values()) == len(records)
