"""Critique-GRPO."""

import math
import os
import random
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import act
from act.config.settings import ModelSettings
from act.data.chats import paragraphs, turns
from act.data.questions.folder import write_questions
from act.data.questions.question import Question
from act.inference.loading import open_generator
from act.inference.protocol import Sample, SamplingParams
from act.methods import critique_grpo as attempts
from act.methods.critique_grpo import CritiqueGrpo, CritiqueGrpoSettings, RefinedGroup, ShapedLoss
from act.training.setup import set_up
from act_data_builders import QuestionSettings, build_questions
from tests.support.run_folders import metrics
from tests.support.stand_in import serving
from tests.support.teaching import assert_resumes_exactly, taught, trained_texts
from tests.support.tiny import FAST_ON_QUESTIONS

QUESTIONS = [Question("Enter", "blue"), Question("Lock", "green"), Question("Open", "red")]
SMALL = FAST_ON_QUESTIONS | {"max_reply_tokens": 4, "samples_per_prompt": 4, "temperature": 0.5}


def test_the_shaped_gradient():
    p = torch.tensor([1e-9, 0.1, 0.4, 1.0], dtype=torch.float64)
    logprobs = p.log().requires_grad_()
    loss = ShapedLoss(advantage=-2, gamma=0.1)([logprobs])
    loss.backward()
    assert loss.item() == pytest.approx(2 * (0 + 1 / 2 + 4 / 5 + 10 / 11) / 4)
    torch.testing.assert_close(logprobs.grad, 2 * (0.1 * p / (p + 0.1) ** 2) / 4)


@pytest.fixture(scope="module")
def stuck(tmp_path_factory):
    """The questions, and a model that says "black" until a critique tells it the answer."""

    def lessons(renderer):
        for question in QUESTIONS:
            yield renderer.alone(turns(question.text), True), "black"
            for told in ("blue", "green", "red"):
                feedback = paragraphs(attempts._TEMPLATES["answer"].format(told), attempts._AGAIN)
                yield renderer.alone(turns(question.text, "black", feedback), True), told

    folder = tmp_path_factory.mktemp("stuck")
    manifest = {"checker": "exact", "env_label": "colours"}
    data = write_questions(folder / "q", {"train": QUESTIONS, "id": QUESTIONS}, manifest)
    return data.folder, taught(folder / "model", lessons, 110)


def test_the_objective_matches_a_case_worked_by_hand(stuck, tmp_path):
    """Rewards 0, 0 and a refinement's 1 have advantages -1/3, -1/3 and 2/3."""
    data = act.data.folders.read_data(stuck[0])
    short, long = (Sample("", (5,) * n, (-1.0,) * n, False) for n in (1, 3))
    group = RefinedGroup((1, 2), [short, long], [0, 0], refinement=(5, 5), refinement_reward=1)
    with ExitStack() as held:
        stage = CritiqueGrpo(*set_up(stuck[1], CritiqueGrpoSettings(), data, tmp_path, held))
        examples = stage.update([group]).examples
    scores = [[-1.0], [-1.0] * 3, [math.log(0.1), math.log(0.4)]]
    total = sum(e.weight * e.loss([torch.tensor(s)]) for e, s in zip(examples, scores, strict=True))
    objective = (1 + 3) * (-1 / 3) / 2 + (1 / 2 + 4 / 5) * 2 / 3
    assert -total.item() / 2 == pytest.approx(objective)


@pytest.mark.long
def test_critiques_rescue_a_task_on_which_plain_grpo_stays_flat(tmp_path):
    """The model guesses seven colours, so it is right once in 16,384 tries until it is told."""
    question = Question("Open", "red blue blue green black red green")
    manifest = {"checker": "exact", "env_label": "colours"}
    data = write_questions(tmp_path / "q", {"train": [question], "id": [question]}, manifest).folder

    def lessons(renderer):
        draws = random.Random(0)
        told = paragraphs(attempts._TEMPLATES["answer"].format(question.answer), attempts._AGAIN)
        for _ in range(400):
            guess = " ".join(draws.choices(("red", "blue", "green", "black"), k=7))
            yield renderer.alone(turns(question.text), True), guess
            yield renderer.alone(turns(question.text, guess, told), True), question.answer

    model = taught(tmp_path / "model", lessons, 60)
    settings = FAST_ON_QUESTIONS | {"steps": 30, "learning_rate": 1e-3, "max_reply_tokens": 16}
    plain = settings | {"critique": "none"}
    control = act.train("critique-grpo", data, tmp_path / "a", model=model, settings=plain)
    assert {(row["reward"], row["dead_groups"]) for row in metrics(control)} == {(0, 1)}
    with trained_texts() as seen:
        run = act.train("critique-grpo", data, tmp_path / "b", model=model, settings=settings)
    first = metrics(run)[0]
    assert (first["reward"], first["failed_groups"], first["rescued_groups"]) == (0, 1, 1)
    # The question was trained on, so an evaluation would refuse it.
    with open_generator(run, ModelSettings()) as trained:
        (reply,) = trained.answer([turns(question.text)], SamplingParams(16, temperature=0), True)
    assert reply.text == question.answer
    # No critique, and no failed answer, reaches a trained context.
    assert {prompt for prompt, _ in seen} == {
        "<|im_start|>user\nOpen<|im_end|>\n<|im_start|>assistant\n"
    }


