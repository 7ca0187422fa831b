"""Each stage learns on the toy environment."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean

import pytest

import act
from act.agents.policy import PolicyAgent
from act.data.pairs import read_pairs
from act.data.records import State
from act.errors import InputError
from act.inference.generators import LocalGenerator
from act.judges.reasoned import JUDGE
from act.methods.critic import CriticSettings, ReasonedCritic
from act.methods.imitation import Imitation
from act.prompts.renderer import MAX_ACTION_TOKENS, Renderer
from act.training.setup import set_up
from tests.support.run_folders import metrics, weights
from tests.support.teaching import totals
from tests.support.tiny import FAST


def test_imitation_learns_to_win(agent):
    found = totals(agent)
    assert found["success"] >= 0.9 and found["action_accuracy"] >= 0.9


@pytest.mark.long
def test_the_direct_critic_learns_to_judge(tiny_model, toy_pairs, tmp_path):
    settings = FAST | {
        "judge": "direct",
        "steps": 200,
        "episodes_per_step": 4,
        "learning_rate": 2e-3,
    }
    found = totals(
        act.train("critic", toy_pairs, tmp_path / "r", model=tiny_model, settings=settings)
    )
    assert found["judgment_accuracy"] >= max(0.85, found["blind_accuracy"] + 0.15)


@pytest.mark.long
def test_the_reasoned_critics_reward_rises(tiny_model, toy_pairs, tmp_path):
    settings = FAST | {"format_steps": 100, "steps": 100, "max_reply_tokens": 24}
    run = act.train("critic", toy_pairs, tmp_path / "r", model=tiny_model, settings=settings)
    rewards = [row["reward"] for row in metrics(run) if "reward" in row]
    assert len(rewards) == 100
    assert fmean(rewards[-20:]) > fmean(rewards[:20]) + 0.15


def test_the_format_warmup_starts_by_itself_and_leaks_no_label(tiny_model, toy_pairs):
    data = read_pairs(toy_pairs)
    swapped = [replace(p, expert=p.alternative, alternative=p.expert) for p in data.pairs]
    seen = []
    for pairs in (data, replace(data, pairs=swapped)):
        settings = CriticSettings(steps=3, max_reply_tokens=8)
        stage = ReasonedCritic(*set_up(tiny_model, settings, pairs, toy_pairs, ExitStack()), JUDGE)
        assert stage.steps == 8 + 3
        (update,) = stage.updates(0)
        seen.append(sorted((e.continuations[0].inputs, e.weight) for e in update.examples))
    assert seen[0] and seen[0] == seen[1]


def test_resuming_on_changed_data_is_refused(tiny_model, toy_pairs, tmp_path):
    data = shutil.copytree(toy_pairs, tmp_path / "pairs")
    run = act.train("imitation", data, tmp_path / "r", model=tiny_model, settings={"steps": 1})
    episodes = data / "episodes.jsonl"
    episodes.write_text(episodes.read_text().replace("You see", "You spot"))
    with pytest.raises(InputError, match="data_digest"):
        act.train("imitation", data, run, resume=True)


def test_asking_for_judgments_does_not_shorten_the_agents_prompts(agent, monkeypatch):
    limits, acting = set(), Renderer.acting

    def recorded(self, *arguments):
        limits.add(self.max_tokens)
        return acting(self, *arguments)

    monkeypatch.setattr(Renderer, "acting", recorded)
    settings = {"judge": "reasoned", "max_reply_tokens": 7000, "episodes": 1}
    act.evaluate(agent, settings=settings | {"measures": ["judgment", "action"]})
    assert limits == {4096}


def test_a_run_that_thinks_is_mined_thinking(novice, toy_pairs, tmp_path):
    settings = {"think": True, "max_reply_tokens": 9, "steps": 1, "episodes_per_step": 1}
    run = act.train("action-rl", toy_pairs, tmp_path / "run", init=novice, settings=settings)
    with PolicyAgent.open(str(run), {}) as policy, pytest.MonkeyPatch.context() as patch:
        asked = []
        patch.setattr(LocalGenerator, "act", lambda _, *given: asked.append(given) or [[None]])
        policy.act([State("Go.", "A room.")])
    ((_, sampling, think),) = asked
    assert think and sampling.stop is None and sampling.max_tokens == MAX_ACTION_TOKENS + 9


def test_a_stage_can_ask_for_a_learning_rate_of_zero(novice, toy_pairs, tmp_path, monkeypatch):
    updates = Imitation.updates
    monkeypatch.setattr(
        Imitation, "updates", lambda *a: (replace(one, learning_rate=0.0) for one in updates(*a))
    )
    run = act.train("imitation", toy_pairs, tmp_path / "run", init=novice, settings={"steps": 2})
    assert all(weight.equal(weights(novice)[name]) for name, weight in weights(run).items())
