"""Work follows the free memory, and its results do not. A CPU is told how much is free."""

import pytest
import torch

import act
from act.errors import ActError, InputError
from act.models import memory
from act.models.language_model import LanguageModel
from act.models.loading import Tuning
from act.training.learner import Learner
from tests import tiny
from tests.run_folders import metrics, weights
from tests.test_learner import LORA, assert_same, gradient, mixed_examples, saved_bytes


def leave(patch, model, size):
    """Leaves `size` bytes beside the head's workspace."""
    patch.setattr(memory, "free_bytes", lambda _: size + model.footprint.head)


def watch_passes(patch):
    """The tokens and the recomputed layers of each pass."""
    passes, score = [], LanguageModel.score

    def watched(self, continuations, *rest):
        passes.append((self.cost(continuations), self.recomputed))
        return score(self, continuations, *rest)

    patch.setattr(LanguageModel, "score", watched)
    return passes


def test_less_memory_recomputes_more_and_gives_the_same_gradient(monkeypatch):
    model, examples = tiny.model("qwen3", LORA, num_hidden_layers=6), mixed_examples()
    expected, passes = gradient(model, examples), watch_passes(monkeypatch)
    tokens, plans = Learner(model, 10_000).cost(examples), []
    for size in (20e6, 12e6, 8e6, 3.8e6):
        leave(monkeypatch, model, size)
        passes.clear()
        assert_same(gradient(model, examples), expected)
        plans.append((len(passes), max(layers for _, layers in passes)))
        assert saved_bytes(model, examples, 10_000) < size
        assert Learner(model, 10_000).accumulate(examples)["computed_tokens"] == tokens
    recomputed = [layers for _, layers in plans]
    assert plans[0] == (1, 0) and recomputed == sorted(set(recomputed)), plans
    assert plans[-1][0] > 1


@pytest.mark.parametrize("in_backward", [False, True])
def test_running_out_halves_the_pass_and_takes_the_same_step(in_backward, monkeypatch):
    def step(most):
        def fail(_=None):
            raise torch.OutOfMemoryError

        def limited(self, continuations, *rest):
            too_large = self.cost(continuations) > most
            if too_large and not in_backward:
                fail()
            # The lowest layer's gradient comes last, when the others have had theirs.
            hooks.append(learner.weights[0].register_hook(fail if too_large else lambda _: None))
            hooks.pop(0).remove() if len(hooks) > 1 else None
            return score(self, continuations, *rest)

        learner, score, hooks = Learner(tiny.model(tuning=LORA), 10_000), LanguageModel.score, []
        with monkeypatch.context() as patch:
            patch.setattr(LanguageModel, "score", limited)
            return learner.update(mixed_examples(), 1e-3)

    assert step(215) == pytest.approx(step(10_000), rel=1e-4)
    with pytest.raises(ActError, match=r"memory while training\. Lower max_prompt_tokens"):
        step(100)


def test_scoring_halves_a_pass_that_runs_out(monkeypatch):
    model, score = tiny.model(), LanguageModel.score
    replies = [reply for example in mixed_examples() for reply in example.continuations]
    expected = model.score_all(replies, 10_000)

    def limited(self, continuations, *rest):
        if len(continuations) > 3:
            raise torch.OutOfMemoryError
        return score(self, continuations, *rest)

    monkeypatch.setattr(LanguageModel, "score", limited)
    torch.testing.assert_close(model.score_all(replies, 10_000), expected)


def test_free_memory_changes_no_run(tiny_model, toy_pairs, tmp_path, monkeypatch):
    settings = {"tokens": 3000, "episodes_per_step": 3, "max_prompt_tokens": 300, "dtype": "fp32"}
    roomy = act.train("imitation", toy_pairs, tmp_path / "a", model=tiny_model, settings=settings)
    leave(monkeypatch, tiny.model(tuning=Tuning()), 5.5e6)
    passes = watch_passes(monkeypatch)
    tight = act.train("imitation", toy_pairs, tmp_path / "b", model=tiny_model, settings=settings)
    assert len(passes) > len(metrics(tight)) + 3 or any(layers for _, layers in passes)
    for ours, theirs in zip(metrics(tight), metrics(roomy), strict=True):
        assert ours["computed_tokens"] == theirs["computed_tokens"]
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
    torch.testing.assert_close(weights(tight), weights(roomy), atol=1e-4, rtol=0)


def test_what_cannot_fit_is_refused_before_the_run_begins(
    tiny_model, toy_pairs, tmp_path, monkeypatch
):
    leave(monkeypatch, tiny.model(), 5e6)
    with pytest.raises(InputError, match=r"4,096 tokens.* Lower max_prompt_tokens"):
        act.train("imitation", toy_pairs, tmp_path / "r", model=tiny_model)
    assert not (tmp_path / "r").exists()
