"""Supervised training on rationales, which teaches the judge to reason before GRPO starts."""

import random
from collections.abc import Mapping

from act.data.exchange import Exchange
from act.data.mirrors import MIRRORED
from act.data.records import Pair
from act.errors import InputError
from act.judges.base import Judge
from act.methods.critic.settings import CriticSettings
from act.models.tree import Continuation, common_prefix
from act.prompts.messages import both_orders
from act.runtime.journal import Cache
from act.training.example import Example
from act.training.losses import NllLoss
from act.training.method import TrainContext, plan_pairs
from act.training.mirroring import Mirroring
from act.training.rationales import Consequences, explanations, foresight, named_value
from act.training.schedule import learning_rate
from act.training.stage import Update

# A warm start samples nothing, so it can take more of an episode at once than GRPO.
_WARM_START_PAIRS = 16


class WarmStart:
    """Trains by SFT on a rationale and the expert's action, with its own learning rate schedule."""

    def __init__(
        self, settings: CriticSettings, context: TrainContext, judge: Judge, mirroring: Mirroring
    ) -> None:
        self._settings, self._context, self._mirroring = settings, context, mirroring
        self._judge = judge
        window = max(settings.states_per_episode, _WARM_START_PAIRS)
        own = {"steps": settings.warm_start_steps, "epochs": 1, "states_per_episode": window}
        self._batches, self.steps = plan_pairs(settings.model_copy(update=own), context)
        self._consequences = None
        if settings.rationales == "mirrored":
            if all(pair.origin != MIRRORED for pair in context.data.pairs_in("train")):
                raise InputError(
                    f"rationales=mirrored needs mirrored pairs, and {context.data.folder} has none "
                    "in train. Build it with --alternatives mirrored."
                )
        elif settings.rationales == "simulator" or context.data.manifest.get("simulated"):
            pool = context.simulators(2, "rationales=simulator")
            self._consequences = Consequences(context.data, pool)
        self._explained: dict[Pair, str] | None = None

    def update(self, step: int) -> Update:
        settings, data, renderer = self._settings, self._context.data, self._context.renderer
        pairs, examples = self._batches.at(step), []
        draws = random.Random(f"{settings.seed}/warm/{step}")
        twins = self._mirroring.twins((data.episodes[pair.episode_id] for pair in pairs), step)
        mirrored = dict(zip(pairs, twins, strict=True))
        thoughts = self._thoughts({pair: exchange for pair, (_, exchange) in mirrored.items()})
        for stored, either in thoughts.items():
            twin, exchange = mirrored[stored]
            pair = exchange.pair(stored)
            order, thought = draws.choice([*zip(both_orders(pair), either, strict=True)])
            prompt = self._judge.prompt(renderer, twin.state(pair.step), order)
            reply = renderer.reasoned_answer(thought, pair.expert)
            # Thought and choice are separate examples, so the long thought does not dominate.
            cut = common_prefix(reply, renderer.reasoned_answer(thought, pair.alternative))
            parts = (
                Continuation(prompt, reply[:cut]),
                Continuation(prompt + reply[:cut], reply[cut:]),
            )
            examples += [Example((part,), NllLoss()) for part in parts]
        peak = settings.warm_start_learning_rate, settings.warmup_steps
        metrics = {"rationales": len(thoughts), "unexplained": len(pairs) - len(thoughts)}
        return Update(
            examples, metrics=metrics, learning_rate=learning_rate(step, self.steps, *peak)
        )

    def _thoughts(self, exchanges: Mapping[Pair, Exchange]) -> dict[Pair, list[str]]:
        """Returns two rationales per explainable pair, one for each order of its two actions."""
        thoughts = {}
        if self._settings.rationales == "mirrored":
            for pair, exchange in exchanges.items():
                if pair.origin == MIRRORED:
                    thoughts[pair] = [named_value(exchange.pair(pair))] * 2
        elif self._settings.rationales == "simulator":
            assert self._consequences is not None
            for pair, seen in self._consequences.of([*exchanges]).items():
                state = self._context.data.state(pair)
                both = list(zip((pair.expert, pair.alternative), seen, strict=True))
                thoughts[pair] = [exchanges[pair](foresight(state, o)) for o in (both, both[::-1])]
        else:
            if self._explained is None:
                self._explained = self._explain()
            for pair, exchange in exchanges.items():
                if text := self._explained.get(pair):
                    thoughts[pair] = [exchange(text)] * 2
        return thoughts

    def _explain(self) -> dict[Pair, str]:
        """Returns the teacher's rationale for each pair that the warm start will train on.

        The rationales are cached on disk, so that a resumed run trains on the same text.
        """
        settings, context = self._settings, self._context
        steps = range(min(self.steps, self._batches.steps_per_epoch))
        pairs = [pair for step in steps for pair in self._batches.at(step)]
        journal = Cache(context.folder / "cache", "rationales")
        with context.teacher(settings.teacher, settings) as teacher:
            tokens = settings.max_reply_tokens
            return explanations(teacher, context.data, pairs, self._consequences, tokens, journal)
