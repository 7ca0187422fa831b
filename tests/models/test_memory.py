"""Work follows the free memory, and its results do not. A CPU is told how much is free."""

import gc
import random
import weakref

import pytest
import torch

import act
from act.errors import ActError, InputError
from act.inference import decoder, kv_cache, local
from act.inference.local import LocalSampler
from act.inference.protocol import Constraint, SamplingParams
from act.inference.room import Room
from act.models import memory
from act.models.language_model import LanguageModel
from act.models.loading import Tuning
from act.training.learner import Learner
from tests.support import tiny
from tests.support.gradients import (
    DEVICES,
    LORA,
    assert_same,
    gradient,
    mixed_examples,
    saved_bytes,
    tokens,
)
from tests.support.marks import long_but
from tests.support.run_folders import metrics, weights
from tests.support.sampling import MODELS, assert_scores_match, listed_replies, prompts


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
    for size in (20e6, 12e6, 8e6, 2.6e6):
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
    with pytest.raises(InputError, match=r"reply of 20,000.* Lower max_prompt_tokens"):
        LocalSampler(tiny.model()).sample([(3, 4)], SamplingParams(20_000))


def test_a_dry_run_says_what_fits(tiny_model, toy_pairs, monkeypatch):
    model = tiny.model(num_hidden_layers=2)
    leave(monkeypatch, model, 200e6)
    settings = {"steps": 1, "dtype": "fp32"}
    found = act.dry_run("imitation", toy_pairs, model=tiny_model, settings=settings)
    plain, checkpointed, cached = found["fits"].values()
    assert 4096 < plain < checkpointed and 100e6 < cached * model.footprint.cached < 200e6


def watch_cache(patch):
    """The columns of the cache, with its padding, and the tokens of each pass through it."""
    sizes, forward = [], kv_cache.forward

    def watched(model, spans, *rest):
        shelves = {span.path.lane.shelf for span in spans}
        sizes.append((sum(one.size * one.room for one in shelves), sum(map(len, spans))))
        return forward(model, spans, *rest)

    patch.setattr(kv_cache, "forward", watched)
    return sizes


def assert_same_samples(found, expected):
    for ours, theirs in zip(sum(found, []), sum(expected, []), strict=True):  # noqa: RUF017
        assert ours.tokens == theirs.tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-4)


@pytest.mark.parametrize("seed", long_but(range(12), 0, 1, 10))
def test_room_changes_no_reply_and_is_never_exceeded(seed, monkeypatch):
    """As on a GPU, where episodes attend together. The seed picks what is sampled, and how."""
    draw = random.Random(seed)
    kind, changes = MODELS[seed % 4]
    changes = {**changes, "eos_token_id": list(range(2, 14))}
    model, own = tiny.model(kind, **changes), tiny.module(kind, **changes)
    roomy, tight = LocalSampler(model), LocalSampler(model, draw.choice([4, 64]))
    room, opening = Room(draw.choice([152, 304]), draw.choice([16, 50])), tokens(draw, 20)
    asked, live = [opening[: draw.randint(1, 20)] for _ in range(6)], seed % 3 > 0
    for turn in range(3):
        asked = [one + tokens(draw, draw.choice([0, 3, 18])) for one in asked]
        kinds = Constraint(listed_replies(draw, 6)), Constraint(barred=((9, 2),))
        limits = tuple(draw.choices(kinds, k=6)) if turn == 1 else ()
        sampling = SamplingParams(24, draw.choice([1, 3]), 1, None, turn, live, limits)
        expected = roomy.sample(asked, sampling)
        with monkeypatch.context() as patch:
            patch.setitem(decoder._EPISODES_ATTEND_ALONE, "cpu", False)
            patch.setattr(Room, "of", lambda *_: room)
            patch.setattr("act.inference.room._HEADROOM", 2)
            sizes = watch_cache(patch)
            found = tight.sample(asked, sampling)
        assert_same_samples(found, expected)
        # A lane's columns come in eights.
        assert all(columns <= room.cached + 7 * 6 for columns, _ in sizes)
        if not limits:
            assert_scores_match(own, asked, found, 1)
        asked = [one + group[-1].tokens[:9] for one, group in zip(asked, found, strict=True)]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("kind", ["qwen3", "mamba"])
def test_running_out_halves_the_batch_and_keeps_its_replies(kind, live, monkeypatch):
    model, sampling = tiny.model(kind), SamplingParams(8, 2, live=live)
    expected, answer, steps = LocalSampler(model).sample(prompts(), sampling), local.answer, []

    def limited(*arguments):
        steps.append(len(arguments[3]))
        if len(steps) > 3 and steps[-1] > 2:
            raise torch.OutOfMemoryError
        return answer(*arguments)

    monkeypatch.setattr(local, "answer", limited)
    assert_same_samples(LocalSampler(model).sample(prompts(), sampling), expected)
    assert steps[3:6] == [10, 5, 2]


def test_finished_replies_leave_the_cache_and_shared_tokens_are_in_it_once(monkeypatch):
    sizes, draw = watch_cache(monkeypatch), random.Random(0)
    model, history = tiny.model(eos_token_id=list(range(2, 14))), tokens(draw, 600)
    (group,) = LocalSampler(model).sample([history], SamplingParams(200, 16))
    lengths = [len(sample.tokens) for sample in group]
    assert [rows for _, rows in sizes] == [
        sum(n < one for one in lengths) for n in range(1, max(lengths))
    ]
    monkeypatch.setattr(decoder, "_SPARE_COLUMNS", 1)
    sizes.clear()
    LocalSampler(model).sample([history], SamplingParams(200, 16))
    most_alive = max(step * rows for step, (_, rows) in enumerate(sizes, 1))
    assert max(sizes)[0] <= 1.3 * (600 + most_alive) < 600 + 16 * max(lengths)

    sizes.clear()
    asked = [history + tokens(draw, 5) for _ in range(16)]
    groups = LocalSampler(model).sample(asked, SamplingParams(4))
    assert max(sizes)[0] < 2 * 600
    assert_scores_match(tiny.module(), asked[:3], groups[:3], 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [1, 3])
def test_episodes_that_attend_together_follow_the_models_forward(count, device, monkeypatch):
    monkeypatch.setitem(decoder._EPISODES_ATTEND_ALONE, "cpu", False)
    sampler, asked = LocalSampler(tiny.model("qwen3", device=device)), prompts()
    for turn in range(3):
        groups = sampler.sample(asked, SamplingParams(6, count, seed=turn, live=True))
        assert_scores_match(tiny.module("qwen3"), asked, groups, 1)
        added = (tokens(random.Random(row), 1 + 50 * row) for row in range(len(asked)))
        asked = [
            p + group[0].tokens + new for p, group, new in zip(asked, groups, added, strict=True)
        ]


def test_an_update_frees_every_samplers_cache_at_once():
    frozen, learner = LocalSampler(tiny.model()), Learner(tiny.model(tuning=LORA), 1000)
    own = LocalSampler(learner.model)
    frozen.sample(prompts(), SamplingParams(2))
    own.sample(prompts(), SamplingParams(2, live=True))
    held = [weakref.ref(one) for one in (frozen._reader.last, own._lanes[0].shelf)]
    gc.disable()
    try:
        learner.update(mixed_examples()[:1], 1e-3)
        assert [one() for one in held] == [None, None]
    finally:
        gc.enable()
