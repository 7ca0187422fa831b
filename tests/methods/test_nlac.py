"""NLAC."""

import json
import random
import re
import shutil
from collections import Counter
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import act
from act.config.settings import ModelSettings
from act.data.chats import turns
from act.data.questions.folder import write_questions
from act.data.questions.question import Question
from act.data.records import Episode, Step
from act.inference.loading import open_generator
from act.inference.protocol import SamplingParams
from act.methods.nlac import episodes
from act.methods.nlac.replay_buffer import ReplayBuffer
from act.methods.nlac.settings import NlacSettings
from act.prompts.messages import tagged
from act.runtime.files import read_jsonl
from act.training import checkpoints
from act_data_builders import PairSettings, build_pairs
from tests.support.run_folders import metrics, weights
from tests.support.stand_in import serving
from tests.support.teaching import (
    assert_resumes_exactly,
    state_after,
    taught,
    totals,
    trained_texts,
)
from tests.support.tiny import FAST
from tests.toy_env import Chain

COLOURS = ("red", "blue")
LOST = "It ends. Outcome: score 0."
SMALL = FAST | {"max_reply_tokens": 56, "observation_chars": 0, "eval_episodes": 1}
SMALL |= {"precondition_items": 0, "critic_only_steps": 0}
# Enough that an episode which is lost at its last step is played, and replayed.
SOME_LOST = {"episodes_per_step": 5, "replays_per_step": 12}


def lessons_of(foresee):
    """Those of a model that leans to blue, and refines at random."""

    def lessons(renderer):
        for actions in (way for depth in range(3) for way in product(COLOURS, repeat=depth)):
            state = state_after(*actions)
            for colour in ("red", "red", "blue", "blue", "blue", "blue"):
                yield renderer.acting(state), tagged(colour)
            for colour, other in product(COLOURS, COLOURS):
                future = foresee(state.observation, colour)
                refine = episodes._REFINE.format(colour, f"{LOST} Change it.")
                yield renderer.asking(state, refine, False), tagged(other)
                yield renderer.asking(state, episodes._PREDICT.format(colour), False), future

    return lessons


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """The pairs, and a model that expects to lose whatever it does."""
    folder = tmp_path_factory.mktemp("chain")
    settings = PairSettings(env="tests.toy_env:Chain", alternatives=["admissible"])
    pairs = build_pairs(folder / "pairs", settings).folder
    return pairs, taught(folder / "model", lessons_of(lambda *_: LOST), 60, per_step=24)


def predictions(run, state):
    with open_generator(run, ModelSettings(dtype="fp32")) as generator:
        asked = [(state, episodes._PREDICT.format(colour)) for colour in COLOURS]
        return [
            reply.text for reply in generator.ask(asked, SamplingParams(56, temperature=0), False)
        ]


@pytest.mark.slow
def test_the_backup_carries_the_outcome_to_the_first_state_and_the_policy_improves(chain, tmp_path):
    """The model starts with wrong forecasts, and a frozen copy of it proposes the refinements."""

    def foresee(seen, colour):
        score = 10 * (1 + COLOURS.index(colour) + 2 * seen.endswith("green"))
        return f"It ends. Outcome: score {score} in 1 steps."

    phrases = [Chain.system, *episodes._PREDICT.split(" {}"), " Outcome: score", "It ends.", "Then"]
    phrases += [" steps.", " 100", " 0", " in", "<action>", "</action>", "You considered:"]
    phrases += ["\nCritique:", " Change it.", episodes._REFINE.rpartition("{}")[2]]
    pairs, model = chain[0], taught(tmp_path / "model", lessons_of(foresee), 150, 24, phrases)
    settings = SMALL | {"steps": 280, "critic_only_steps": 100, "eval_every": 1000}
    settings |= {"episodes_per_step": 8, "replays_per_step": 12, "max_reply_tokens": 16}
    settings |= {"teacher": str(model), "templates": True, "check_refinements": True}
    run = act.train(
        "nlac", pairs, tmp_path / "r", model=model, settings=settings | {"refinements": 3}
    )
    assert totals(model, pairs, measures=["live"], episodes=1)["success"] == 0
    assert totals(run, episodes=1)["success"] == 1
    assert sum(row.get("changed", 0) for row in metrics(run)) > 0
    red, blue = predictions(run, state_after())
    assert red == "Then red. Outcome: score 100 in 3 steps." and blue.endswith("score 0.")


