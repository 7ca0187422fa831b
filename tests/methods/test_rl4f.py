"""RL4F."""

import hashlib
import random
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

import act
from act.data.chats import turns
from act.data.provenance import Provenance
from act.data.questions.folder import write_questions
from act.data.questions.question import Attempt, Question
from act.methods.rl4f import stage
from act.methods.rl4f import task_model as repair
from act.methods.rl4f.preconditions import misses_errors
from act.methods.rl4f.stage import gain
from act.rewards import sorting
from act_cli.study import run_recipe
from act_data_builders import build_questions
from tests.support import tiny
from tests.support.marks import long_but
from tests.support.run_folders import metrics
from tests.support.stand_in import serving
from tests.support.teaching import assert_resumes_exactly, taught, totals

COLOURS = ("blue", "green", "red")
ANSWERS = dict(zip(("Enter", "Lock", "Open"), COLOURS, strict=True))


@pytest.mark.parametrize(
    ("before", "after", "reward"), [(0.8, 0.5, -0.3), (0.5, 0.8, 0.3), (0.9, 1, 1), (1, 1, 1)]
)
def test_the_reward_for_sorting(before, after, reward):
    assert gain(before, after) == pytest.approx(reward)


def test_following_the_sorting_critiques_always_ends_on_the_answer():
    def follow(words, critique):
        match critique.rstrip(".").split():
            case ["Replace", old, "with", new]:
                words[words.index(old)] = new
            case ["Remove", word] | ["Write", word, "once"]:
                words.remove(word)
            case ["Add", word]:
                words.append(word)
            case ["Start", "with", word]:
                words.insert(0, words.pop(words.index(word)))
            case ["Put", word, "after", other]:
                words.remove(word)
                words.insert(words.index(other) + 1, word)

    draws = random.Random(0)
    for question in islice(sorting.generate(2, 12, seed=0), 200):
        assert sorted(question.text.split()[2:]) == question.answer.split()
        assert (question.critique == "It is correct.") == (question.attempt == question.answer)
        words = draws.choices([*question.attempt.split(), "xylem"], k=draws.randint(0, 12))
        for _ in range(40):
            follow(words, sorting.critique(" ".join(words), question.answer))
        assert " ".join(words) == question.answer


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Questions whose example critiques are wrong half the time, and an obedient task model."""

    def lessons(renderer):
        for text in ANSWERS:
            yield renderer.alone(turns(text), False), "black"
            for told in ("", *COLOURS):
                chat = repair._chat(repair._REVISE, [], repair.shown(text, "black", told))
                yield renderer.alone(chat, False), told or "black"

    folder = tmp_path_factory.mktemp("rl4f")
    train = [
        Question(t, a, attempt="black", critique=c)
        for t, a in ANSWERS.items()
        for c in (*COLOURS, a)
    ]
    test = [Question(t, a, attempt="black", critique=a) for t, a in ANSWERS.items()]
    manifest = {"checker": "exact", "env_label": "colours"}
    data = write_questions(folder / "q", {"train": train, "id": test}, manifest).folder
    settings = tiny.FAST_ON_QUESTIONS | {
        "task_model": str(taught(folder / "task", lessons, 90)),
        "shots": 0,
    }
    settings |= {"max_answer_tokens": 4, "max_critique_tokens": 4, "episodes_per_step": 12}
    return data, settings | {"warm_start_learning_rate": 5e-3, "learning_rate": 5e-4}


@pytest.mark.long
def test_ppo_beats_the_warm_start_and_leaves_the_task_model_alone(
    toy, tiny_model, tmp_path, monkeypatch
):
    data, settings = toy
    models, init = [], repair.TaskModel.__init__

    def fingerprint(generator):
        weights = torch.cat([weight.flatten() for weight in generator.model.module.parameters()])
        return hashlib.sha256(weights.float().numpy().tobytes()).digest()

    def noted(self, generator, *rest):
        models.append((generator, fingerprint(generator)))
        init(self, generator, *rest)

    monkeypatch.setattr(repair.TaskModel, "__init__", noted)
    settings = settings | {"warm_start_steps": 40, "steps": 40, "value_learning_rate": 5e-4}
    run = act.train("rl4f", data, tmp_path / "r", model=tiny_model, settings=settings)
    rows = [row for row in metrics(run) if "reward" in row]
    first, last = (sum(r["reward"] for r in some) / 5 for some in (rows[:5], rows[-5:]))
    assert last > 0.8 and last - first > 0.25
    assert rows[0]["kl"] == pytest.approx(0, abs=1e-4) and rows[-1]["kl"] > 0.1
    errors = [row["loss"] for row in metrics(run) if row["role"] == "value"]
    assert errors[-1] < errors[0] / 2
    assert sum(errors[-20:]) < sum(errors[:20]) / 2
    assert fingerprint(models[0][0]) == models[0][1]
    # A tiny writer can only learn its three questions by heart, so here they pass as held out.
    monkeypatch.setattr(Provenance, "held_out_questions", lambda *_: ([True] * len(ANSWERS), 0))
    assert totals(run, rounds=2) == {
        "answer_accuracy": 1,
        "answer_accuracy_0": 0,
        "answer_accuracy_1": 1,
    }
    with act.CritiqueWriter(run) as writer:
        assert writer.repair("Lock", "black", lambda *texts: "/".join(texts)) == "Lock/black/green"


@pytest.mark.parametrize("after_updates", long_but([2, 12], 2))
def test_it_resumes_exactly_in_either_phase(after_updates, toy, tiny_model, tmp_path):
    settings = toy[1] | {"warm_start_steps": 3, "steps": 3, "checkpoint_every": 2}
    assert_resumes_exactly("rl4f", toy[0], tiny_model, settings, tmp_path, after_updates)


def test_requests_are_capped_and_never_repeated(toy, tiny_model, tmp_path, monkeypatch):
    settings = toy[1] | {"task_model": "openai:x", "warm_start_steps": 0, "steps": 2}
    with serving(tiny_model) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
        server.chat = lambda _: {"content": "red"}
        with pytest.raises(act.ActError, match="max_requests"):
            capped = settings | {"max_requests": 20}
            act.train("rl4f", toy[0], tmp_path / "r", model=tiny_model, settings=capped)
        assert len(server.requests) == 3 + 12
        act.train("rl4f", toy[0], tmp_path / "r", settings={"max_requests": 27}, resume=True)
    assert (
        len(server.requests) == len({str(body["messages"]) for _, body, _ in server.requests}) == 27
    )
    assert not any(b"sk-secret" in path.read_bytes() for path in tmp_path.rglob("*.json*"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"task_model": None}, "help the task model with 0 of 3.*task_model"),
        (
            {"warm_start_steps": 1, "warm_start_learning_rate": 1e-9},
            "help with 0 of 3.*warm_start_steps",
        ),
        ({"warm_start_steps": 60, "temperature": 0.1}, None),
    ],
)
def test_ppo_begins_only_if_a_critique_can_earn_something(change, words, toy, tiny_model, tmp_path):
    asked = [Question(t, a, attempt="black", critique=a) for t, a in ANSWERS.items()]
    manifest = {"checker": "exact", "env_label": "colours"}
    data = write_questions(tmp_path / "q", {"train": asked, "dev": asked}, manifest).folder
    settings = toy[1] | {"steps": 1} | change
    settings["task_model"] = settings["task_model"] or str(tiny_model)
    with pytest.raises(act.ActError, match=words) if words else nullcontext():
        act.train("rl4f", data, tmp_path / "r", model=tiny_model, settings=settings)
    assert any("reward" in row for row in metrics(tmp_path / "r")) == (words is None)


def test_a_writer_that_always_says_the_same_has_found_no_error():
    asked = [Question(text, "red") for text in ANSWERS]
    model = SimpleNamespace(
        first=lambda questions: [Attempt(question, "black") for question in questions],
        revise=lambda attempts, critiques: list(map(Attempt, asked, critiques)),
    )
    checker = SimpleNamespace(scores=lambda cases: [q.answer == text for q, text in cases])

    def unmet(*said):
        written = [SimpleNamespace(text=text) for text in said]
        return misses_errors(model, checker, asked, lambda _: written)

    assert "help with 0 of 3" in unmet("red", "red", "red") and not unmet("red", "blue", "blue")


def test_an_answer_that_was_right_anyway_earns_its_critique_no_advantage(
    toy, tiny_model, tmp_path, monkeypatch
):
    asked = [Question("Open", answer, attempt="red", critique="red") for answer in ("red", "blue")]
    data = write_questions(tmp_path / "q", {"train": asked}, {"checker": "exact", "env_label": "c"})
    given, examples = [], stage.ppo_examples
    monkeypatch.setattr(stage, "ppo_examples", lambda *a: given.extend(a[0]) or examples(*a))
    monkeypatch.setattr(repair.TaskModel, "revise", lambda _, attempts, __: list(attempts))
    settings = toy[1] | {"steps": 1, "warm_start_steps": 0, "first_answers": "given"}
    run = act.train("rl4f", data.folder, tmp_path / "r", model=tiny_model, settings=settings)
    assert [rollout.reward for rollout in given] == [0, 0] and metrics(run)[0]["reward"] == 0.5


@pytest.mark.parametrize("task", sorting.TASKS)
def test_every_generated_task_has_gold_critiques(task, tmp_path):
    data = build_questions(tmp_path / "q", {"generate": task, "questions": 1, "train_questions": 1})
    (question,) = data.questions_in("id")
    assert repair.rule_of(data)([Attempt(question, question.answer)]) == ["It is correct."]


def test_the_baselines(toy, tiny_model):
    data, trained = toy
    asked = {key: trained[key] for key in ("task_model", "shots", "max_answer_tokens")}
    given = asked | {"first_answers": "given"}
    found = {
        feedback: totals(tiny_model, data, **given, feedback=feedback)["answer_accuracy"]
        for feedback in ("none", "gold")
    }
    assert found["none"] == 0 and found["gold"] == 1
    with pytest.raises(act.InputError, match="about its own attempts"):
        totals(tiny_model, data, **asked, feedback="gold")


def test_the_prompts_of_retrieved_and_self_written_critiques(tiny_model, tmp_path, monkeypatch):
    train = [
        Question(f"Sort {word}", word, attempt="x", critique=f"{verb} {word}.")
        for verb, word in (("Add", "pear"), ("Keep", "plum"), ("Find", "fig"))
    ]
    splits = {"train": train, "id": [Question("Order fig", "SECRET", attempt="y")]}
    data = write_questions(tmp_path / "q", splits, {"checker": "exact", "env_label": "f"}).folder
    asked = {"task_model": "openai:x", "first_answers": "given", "shots": 1}
    with serving(tiny_model) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        server.chat = lambda _: {"content": "Mine."}
        for feedback in ("retrieved", "self"):
            totals("openai:x", data, **asked, feedback=feedback)
    shot, case = "Sort pear\nAttempt: x", "Order fig\nAttempt: y"
    assert [[m["content"] for m in body["messages"][1:]] for _, body, _ in server.requests] == [
        [f"{shot}\nFeedback: Add pear.", "pear", f"{case}\nFeedback: Find fig."],
        [shot, "Add pear.", case],
        [f"{shot}\nFeedback: Add pear.", "pear", f"{case}\nFeedback: Mine."],
    ]


def test_a_task_model_that_only_thinks_is_refused(toy, tiny_model, monkeypatch):
    with serving(tiny_model) as server, pytest.raises(act.ActError, match="tokens thinking"):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        server.chat = lambda _: {"content": "<think>Hm", "finish_reason": "length"}
        totals("openai:x", toy[0], task_model="openai:x", feedback="none")


@pytest.mark.long
def test_a_recipe_on_generated_questions(toy, tiny_model, tmp_path):
    asked = (
        f"task_model = '{tiny_model}', max_answer_tokens = 2, max_critique_tokens = 2, shots = 2"
    )
    (tmp_path / "r.toml").write_text(f"""
        model = '{tiny_model}'
        splits = ["id"]
        primary = "answer_score"
        data = {{ kind = "questions", generate = "sorting", questions = 6, train_questions = 8 }}
        stages.rl4f = {{ steps = 1, precondition_items = 0, {asked} }}
        arms.self = {{ stages = [], eval = {{ feedback = "self" }} }}
        arms.none = {{ stages = [], eval = {{ feedback = "none" }}, versus = ["self"] }}
        arms.rl4f = {{ stages = ["rl4f"], versus = ["self"] }}
    """)
    run_recipe(tmp_path / "r.toml", tmp_path / "out")
    text = act.report(tmp_path / "out", tmp_path / "r.md").read_text()
    assert (
        "no measurable difference between rl4f and self" in text and "neither was trained" in text
    )
