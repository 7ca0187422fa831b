"""RL4F's training: supervised fine-tuning on example critiques, then PPO.

Unlike the paper's T5, the writer is a causal chat model. It samples from the plain softmax, and
there is no entropy bonus.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from act.config import Mark
from act.config.settings import CheckSettings, ModelName
from act.data.chats import after_thought
from act.data.folders import QUESTIONS
from act.data.questions.question import Attempt
from act.inference.protocol import Sample, SamplingParams
from act.methods.rl4f.eval_settings import RepairSettings
from act.methods.rl4f.ppo import Rollout, adapted_beta, ppo_examples
from act.methods.rl4f.preconditions import ignores_critiques, misses_errors
from act.methods.rl4f.task_model import TaskModel, critiqued, rule_of, writer_chat
from act.models.tree import Continuation, Tokens
from act.rewards.custom import Completion, load_reward
from act.runtime.console import notice
from act.training.grpo import ClipSettings
from act.training.losses import sft_examples
from act.training.method import Method, TrainContext, plan_questions
from act.training.preconditions import PreconditionSettings
from act.training.schedule import Batches, learning_rate
from act.training.stage import SAMPLES_LOGGED_PER_STEP, VALUE, Update, mean, sample_metrics

_WARM = "warm"
_REWARDS = ("score", "gain")


class Rl4fSettings(ClipSettings, RepairSettings, CheckSettings, PreconditionSettings):
    default_rows = ("rl4f",)

    task_model: ModelName
    warm_start_steps: NonNegativeInt | None = Field(None, le=10**8)
    """Steps of SFT on example critiques, before `steps`. Unset, it is one epoch."""
    warm_start_learning_rate: PositiveFloat = 1e-4
    """The peak learning rate of the warm start."""
    ppo: bool = True
    """If false, training stops after the warm start."""
    reward: str | None = None
    """`score`, `gain` or `package.module:function`. Unset, the checker decides."""
    ppo_epochs: PositiveInt = Field(2, le=1000)
    """How many passes are made over one step's critiques."""
    critiques_per_update: PositiveInt = 32
    """PPO's mini-batch size."""
    value_learning_rate: PositiveFloat = 1e-4
    """The peak learning rate of the value model."""
    discount: float = Field(0.99, ge=0, le=1)
    """GAE's γ."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """GAE's λ."""
    kl_beta: PositiveFloat = 0.01
    """The first weight of the KL penalty, which then adapts."""
    kl_target: PositiveFloat = 2.0
    """The KL divergence for each token that the penalty's weight aims at."""
    max_gradient_norm: PositiveFloat = 0.5
    weight_decay: float = Field(0.01, ge=0)
    max_requests: Annotated[PositiveInt, Mark.MAY_CHANGE] = 100_000
    """The run stops before it asks the task model more often. It can resume with more."""

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if not self.ppo and (self.warm_start_steps == 0 or self.steps):
            raise ValueError("with ppo=false, warm_start_steps sets the length. Give it above 0")
        return self