def test_replay_follows_priorities_and_forgets_the_oldest():
    def episode(name, steps=1):
        return Episode(name, "train", "", (Step("", "a"),) * steps)

    def shares(memory):
        draws = random.Random(0)
        drawn = Counter(memory.sample(1, 1, draws)[0].episode.id for _ in range(4000))
        return {name: count / 4000 for name, count in drawn.items()}

    for exponent, share in ((0, 1 / 2), (0.5, 3 / 4), (1, 9 / 10)):
        memory = ReplayBuffer(3, exponent)
        memory.add([episode("easy"), episode("hard")])
        for one in memory.sample(99, 1, random.Random(0)):
            one.prioritise(9 if one.episode.id == "hard" else 1)
        assert shares(memory)["hard"] == pytest.approx(share, abs=0.03)
    memory.add([episode("new", steps=2)])
    assert shares(memory) == pytest.approx({"hard": 1 / 3, "new": 2 / 3}, abs=0.03)


@pytest.mark.long
def test_the_target_trails_and_priorities_are_losses(chain, tmp_path):
    pairs, model = chain
    settings = SMALL | SOME_LOST | {"steps": 2, "checkpoint_every": 1, "keep_checkpoints": 3}
    run = act.train("nlac", pairs, tmp_path / "r", model=model, settings=settings)
    target = load_file(model / "model.safetensors")
    for step in (1, 2):
        stored = load_file(next(run.glob(f"checkpoints/step_00000{step}/policy/*.safetensors")))
        target = {n: 0.8 * old + 0.2 * stored[f"{n}/weight"] for n, old in target.items()}
        for name, expected in target.items():
            torch.testing.assert_close(stored[f"{name}/copy_target"], expected)
            assert not stored[f"{name}/weight"].allclose(expected)
    memory = json.loads((run / "checkpoints/step_000001/state.json").read_text())["stage"]["memory"]
    # The model already predicts a lost last step, and has never written a backup.
    ended = [entry for entry in memory if entry["episode"]["end_reason"] == "done"]
    first, _, last = min(ended, key=lambda entry: entry["priorities"][-1])["priorities"]
    assert last < 0.5 and first > 1


def test_the_backup_asks_the_target_and_not_the_model(chain, tmp_path, monkeypatch):
    from act.training.learner import Learner

    def ruin(self, name, _share):
        for weight in self.copies[name]:
            weight.zero_()

    monkeypatch.setattr(Learner, "blend", ruin)
    settings = SMALL | {"steps": 2, "learning_rate": 1e-6}
    run = act.train("nlac", chain[0], tmp_path / "r", model=chain[1], settings=settings)
    before, after = (row for row in metrics(run) if "targets" in row)
    assert before["played_targets"] == after["unusable_targets"] == 0
    assert 3 * after["played_targets"] == 2 * after["targets"] > 0


def test_the_warm_start_is_written_from_real_episodes(chain, tmp_path):
    """Only red, red, red wins, so what replaces a losing action is always red."""
    settings = SMALL | {"steps": 1, "critic_only_steps": 1, "episodes_per_step": 16}
    settings["replays_per_step"] = 64
    with trained_texts() as seen:
        act.train("nlac", chain[0], tmp_path / "r", model=chain[1], settings=settings)
    refined = {
        ("considered: red\n" in prompt, "Keep it, unless" in prompt, reply)
        for prompt, reply in seen
        if "You considered" in prompt
    }
    assert refined == {(True, True, tagged("red")), (False, False, tagged("red"))}
    futures = {reply for prompt, reply in seen if "Predict the future" in prompt}
    assert {LOST, "Then red. Outcome: score 100 in 3 steps."} <= futures


def test_a_model_that_cannot_forecast_is_stopped_and_keeps_its_warm_start(chain, tmp_path):
    settings = SMALL | {
        "steps": 2,
        "critic_only_steps": 1,
        "eval_episodes": 3,
        "precondition_items": 9,
    }
    settings |= {"learning_rate": 1e-6, "temperature": 0.3}
    act.train("nlac", chain[0], tmp_path / "able", model=chain[1], settings=settings)
    # An action fits in so few tokens, and a future does not.
    settings["max_reply_tokens"], run = 14, tmp_path / "r"
    with pytest.raises(act.ActError, match=r"3 actions, 0 futures.*critic_only_steps"):
        act.train("nlac", chain[0], run, model=chain[1], settings=settings)
    assert (run / "checkpoints/step_000001").exists() and not (run / "model").exists()
    act.train("nlac", chain[0], run, settings={"precondition_items": 0}, resume=True)
    assert sorted({row["step"] for row in metrics(run)}) == [0, 1, 2]