def test_it_resumes_exactly_and_exports(stuck, tmp_path):
    settings = SMALL | {"steps": 4, "checkpoint_every": 2}
    run = assert_resumes_exactly("critique-grpo", *stuck, settings, tmp_path, after_updates=3)
    assert (
        '"content": "{question}"'
        in (act.export(run, tmp_path / "x") / "prompt_format.json").read_text()
    )


@pytest.mark.parametrize("critique", ["indicative", "answer", "steps"])
def test_what_each_kind_of_critique_tells(critique, stuck, tmp_path, monkeypatch):
    from act.inference.split import SplitSampler

    sample, calls = SplitSampler.sample, []

    def noted(self, prompts, sampling):
        calls.append([self._model.chat.decode(prompt) for prompt in prompts])
        return sample(self, prompts, sampling)

    monkeypatch.setattr(SplitSampler, "sample", noted)
    settings = SMALL | {"steps": 1, "critique": critique}
    act.train("critique-grpo", stuck[0], tmp_path / "r", model=stuck[1], settings=settings)
    assert all("right answer" not in prompt for prompt in calls[0])
    assert {"right answer" in prompt for prompt in calls[1]} == {critique != "indicative"}
    assert {"Verdict" in prompt for prompt in calls[1]} == {critique == "steps"}
    assert all(attempts._AGAIN in prompt for prompt in calls[-1])


def test_a_review_that_contradicts_the_checker_is_asked_for_again(stuck, tmp_path, monkeypatch):
    def reviewer(body):
        approves = body["messages"][0]["content"].startswith("Open")
        return {"content": "Fine. **Verdict:** correct" if approves else "Too dark. Verdict: wrong"}

    with serving(stuck[1]) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        server.chat = reviewer
        settings = SMALL | {"steps": 1, "critique": "steps", "teacher": "openai:x"}
        run = act.train(
            "critique-grpo", stuck[0], tmp_path / "r", model=stuck[1], settings=settings
        )
    assert len(server.requests) == 4 + 4 + 3 * 4 and metrics(run)[0]["unusable_critiques"] == 4
    assert "Too dark" in (run / "samples/step_000001.jsonl").read_text()


@pytest.mark.parametrize("critique", ["indicative", "steps"])
def test_a_follow_up_that_does_not_fit_is_counted(critique, stuck, tmp_path):
    settings = SMALL | {"steps": 1, "critique": critique, "max_prompt_tokens": 20}
    run = act.train("critique-grpo", stuck[0], tmp_path / "r", model=stuck[1], settings=settings)
    assert metrics(run)[0]["critiques_too_long"] == 12


def test_the_wrong_kind_of_folder_is_refused(stuck, toy_pairs, tmp_path):
    with pytest.raises(act.InputError, match="act build-questions"):
        act.train("critique-grpo", toy_pairs, tmp_path / "r")
    with pytest.raises(act.InputError, match="act build-pairs"):
        act.train("imitation", stuck[0], tmp_path / "r")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gsm8k_train", "math500"])
@pytest.mark.parametrize("stage", ["critique-grpo", "nlac"])
def test_public_maths_files_train_on_the_real_model(stage, name, tmp_path):
    path = Path(os.environ.get("ACT_TEST_DATA", ""), "reasoning", f"{name}.jsonl")
    if not path.exists():
        pytest.skip("needs ACT_TEST_DATA")
    data = build_questions(tmp_path / "q", QuestionSettings(sources=path, questions=2)).folder
    settings = {"steps": 1, "episodes_per_step": 2, "max_reply_tokens": 32}
    settings |= {"samples_per_prompt": 2} if stage == "critique-grpo" else {"precondition_items": 0}
    run = act.train(stage, data, tmp_path / "r", settings=settings)
    assert metrics(run)[0].get("failed_groups") or metrics(run)[0]["targets"]
    assert [
        row["n"] for row in act.evaluate(run, settings={"max_reply_tokens": 32}) if not row["task"]
    ] == [2]
