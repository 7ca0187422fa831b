"""GRPO on actions.

`offline` is the first version of the paper's: one action at an expert's state, rewarded for
matching the expert. `online` plays whole episodes, and is rewarded by the environment.
"""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from act.config.settings import Simulators, ValidationSettings
from act.data.records import Episode
from act.inference.protocol import Sample, SamplingParams
from act.prompts.messages import CLOSE
from act.prompts.renderer import MAX_ACTION_TOKENS
from act.rewards.actions import action_reward
from act.rewards.custom import Completion, load_reward
from act.training.grpo import Grpo, ScoredSample, clipped_examples, group_advantages, reward_metrics
from act.training.method import Method, TrainContext, Trajectory, plan_states, plan_tasks
from act.training.refinement import Case, RefinementSettings, Refiner
from act.training.stage import SAMPLES_LOGGED_PER_STEP, Stage, Stateless, Update, sample_metrics


class ActionRlSettings(RefinementSettings, ValidationSettings):
    mode: Literal["offline", "online"] = "offline"
    """`offline` samples one action in an expert's state. `online` plays whole episodes."""
    think: bool = False
    """The policy reasons before it acts. `max_reply_tokens` then defaults as the critic's does."""
    simulators: Simulators = 8
    """How many episodes are played side by side."""

    advantage: Literal["episode", "step"] = "episode"
    """Online, `step` also compares the steps that were taken in the same state, as GiGPO does."""
    discount: float = Field(0.95, gt=0, le=1)
    """With `advantage=step`, a step's return is the score times this for each step that follows."""

    @model_validator(mode="after")
    def _step_credit_needs_episodes(self) -> Self:
        if self.mode == "offline":
            self.require_defaults(["advantage"], "offline. Add --set mode=online")
        if self.advantage == "episode":
            self.require_defaults(["discount"], "without advantage=step")
        return self

    @model_validator(mode="after")
    def _critiques_need_an_expert(self) -> Self:
        if self.mode == "online" and self.critique != "none":
            raise ValueError("a critique needs the expert's action. Remove it, or use mode=offline")
        return self

    def action_sampling(self, step: int) -> SamplingParams:
        # A thought may mention the closing tag.
        draws = random.Random(f"{self.seed}/act/{step}/0")
        return self.sampling(draws, None if self.think else CLOSE)

    def _defaults(self, small: bool) -> dict[str, Any]:
        short = {} if self.think else {"max_reply_tokens": MAX_ACTION_TOKENS}
        return super()._defaults(small) | short


class OfflineActionRl(Stateless):
    def __init__(self, settings: ActionRlSettings, grpo: Grpo) -> None:
        context = grpo.context
        self._settings, self._context = settings, context
        self._batches, self.steps = plan_states(settings, context, settings.think)
        self._refiner = Refiner(settings, grpo)

    def updates(self, step: int) -> Iterator[Update]:
        cases = [self._case(*place) for place in self._batches.at(step)]
        groups, counts = self._refiner.groups(cases, self._settings.action_sampling(step))
        yield self._refiner.update(groups, counts)

    def _case(self, episode: Episode, step: int) -> Case:
        state, expert, think = episode.state(step), episode.steps[step].action, self._settings.think

        def action(sample: Sample) -> str | None:
            return self._context.renderer.read(state, sample.text, sample.truncated, think)

        def rewards(group: Sequence[Sample]) -> list[float | None]:
            return [action_reward(action(one), expert, state.admissible or ()) for one in group]

        about = {"episode_id": episode.id, "step": step, "expert": expert}
        request = self._context.renderer.request(state, think)
        return Case(state, request, think, expert, rewards, about, action=action)


