"""NLAC's training step: play, train the critic, train the policy, update the target network."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from act.data.chats import after_thought
from act.data.folders import PAIRS, QUESTIONS
from act.data.pairs import PairSet
from act.data.records import Episode, State
from act.inference.protocol import Meter
from act.methods.nlac.answers import NO_ANSWER, Answers
from act.methods.nlac.episodes import Episodes
from act.methods.nlac.replay_buffer import ReplayBuffer, Transition
from act.methods.nlac.settings import TARGET, NlacSettings
from act.methods.nlac.warm_start import TRIES, written_from
from act.models.tree import Continuation
from act.runtime.console import notice
from act.training.losses import sft_examples
from act.training.method import Method, TrainContext
from act.training.schedule import learning_rate
from act.training.stage import SAMPLES_LOGGED_PER_STEP, Update, mean

_FIRST = "first"
_LEAST_READABLE = 0.5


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
    """The NLAC training stage, which also evaluates itself by playing greedily on `dev`."""

    metric = "score"

    def __init__(self, settings: NlacSettings, context: TrainContext) -> None:
        self._meter, tokens = Meter(context.sampler), settings.max_reply_tokens
        context = replace(context, sampler=self._meter).reserving(tokens)
        self._settings, self._context = settings, context
        self._teacher = context.generator(settings.teacher, settings).reserving(tokens)
        kind = Episodes if isinstance(context.source, PairSet) else Answers
        self._world: Episodes | Answers = kind(settings, context, self._teacher)
        self.steps, self._changed = self._world.steps, 0
        self._memory = ReplayBuffer(settings.replay_capacity, settings.priority_exponent)
        usual = self.steps // 3 if settings.templates else 0
        self._warm_steps = (
            usual if settings.critic_only_steps is None else settings.critic_only_steps
        )
        context.learner.keep(TARGET)
        if self._warm_steps:
            context.learner.keep(_FIRST)

    def state_dict(self) -> dict[str, Any]:
        return {"memory": self._memory.dump(), "changed": self._changed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memory.load(state["memory"])
        self._changed = state["changed"]

    def measure(self) -> dict[str, float]:
        return {self.metric: self._world.dev_score(), "sampled_tokens": self._meter.read()}

    def unmet_precondition(self, step: int, items: int) -> str | None:
        """Checks, before the first refinement, that futures and refinements can be read."""
        if step != self._warm_steps:
            return None
        states = self._world.dev_states(items)
        drafts = self._drafts(states, random.Random(f"{self._settings.seed}/nlac/dev"))
        futures = sum(self._world.value(draft.futures[draft.first]) is not None for draft in drafts)
        refined = sum(draft.refined for draft in drafts)
        said = (
            f"In {len(states)} dev states, the model wrote {len(drafts)} actions, {futures} "
            f"futures and {refined} refinements that can be read"
        )
        # Without a warm start, a teacher's targets have yet to teach the model to write futures.
        needed = refined if self._settings.teacher and not step else min(futures, refined)
        if needed >= _LEAST_READABLE * len(states):
            notice(f"{said}.")
            return None
        return (
            f"{said}, and NLAC needs half. In a new run, raise max_reply_tokens, or lengthen the "
            "warm start with critic_only_steps. If actions are missing, imitate first."
        )

    def updates(self, step: int) -> Iterator[Update]:
        # The schedule is one step longer than the run, so that older runs resume exactly.
        peak = self._settings.learning_rate, self._settings.warmup_steps
        rate = learning_rate(step, self.steps + 1, *peak)
        for update in self._step(step):
            metrics = {**update.metrics, "sampled_tokens": self._meter.read()}
            yield replace(update, metrics=metrics, learning_rate=rate)
        if step == self.steps - 1 >= self._warm_steps and not self._changed:
            notice(
                "No refinement changed an action, so the policy learnt nothing new. Read the "
                "futures in the samples. If they are wrong, raise critic_only_steps or steps."
            )

    def _step(self, step: int) -> Iterator[Update]:
        settings = self._settings
        draws = random.Random(f"{settings.seed}/nlac/{step}")
        if step < self._warm_steps:
            yield self._warm_start(step, draws)
        else:
            episodes = self._world.collect(step, draws.getrandbits(63))
            self._memory.add(episodes)
            batch = self._memory.sample(
                settings.replays_per_step, settings.states_per_episode, draws
            )
            yield self._critic_update(batch, self._played(episodes))
            yield self._policy_update([transition.state for transition in batch], draws)
        self._context.learner.blend(TARGET, settings.target_rate)

    def _played(self, episodes: Sequence[Episode]) -> dict[str, float]:
        return {
            "reward": mean([episode.score for episode in episodes]),
            "replay": len(self._memory),
        }

    def _warm_start(self, step: int, draws: random.Random) -> Update:
        """Trains the critic on episodes that the starting weights play. The policy imitates their
        actions, so that it does not forget how to act."""
        world, settings = self._world, self._settings
        with self._context.learner.using(_FIRST):
            episodes = world.collect(
                step, draws.getrandbits(63), TRIES if settings.templates else 1
            )
        batch = played = self._memory.add(episodes)
        if len(played) > (most := settings.replays_per_step * settings.states_per_episode):
            batch = draws.sample(played, most)
        if settings.templates:
            examples = written_from(batch, played, world, self._context.renderer.chat, draws)
            update = Update(examples, metrics=self._played(episodes))
        else:
            update = self._critic_update(batch, self._played(episodes))
        acted = (t for t in batch if t.action != NO_ANSWER)
        acting = sft_examples(world.demonstration(t.state, t.action) for t in acted)
        return replace(update, examples=[*update.examples, *acting])

    def _critic_update(self, batch: Sequence[Transition], metrics: Mapping[str, float]) -> Update:
        world, chat = self._world, self._context.renderer.chat
        taught, backed_up = [], world.targets(batch)
        for transition, backup in zip(batch, backed_up, strict=True):
            if text := backup or world.as_played(transition):
                taught.append((transition, text))
            else:
                transition.prioritise(transition.priority / 2)
        replies = [
            Continuation(
                world.prompt(t.state, world.prediction_request(t.action)), chat.reply(text)
            )
            for t, text in taught
        ]
        if self._settings.priority_exponent:
            for (transition, _), scores in zip(
                taught, self._context.learner.score(replies), strict=True
            ):
                loss = -float(scores.mean())
                transition.prioritise(loss if math.isfinite(loss) else 0)
        logged = [{"action": transition.action, "target": text} for transition, text in taught]
        counts = {"targets": len(taught), "unusable_targets": len(batch) - len(taught)}
        counts["played_targets"] = len(taught) - sum(map(bool, backed_up))
        return Update(
            sft_examples(replies),
            metrics={**metrics, **counts},
            samples=logged[:SAMPLES_LOGGED_PER_STEP],
        )

    def _drafts(self, states: Sequence[State], draws: random.Random) -> list[_Draft]:
        """Samples an action in each state, and refines it. A state without one is left out."""
        drawn = self._world.draw(states, self._settings.drawing(draws.getrandbits(63)))
        drafts = [_Draft(s, a, a) for s, a in zip(states, drawn, strict=True) if a]
        for _ in range(self._settings.refinement_rounds):
            self._refine(drafts, draws)
        return drafts

    def _policy_update(self, states: Sequence[State], draws: random.Random) -> Update:
        drafts = self._drafts(states, draws)
        kept = [draft for draft in drafts if draft.refined]
        counts = Counter(
            distilled=len(kept),
            changed=sum(draft.action != draft.first for draft in kept),
            unusable_actions=len(states) - len(kept),
        )
        self._changed += counts["changed"]
        return Update(
            sft_examples([self._world.demonstration(draft.state, draft.action) for draft in kept]),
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
        new, old = (self._world.value(draft.futures[a]) for a in (action, draft.action))
        return new is not None and (old is None or new > old)

    def _predict(self, cases: Sequence[tuple[_Draft, str]]) -> None:
        world = self._world
        new = list({(id(d), a): (d, a) for d, a in cases if a not in d.futures}.values())
        asked = [(draft.state, world.prediction_request(action)) for draft, action in new]
        replies = world.ask(self._context.policy, asked, self._settings.greedy)
        for (draft, action), reply in zip(new, replies, strict=True):
            draft.futures[action] = after_thought(reply.text)

    def _decision(self, draft: _Draft) -> dict[str, Any]:
        """Formats an action and its refinements as a decision record, which the report can show."""
        candidates = []
        for action in dict.fromkeys([*draft.futures, draft.action]):
            future, critique = draft.futures.get(action, ""), draft.critiques.get(action)
            note = f"{future}\nCritique: {critique}" if critique else future
            value = self._world.value(future)
            candidates.append({"action": action, "q": value and value[0], "note": note})
        seen = {"goal": draft.state.goal, "observation": draft.state.observation}
        return seen | {"action": draft.action, "candidates": candidates}


METHOD = Method(NlacSettings, Nlac, measures=("action", "live"), kinds=(PAIRS, QUESTIONS))