class Rl4f:
    """Trains a critique writer by SFT and then PPO. `steps` in the settings counts only PPO."""

    phases = 2
    """A dry run spreads its steps over both the warm start and PPO."""

    def __init__(self, settings: Rl4fSettings, context: TrainContext) -> None:
        context = context.reserving(settings.max_critique_tokens)
        self._settings, self._context, data = settings, context, context.questions
        self._beta = settings.kl_beta
        self._own_reward = None if settings.reward in _REWARDS else settings.reward
        self._reward = load_reward(self._own_reward, _REWARDS)
        questions = data.questions_in("train")
        chats = (writer_chat(q.asked(data.checker), q.attempt) for q in questions)
        context.policy.require_chats_fit(chats, think=False, spare=settings.max_answer_tokens)
        examples = ([q] for q in critiqued(data)) if settings.warm_start_steps != 0 else ()
        self._examples = Batches(examples, 1, settings.episodes_per_step, settings.seed)
        self.steps = self._warm_steps = settings.warm_start_steps or self._examples.steps_per_epoch
        if settings.ppo:
            self._batches, ppo_steps = plan_questions(settings, context)
            self.steps += ppo_steps
            generator, cache = (
                context.generator(settings.task_model, settings),
                context.folder / "cache",
            )
            self._task_model = TaskModel(generator, data, settings, cache, settings.max_requests)
            self._task_model.require_usable(questions)
            self._checker = context.checker(settings)
            context.learner.keep(_WARM)

    def state_dict(self) -> dict[str, Any]:
        return {"kl_beta": self._beta}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._beta = state["kl_beta"]

    def unmet_precondition(self, step: int, items: int) -> str | None:
        """Checks the task model before the warm start, and the writer after it."""
        if not self._settings.ppo or step not in (0, self._warm_steps):
            return None
        data, model = self._context.questions, self._task_model
        if not data.splits.get("dev") or self._own_reward is not None:
            notice(
                "RL4F's preconditions are unchecked: they need dev questions and a built-in reward."
            )
            return None
        dev = data.questions_in("dev")[:items]
        unmet = None if step else ignores_critiques(model, self._checker, dev, rule_of(data))
        if step == self._warm_steps and not unmet:

            def write(attempts: Sequence[Attempt]) -> list[Sample]:
                return self._critiques([*map(self._prompt, attempts)], self._settings.seed)

            unmet = misses_errors(model, self._checker, dev, write)
        return unmet

    def updates(self, step: int) -> Iterator[Update]:
        if step < self._warm_steps:
            yield self._warm_start(step)
            return
        if step == self._warm_steps:
            self._context.learner.keep(_WARM)
        yield from self._ppo(step - self._warm_steps)

    def _warm_start(self, step: int) -> Update:
        settings, chat = self._settings, self._context.renderer.chat
        replies = [
            Continuation(self._prompt(Attempt(q, q.attempt)), chat.reply(q.critique))
            for q in self._examples.at(step)
        ]
        peak, rise = settings.warm_start_learning_rate, settings.warmup_steps
        return Update(
            sft_examples(replies),
            metrics={"warm_start": 1},
            learning_rate=learning_rate(step, self._warm_steps, peak, rise),
        )

    def _ppo(self, step: int) -> Iterator[Update]:
        settings = self._settings
        draws = random.Random(f"{settings.seed}/critique/{step}")
        rollouts, metrics, logged = self._roll_out(step, draws)
        if not rollouts:
            yield Update([], metrics=metrics, samples=logged)
            return
        kl = float(torch.cat([rollout.kl for rollout in rollouts]).mean())
        metrics |= {"kl": kl, "kl_beta": self._beta}
        pairs = ppo_examples(
            rollouts, self._beta, settings.discount, settings.gae_lambda, settings.clip_epsilon
        )
        self._beta = adapted_beta(self._beta, kl, settings.kl_target)
        share = learning_rate(step, self.steps - self._warm_steps, 1, settings.warmup_steps)
        for _ in range(settings.ppo_epochs):
            draws.shuffle(pairs)
            for start in range(0, len(pairs), settings.critiques_per_update):
                policy, value = zip(
                    *pairs[start : start + settings.critiques_per_update], strict=True
                )
                rate = share * settings.learning_rate
                yield Update(policy, metrics=metrics, samples=logged, learning_rate=rate)
                yield Update(value, VALUE, learning_rate=share * settings.value_learning_rate)
                metrics, logged = {}, []

    def _roll_out(
        self, step: int, draws: random.Random
    ) -> tuple[list[Rollout], dict[str, float], list[dict[str, Any]]]:
        model = self._task_model
        model.truncated = 0
        questions = self._batches.at(step)
        attempts = model.first(questions)
        prompts = [self._prompt(attempt) for attempt in attempts]
        samples = self._critiques(prompts, draws.getrandbits(63))
        revised = model.revise(attempts, [after_thought(sample.text) for sample in samples])
        built_in, texts = self._rewards(attempts, revised), [a.text for a in revised]
        rewards = [
            self._reward(Completion(sample.text, reward, q.answer, question=q, revision=text))
            for sample, q, text, reward in zip(samples, questions, texts, built_in, strict=True)
        ]
        rows = zip(prompts, samples, rewards, self._baselines(attempts), strict=True)
        rollouts = self._rollouts([(p, s, r - b) for p, s, r, b in rows if r is not None])
        metrics = {
            "reward": mean([reward for reward in rewards if reward is not None]),
            **sample_metrics(samples),
            "truncated_answers": model.truncated,
            "checker_failures": len(samples) - len(rollouts),
        }
        logged = [
            {"question": a.question.text, "attempt": a.text, "critique": sample.text}
            | {"revision": b.text, "reward": reward}
            for a, sample, b, reward in zip(attempts, samples, revised, rewards, strict=True)
        ]
        return rollouts, metrics, logged[:SAMPLES_LOGGED_PER_STEP]

    def _critiques(self, prompts: Sequence[Tokens], seed: int) -> list[Sample]:
        settings = self._settings
        sampling = SamplingParams(settings.max_critique_tokens, 1, settings.temperature, seed=seed)
        return [sample for (sample,) in self._context.sampler.sample(prompts, sampling)]

    def _rollouts(self, scored: Sequence[tuple[Tokens, Sample, float]]) -> list[Rollout]:
        learner = self._context.learner
        replies = [Continuation(prompt, sample.tokens) for prompt, sample, _ in scored]
        with learner.using(_WARM):
            references = learner.score(replies)
        values = self._context.learners[VALUE].score(replies)
        return [
            Rollout(reply, reward, value.new_tensor(sample.logprobs), reference, value)
            for reply, (_, sample, reward), reference, value in zip(
                replies, scored, references, values, strict=True
            )
        ]

    def _baselines(self, attempts: Sequence[Attempt]) -> list[float]:
        """Returns what leaving each answer as it is would earn. Subtracting that keeps an answer
        that was right anyway from counting for its critique. A user's own reward gets none."""
        if self._own_reward is not None:
            return [0.0] * len(attempts)
        return [reward or 0.0 for reward in self._rewards(attempts, attempts)]

    def _rewards(self, first: Sequence[Attempt], revised: Sequence[Attempt]) -> list[float | None]:
        after = self._checker.scores([(attempt.question, attempt.text) for attempt in revised])
        usual = "gain" if self._context.questions.checker == "edit" else "score"
        if (self._settings.reward if self._settings.reward in _REWARDS else usual) == "score":
            return after
        before = self._checker.scores([(attempt.question, attempt.text) for attempt in first])
        return list(map(gain, before, after))

    def _prompt(self, attempt: Attempt) -> Tokens:
        asked = attempt.question.asked(self._context.questions.checker)
        return self._context.renderer.alone(writer_chat(asked, attempt.text), think=False)


def gain(before: float | None, after: float | None) -> float | None:
    """Returns how much a revision raised the score, or 1 if the revision is right."""
    if before is None or after is None:
        return None
    return 1.0 if after == 1 else after - before


METHOD = Method(Rl4fSettings, Rl4f, kinds=(QUESTIONS,), needs_values=lambda settings: settings.ppo)