class OnlineActionRl(Stateless):
    """Runs GRPO on whole episodes. A group is several episodes of one task."""

    def __init__(self, settings: ActionRlSettings, grpo: Grpo) -> None:
        context = grpo.context
        self._settings, self._context = settings, context
        self._reward = load_reward(settings.reward)
        self._pool = context.simulators(settings.simulators, "Online action-rl")
        self._batches, self.steps = plan_tasks(settings, context, self._pool)

    def updates(self, step: int) -> Iterator[Update]:
        settings = self._settings
        groups = self._play(step)
        replies, scores = [], []
        for group in groups:
            scores.append([self._score(played) for played in group])
            for (_, turns), each in zip(group, self._advantages(group, scores[-1]), strict=True):
                steps = zip(turns, each, strict=True)
                replies += [ScoredSample(*turn, a, 1 / len(turns)) for turn, a in steps]
        episodes = [episode for group in groups for episode, _ in group]
        asked = len(self._batches.at(step)) * settings.samples_per_prompt
        metrics = {
            **reward_metrics(scores),
            "success": fmean(episode.success for episode in episodes),
            "played_steps": sum(len(episode.steps) for episode in episodes),
            "environment_failures": asked - len(episodes),
            **sample_metrics([reply.sample for reply in replies]),
        }
        if settings.reward:
            metrics["unrewarded"] = sum(group.count(None) for group in scores)
        logged = [
            {
                "episode_id": group[0][0].id,
                "actions": [[taken.action for taken in episode.steps] for episode, _ in group],
                "rewards": rewards,
            }
            for group, rewards in zip(groups[:SAMPLES_LOGGED_PER_STEP], scores, strict=False)
        ]
        learner = self._context.learner
        examples = clipped_examples(learner, replies, settings.clip_epsilon, settings.kl_beta)
        yield Update(examples, metrics=metrics, samples=logged)

    def _advantages(
        self, group: Sequence[Trajectory], scores: Sequence[float | None]
    ) -> list[list[float]]:
        states = [[(s.observation, s.admissible) for s in one.episode.steps] for one in group]
        if self._settings.advantage == "step":
            return step_advantages(states, scores, self._settings.discount)
        return [[a] * len(seen) for a, seen in zip(group_advantages(scores), states, strict=True)]

    def _score(self, played: Trajectory) -> float | None:
        text = "\n".join(sample.text for _, sample in played.turns)
        return self._reward(Completion(text, played.episode.score, episode=played.episode))

    def _play(self, step: int) -> list[list[Trajectory]]:
        settings = self._settings
        tasks = [t for t in self._batches.at(step) for _ in range(settings.samples_per_prompt)]
        groups = defaultdict(list)
        for played in self._context.play(
            self._pool,
            tasks,
            seed=f"{settings.seed}/act/{step}",
            max_tokens=settings.max_reply_tokens,
            temperature=settings.temperature,
            think=settings.think,
        ):
            groups[played.episode.id].append(played)
        return list(groups.values())


def step_advantages(
    episodes: Sequence[Sequence[Hashable]], scores: Sequence[float | None], discount: float
) -> list[list[float]]:
    """Returns GiGPO's advantages (arXiv 2505.10978) for several episodes of one task.

    A step gets its episode's advantage, and also that of its discounted return among all the steps
    that were taken in the same state.
    """
    credit = zip(episodes, group_advantages(scores), strict=True)
    advantages = [[advantage] * len(states) for states, advantage in credit]
    visits = defaultdict(list)
    for number, (states, score) in enumerate(zip(episodes, scores, strict=True)):
        for step, state in enumerate(states if score is not None else ()):
            visits[state].append(
                (number, step, (score or 0) * discount ** (len(states) - step - 1))
            )
    for group in visits.values():
        returns = [value for *_, value in group]
        for (number, step, _), advantage in zip(group, group_advantages(returns), strict=True):
            advantages[number][step] += advantage
    return advantages


def _build(settings: ActionRlSettings, context: TrainContext) -> Stage:
    kind = OnlineActionRl if settings.mode == "online" else OfflineActionRl
    return kind(settings, Grpo(settings, context))


METHOD = Method(ActionRlSettings, _build, measures=("action", "live"))