@pytest.mark.parametrize(
    ("step", "reason", "target"),
    [
        (0, "done", "Then blue. Outcome: score 50 in 3 steps."),
        (1, "step_limit", "Then red. Outcome: score 50 in 2 steps."),
        (0, "no_action", None),
    ],
)
def test_a_target_from_the_real_episode(step, reason, target):
    world, memory = object.__new__(episodes.Episodes), ReplayBuffer(9, 0)
    world._settings = NlacSettings(templates=True, observation_chars=0)
    world._pool = SimpleNamespace(envs=[Chain])
    steps = state_after("red", "blue", "red").history
    memory.add([Episode("e", "train", "", steps, score=0.5, end_reason=reason)])
    assert world.as_played(memory.sample(1, 3, random.Random(0))[step]) == target


@pytest.mark.long
def test_replay_target_and_best_weights_survive_a_resume(chain, tmp_path, monkeypatch):
    def dev_score(world):
        """Only the weights after one step win, so they must come from the checkpoint."""
        return float(len(read_jsonl(world._context.folder / "metrics.jsonl")) == 3)

    monkeypatch.setattr(episodes.Episodes, "dev_score", dev_score)
    settings = SMALL | {"steps": 3, "checkpoint_every": 2, "eval_every": 1, "learning_rate": 1e-4}
    run = assert_resumes_exactly("nlac", *chain, settings, tmp_path, after_updates=5)
    assert metrics(run)[-1]["best_step"] == 1


@pytest.mark.parametrize(
    ("text", "worth"),
    [
        ("Outcome: score 50 in 3 steps.", (0.5, -3)),
        ("**Outcome:** score 0.", (0, 0)),
        ("Outcome: score 0.9 in 2 steps", None),
        ("Outcome: score 100.", None),
        ("Outcome: score 101 in 2 steps", None),
    ],
)
def test_an_outcome_is_read_only_on_its_own_scale(text, worth):
    assert episodes.Episodes.value(None, text) == worth


@pytest.mark.parametrize(("reason", "final"), [("done", True), ("no_action", False)])
def test_a_missing_action_does_not_make_the_one_before_final(reason, final):
    memory = ReplayBuffer(9, 0)
    memory.add([Episode("e", "train", "", (Step("", "a"),) * 2, end_reason=reason)])
    assert [one.is_final for one in memory.sample(1, 2, random.Random(0))] == [False, final]


@pytest.mark.long
def test_the_weights_that_did_best_on_dev_are_kept(chain, tmp_path, monkeypatch):
    scores = iter([0.2, 0.6, 0.1])
    monkeypatch.setattr(episodes.Episodes, "dev_score", lambda _: next(scores))
    settings = SMALL | {"steps": 2, "eval_every": 1, "checkpoint_every": 1, "keep_checkpoints": 3}
    run = act.train("nlac", chain[0], tmp_path / "r", model=chain[1], settings=settings)
    best = load_file(next(run.glob("checkpoints/step_000001/policy/*.safetensors")))
    assert all(best[f"{name}/weight"].equal(weight) for name, weight in weights(run).items())
    assert metrics(run)[-1]["best_step"] == 1


@pytest.mark.long
@pytest.mark.parametrize("step", [1, 2])
def test_a_run_that_kept_its_own_best_weights_resumes(step, chain, tmp_path, monkeypatch):
    """Such a run measured a step only after that step's checkpoint, and stored (score, step)."""
    scores = iter([0.5, 0.1, 0.1, *[0.1] * (3 - step)])
    monkeypatch.setattr(episodes.Episodes, "dev_score", lambda _: next(scores))
    settings = SMALL | {"steps": 2, "eval_every": 1, "checkpoint_every": 1}
    run = act.train("nlac", chain[0], tmp_path / "r", model=chain[1], settings=settings)
    config = json.loads((run / "config.json").read_text())
    for name in ("every", "episodes"):
        config["settings"][f"dev_{name}"] = config["settings"].pop(f"eval_{name}")
    del config["settings"]["keep_best"], config["settings"]["precondition_items"]
    (run / "config.json").write_text(json.dumps(config))
    shutil.rmtree(run / "model")
    if step == 1:
        shutil.rmtree(run / "checkpoints/step_000002")
    restore = checkpoints.restore

    def as_stored(*arguments):
        state = restore(*arguments)
        state["stage"]["best"] = state.pop("best")[::-1]
        return state

    monkeypatch.setattr(checkpoints, "restore", as_stored)
    act.train("nlac", chain[0], run, resume=True)
    assert next(scores, None) is None and metrics(run)[-1]["best_step"] == 0
    torch.testing.assert_close(weights(run), load_file(chain[1] / "model.safetensors"))
    assert json.loads((run / "config.json").read_text())["settings"]["think"] is False


