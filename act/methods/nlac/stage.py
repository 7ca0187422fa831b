"""One step of NLAC: collect, train the critic, train the policy, and move the target."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from act.data.chats import after_thought
from act.data.records import State
from act.inference.generators import TextGenerator
from act.inference.protocol import Meter
from act.methods.nlac.replay_buffer import ReplayBuffer, Transition
from act.methods.nlac.settings import NlacSettings
from act.methods.nlac.world import TARGET, World
from act.models.tree import Continuation
from act.runtime.console import notice
from act.training.example import Example
from act.training.losses import sft_examples
from act.training.method import TrainContext
from act.training.stage import SAMPLES_LOGGED_PER_STEP, Update, mean

_BEST, _FIRST = "best", "first"


@dataclass
class _Draft:
    """An action that is being refined. `futures` and `critiques` are keyed by action."""

    state: State
    first: str
    action: str
    futures: dict[str, str] = field(default_factory=dict)
    critiques: dict[str, str] = field(default_factory=dict)
    refined: bool = False


class Nlac:
    """The NLAC stage. An extra last step puts back the weights that did best on `dev`."""

    def __init__(
        self,
        settings: NlacSettings,
        context: TrainContext,
        world: World,
        teacher: TextGenerator,
        meter: Meter,
    ) -> None:
        self._meter = meter
        self._settings, self._context, self._world, self._teacher = (
            settings,
            context,
            world,
            teacher,
        )
        self.steps = world.steps + 1
        self._memory = ReplayBuffer(settings.replay_capacity, settings.priority_exponent)
        self._best, self._worst, self._changed = (-1.0, 0), 1.0, 0
        context.learner.keep(TARGET)
        context.learner.keep(_BEST)
        if settings.critic_only_steps:
            context.learner.keep(_FIRST)

    def state_dict(self) -> dict[str, Any]:
        progress = {"best": self._best, "worst": self._worst, "changed": self._changed}
        return {"memory": self._memory.dump(), **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memory.load(state["memory"])
        self._best = tuple(state["best"])
        self._worst, self._changed = state["worst"], state["changed"]

    def updates(self, step: int) -> Iterator[Update]:
        for update in self._step(step):
            yield replace(update, metrics={**update.metrics, "sampled_tokens": self._meter.read()})

    def _step(self, step: int) -> Iterator[Update]:
        settings, learner, last = self._settings, self._context.learner, step == self.steps - 1
        checked = self._check(step) if last or step % settings.dev_every == 0 else {}
        if last:
            learner.swap(_BEST)
            self._conclude()
            yield Update([], metrics=checked | {"best_step": self._best[1]})
            return
        draws = random.Random(f"{settings.seed}/nlac/{step}")
        episodes = self._world.collect(step, draws.getrandbits(63))
        self._memory.add(episodes)
        batch = self._memory.sample(settings.replays_per_step, settings.states_per_episode, draws)
        played = {"reward": mean([one.score for one in episodes]), "replay": len(self._memory)}
        update = self._critic_update(batch, played | checked)
        if step < settings.critic_only_steps:
            yield replace(update, examples=[*update.examples, *self._habits(batch, draws)])
        else:
            yield update
            yield self._policy_update([one.state for one in batch], draws)
        learner.blend(TARGET, settings.target_rate)

    def _conclude(self) -> None:
        score, step = self._best
        notice(f"Keeping the weights that scored {score:.3f} on dev, after {step} steps.")
        if score == self._worst:
            notice("Every check scored the same, so these are the last. Raise dev_episodes.")
        if not self._changed:
            notice(
                "No refinement changed an action, so the policy learnt nothing new. Raise steps, "
                "or max_reply_tokens if the log has many unusable_actions."
            )

    def _check(self, step: int) -> dict[str, float]:
        score = self._world.dev_score()
        self._worst = min(self._worst, score)
        if score >= self._best[0]:
            self._best = score, step
            self._context.learner.keep(_BEST)
        return {"dev_score": score}

    def _critic_update(self, batch: Sequence[Transition], metrics: Mapping[str, float]) -> Update:
        world, chat = self._world, self._context.renderer.chat
        taught, backed_up = [], world.targets(batch)
        for one, backup in zip(batch, backed_up, strict=True):
            if text := backup or world.as_played(one):
                taught.append((one, text))
            else:
                one.prioritise(one.priority / 2)
        replies = [
            Continuation(
                world.prompt(t.state, world.prediction_request(t.action)), chat.reply(text)
            )
            for t, text in taught
        ]
        if self._settings.priority_exponent:
            for (one, _), scores in zip(taught, self._context.learner.score(replies), strict=True):
                loss = -float(scores.mean())
                one.prioritise(loss if math.isfinite(loss) else 0)
        logged = [{"action": one.action, "target": text} for one, text in taught]
        counts = {"targets": len(taught), "unusable_targets": len(batch) - len(taught)}
        counts["played_targets"] = len(taught) - sum(map(bool, backed_up))
        return Update(
            sft_examples(replies),
            metrics={**metrics, **counts},
            samples=logged[:SAMPLES_LOGGED_PER_STEP],
        )

    def _habits(self, batch: Sequence[Transition], draws: random.Random) -> list[Example]:
        """Imitates the starting policy, so that the model does not forget how to act."""
        states, sampling = [t.state for t in batch], self._settings.drawing(draws.getrandbits(63))
        with self._context.learner.using(_FIRST):
            drawn = zip(states, self._world.draw(states, sampling), strict=True)
        return sft_examples([self._world.demonstration(s, action) for s, action in drawn if action])

    def _policy_update(self, states: Sequence[State], draws: random.Random) -> Update:
        drawn = self._world.draw(states, self._settings.drawing(draws.getrandbits(63)))
        drafts = [_Draft(s, a, a) for s, a in zip(states, drawn, strict=True) if a]
        for _ in range(self._settings.refinement_rounds):
            self._refine(drafts, draws)
        kept = [draft for draft in drafts if draft.refined]
        counts = Counter(
            distilled=len(kept),
            changed=sum(draft.action != draft.first for draft in kept),
            unusable_actions=len(states) - len(kept),
        )
        self._changed += counts["changed"]
        return Update(
            sft_examples([self._world.demonstration(one.state, one.action) for one in kept]),
            metrics=counts,
            samples=[self._decision(draft) for draft in kept[:SAMPLES_LOGGED_PER_STEP]],
        )

    def _refine(self, drafts: Sequence[_Draft], draws: random.Random) -> None:
        settings, world = self._settings, self._world
        self._predict([(draft, draft.action) for draft in drafts])
        cases = [(draft.state, draft.action, draft.futures[draft.action]) for draft in drafts]
        for draft, critique in zip(drafts, world.critiques(cases), strict=True):
            draft.critiques[draft.action] = critique
        tries = [draft for draft in drafts for _ in range(settings.refinements)]
        asked = [
            (d.state, world.refinement_request(d.action, d.critiques[d.action])) for d in tries
        ]
        replies = world.ask(self._teacher, asked, settings.drawing(draws.getrandbits(63)))
        actions = map(world.read_refinement, replies)
        offered = [(draft, action) for draft, action in zip(tries, actions, strict=True) if action]
        if settings.check_refinements:
            self._predict(offered)
        for draft, action in offered:
            if not settings.check_refinements or self._is_better(draft, action):
                draft.action = action
            draft.refined = True

    def _is_better(self, draft: _Draft, action: str) -> bool:
        new, old = (self._world.worth(draft.futures[one]) for one in (action, draft.action))
        return new is not None and (old is None or new > old)

    def _predict(self, cases: Sequence[tuple[_Draft, str]]) -> None:
        world = self._world
        new = list({(id(d), a): (d, a) for d, a in cases if a not in d.futures}.values())
        asked = [(draft.state, world.prediction_request(action)) for draft, action in new]
        replies = world.ask(self._context.policy, asked, self._settings.greedy)
        for (draft, action), reply in zip(new, replies, strict=True):
            draft.futures[action] = after_thought(reply.text)

    def _decision(self, draft: _Draft) -> dict[str, Any]:
        """Describes a draft in the form of an evaluation's decisions, which the report can show."""
        candidates = []
        for action in dict.fromkeys([*draft.futures, draft.action]):
            future, critique = draft.futures.get(action, ""), draft.critiques.get(action)
            note = f"{future}\nCritique: {critique}" if critique else future
            worth = self._world.worth(future)
            candidates.append({"action": action, "q": worth and worth[0], "note": note})
        seen = {"goal": draft.state.goal, "observation": draft.state.observation}
        return seen | {"action": draft.action, "candidates": candidates}
