"""From an environment to a pairs folder."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from act.console import notice
from act.envs import Demonstrator, Env
from act.envs.pool import open_pool
from act.errors import ActError, InputError
from act.files import require_unused
from act.pairs import PairSet, write_pairs
from act.records import SPLITS, Episode, Pair
from act_data_builders.alternatives import Proposer, make_pairs
from act_data_builders.experts import collect_experts
from act_data_builders.hints import Phrasebook
from act_data_builders.settings import PairSettings


def build_pairs(out: Path, settings: PairSettings) -> PairSet:
    """Collects expert episodes, pairs their actions with alternatives, and writes them to `out`."""
    require_unused(out)
    with open_pool(settings.env, settings.env_options, settings.simulators) as pool:
        env = pool.envs[0]
        if not (isinstance(env, Env) and isinstance(env, Demonstrator)):
            raise InputError(
                f"{settings.env} cannot supply expert episodes. Give it system, max_steps, "
                "tasks(split), reset(task), step(action), close() and expert(task)."
            )
        agent = _load_agent(settings)
        experts = collect_experts(pool, settings)
    if not experts.episodes:
        cause = next(iter(experts.failures.values()), "It lists no tasks.")
        raise ActError(f"{settings.env} gave no winning episode. {cause} Check its expert.")

    phrasebook = env if isinstance(env, Phrasebook) else None
    pairs, dropped = make_pairs(experts.episodes, settings, agent, phrasebook, experts.listed)
    dropped = {"episodes": experts.dropped_episodes, "steps": experts.dropped_steps, **dropped}
    if not pairs:
        raise InputError(
            f"No state got an alternative ({_listing(dropped['states'] + dropped['alternatives'])})"
            ". Raise --episodes, or choose other --alternatives."
        )
    options = getattr(env, "options", None)
    resolved = dict(options) if isinstance(options, Mapping) else settings.env_options
    manifest = {
        "settings": settings.model_copy(update={"env_options": resolved}).model_dump(mode="json"),
        "kept": _count(experts.episodes, pairs),
        "dropped": {unit: dict(sorted(counts.items())) for unit, counts in dropped.items()},
        "idle_steps_kept": experts.idle_steps_kept,
        "failures": experts.failures,
    }
    data = write_pairs(out, experts.episodes, pairs, manifest)
    _report(data, settings)
    return data


def _load_agent(settings: PairSettings) -> Proposer | None:
    if "policy" not in settings.alternatives:
        if settings.model:
            notice(f"{settings.model} is not loaded: only 'policy' alternatives use a model.")
        return None
    # Only this kind needs torch, which takes seconds to import.
    from act.agents import PolicyAgent

    assert settings.model is not None
    agent: Proposer = PolicyAgent.load(
        settings.model, max_prompt_tokens=settings.max_prompt_tokens, seed=settings.seed
    )
    return agent


def _count(episodes: Sequence[Episode], pairs: Sequence[Pair]) -> dict[str, Any]:
    return {
        split: {
            "episodes": sum(episode.split == split for episode in episodes),
            "steps": sum(len(episode.steps) for episode in episodes if episode.split == split),
            "pairs": sum(pair.split == split for pair in pairs),
        }
        for split in SPLITS
    }


def _listing(counts: Mapping[str, int] | Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _report(data: PairSet, settings: PairSettings) -> None:
    for split in SPLITS:
        kept, asked = data.manifest["kept"][split], settings.episodes_for(split)
        short = f" ({asked:,} episodes were asked for)" if kept["episodes"] < (asked or 0) else ""
        notice(f"Kept in {split}: {_listing(kept)}{short}")
    for unit, counts in data.manifest["dropped"].items():
        if counts:
            notice(f"Dropped {unit}: {_listing(counts)}")