def test_a_student_sees_nothing_that_only_the_teacher_saw(chain, tmp_path, monkeypatch):
    def teacher(body):
        asked = body["messages"][-1]["content"]
        if "Merge this" in asked:
            return {"content": "<think>SECRET</think>Fine. Outcome: score 7 in 2 steps."}
        if "Critique: SECRET advice" in asked:
            return {"content": "As the SECRET critique says: <action>red</action>"}
        return {"content": "SECRET advice"}

    with serving(chain[1]) as server, trained_texts() as seen:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        server.chat = teacher
        settings = SMALL | SOME_LOST | {"steps": 1, "teacher": "openai:x", "temperature": 0.5}
        run = act.train("nlac", chain[0], tmp_path / "r", model=chain[1], settings=settings)
    assert any("Then you see: 2" in str(body) for _, body, _ in server.requests)
    futures = {"It ends. Outcome: score 0.", "Fine. Outcome: score 7 in 2 steps."}
    assert {reply for _, reply in seen} >= {*futures, tagged("red")}
    for prompt, reply in seen:
        assert "SECRET" not in prompt + reply
        # After each turn's own number comes the request for a prediction, or nothing.
        said = re.findall(r"user\n(.*?)<\|im_end\|>", re.sub(" green| black", "", prompt), re.S)
        expected = ["Win.\n\n0", "1", "2"][: len(said)]
        asks = (
            [""]
            if reply == tagged("red")
            else ["\n\n" + episodes._PREDICT.format(c) for c in COLOURS]
        )
        assert said in [[*expected[:-1], expected[-1] + ask] for ask in asks]
    act.evaluate(run, settings={"episodes": 1})
    assert "Critique: SECRET advice" in act.report(run).read_text()


def test_the_warm_start_does_not_imitate_a_missing_answer(tiny_model, tmp_path):
    splits = dict.fromkeys(("train", "dev"), (Question("ab?", "7"),))
    data = write_questions(tmp_path / "q", splits, {"checker": "exact", "env_label": "sums"}).folder
    settings = FAST | {"steps": 1, "critic_only_steps": 1, "max_reply_tokens": 2}
    with trained_texts() as seen:
        act.train("nlac", data, tmp_path / "r", model=tiny_model, settings=settings)
    assert [reply for _, reply in seen] == ["Correct: no"] * 4


@pytest.mark.long
def test_the_single_step_form_learns_verdicts_and_refined_answers(tmp_path, monkeypatch):
    questions = [Question("ab?", "7", solution="SECRET working"), Question("ba?", "7")]
    manifest = {"checker": "math", "env_label": "sums"}
    data = write_questions(tmp_path / "q", {"train": questions, "dev": questions}, manifest).folder

    def lessons(renderer):
        return [(renderer.alone(turns(q.asked("math")), True), "\\boxed{1}") for q in questions]

    def teacher(body):
        asked = body["messages"][-1]["content"]
        if "A right one is" in asked:
            return {"content": "One is too few."}
        return {"content": "\\boxed{7}" if asked.startswith("ab") else "Thanks for the critique."}

    model = taught(tmp_path / "model", lessons, 40)
    with serving(model) as server, trained_texts() as seen:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        server.chat = teacher
        settings = FAST | {"steps": 12, "teacher": "openai:x", "max_reply_tokens": 12}
        settings["precondition_items"] = 0
        run = act.train(
            "nlac", data, tmp_path / "r", model=model, settings=settings | {"temperature": 0.3}
        )
    assert {"One is too few.\n\nCorrect: no", "\\boxed{7}"} <= {reply for _, reply in seen}
    assert not any(word in "".join(texts) for texts in seen for word in ("SECRET", "critique"))
    scores = [row["score"] for row in metrics(run) if row["role"] == "dev"]
    assert scores[0] == 0 and scores[-1] >= 0.5
