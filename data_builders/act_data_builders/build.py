"""From an environment or from logs to a pairs folder."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from act.agents.decoding import Decoding
from act.config import validate
from act.config.settings import RequestSettings
from act.data.identity import code_content
from act.data.pairs import PairSet, read_pairs, write_pairs
from act.data.records import SPLITS, Episode, Pair, Split, normalise
from act.data.runs import model_stamp
from act.data.tool_calls import parse_calls
from act.envs import Demonstrator, Env
from act.envs.checked import open_checked
from act.envs.pool import open_pool
from act.errors import ActError, InputError
from act.runtime.console import notice
from act.runtime.files import require_unused
from act.runtime.journal import Journal, journal_in
from act_data_builders.alternatives import Proposer, given_pairs, make_pairs
from act_data_builders.experts import collect_experts, tasks_by_split
from act_data_builders.hints import Phrasebook, Translator
from act_data_builders.logs import Logs, read_logs
from act_data_builders.logs.in_memory import are_in_memory, as_file
from act_data_builders.settings import PairSettings
from act_data_builders.verify import AS_GOOD, verify_pairs

if TYPE_CHECKING:
    from act.agents.policy import PolicyAgent

_LEADING_CHARS = 1_000_000
_OF_THE_LOG = ("given", "failed")


def build_pairs(out: str | Path, settings: PairSettings | Mapping[str, Any] | Any) -> PairSet:
    """Collects expert episodes, pairs their actions with alternatives, and writes them to `out`.

    A call that was cut short goes on from where it stopped. `sources` may also be a `Dataset`, a
    `DataFrame` or a list of conversations, and any of those may stand in place of `settings`.
    """
    if not isinstance(settings, PairSettings):
        if isinstance(settings, list | tuple) and not settings:
            raise InputError("The list of conversations is empty.")
        if not isinstance(settings, Mapping) or hasattr(settings, "column_names"):
            settings = {"sources": settings}
        if are_in_memory(settings.get("sources")):
            with as_file(settings["sources"], Path(out)) as path:
                return build_pairs(out, {**settings, "sources": [path]})
    out, settings = Path(out), validate(PairSettings, settings, "build-pairs")
    require_unused(out)
    build = _mined if settings.mine else _from_logs if settings.sources else _from_simulator
    key = out.name, settings.definition(), model_stamp(settings.model), code_content(settings.env)
    with journal_in(out.parent, key) as journal, ExitStack() as held:
        data = build(out, settings, journal, held)
    _report(data, settings)
    return data


def _from_simulator(
    out: Path, settings: PairSettings, journal: Journal, held: ExitStack
) -> PairSet:
    assert settings.env is not None
    with open_pool(settings.env, settings.env_options, settings.simulators) as pool:
        env = pool.envs[0]
        if not (isinstance(env, Env) and isinstance(env, Demonstrator)):
            raise InputError(
                f"{settings.env} cannot supply expert episodes. Give it system, max_steps, "
                "tasks(split), reset(task), step(action), close() and expert(task)."
            )
        agent = held.enter_context(_open_agent(settings))
        experts = collect_experts(pool, settings, journal)
    if not experts.episodes:
        cause = next(iter(experts.failures.values()), "It lists no tasks.")
        raise ActError(f"{settings.env} gave no winning episode. {cause} Check its expert.")

    phrasebook = env if isinstance(env, Phrasebook) else None
    pairs, dropped = make_pairs(
        experts.episodes, settings, agent, phrasebook, experts.listed, journal=journal
    )
    dropped = {"episodes": experts.dropped_episodes, "steps": experts.dropped_steps, **dropped}
    pairs, verified = _verified(experts.episodes, pairs, settings, dropped, journal)
    if settings.require_pairs:
        _require_pairs(pairs, dropped, "Raise --episodes, or choose other --alternatives.")
    manifest = _manifest(settings, env, experts.episodes, pairs, dropped) | verified
    manifest |= {"simulated": True}
    manifest |= {"idle_steps_kept": experts.idle_steps_kept, "failures": experts.failures}
    return write_pairs(out, experts.episodes, pairs, manifest)


def _mined(out: Path, settings: PairSettings, journal: Journal, held: ExitStack) -> PairSet:
    """The held-out pairs stay as they are, so that the rounds can be compared."""
    assert settings.mine is not None
    before = read_pairs(Path(settings.mine))
    settings = settings.model_copy(update={"env": before.env, "env_options": before.env_options})
    for name in ("verify", "played"):
        if getattr(settings, name) and before.env is None:
            raise InputError(f"{name!r} needs a simulator, and {before.folder} names none.")
    if settings.played:
        return _played(out, before, settings, journal)
    env = None
    if before.env:
        with closing(open_checked(before.env, before.env_options)) as env:
            pass
    train = before.episodes_in("train")
    phrasebook = env if isinstance(env, Phrasebook) else None
    agent = held.enter_context(_open_agent(settings))
    pairs, dropped = make_pairs(train, settings, agent, phrasebook, journal=journal)
    pairs, verified = _verified(train, pairs, settings, dropped, journal)
    pairs = _preferring(pairs, [p for p in before.pairs_in("train") if p.origin in _OF_THE_LOG])
    remedy = "Raise temperature or alternatives_per_state, in a recipe under the stage's `mine`."
    _require_pairs(pairs, dropped, remedy)
    pairs += [pair for pair in before.pairs if pair.split != "train"]
    episodes = list(before.episodes.values())
    manifest = _manifest(settings, env, episodes, pairs, dropped) | verified
    manifest |= {"simulated": before.manifest.get("simulated", False)}
    manifest |= {"group_field": before.manifest.get("group_field")}
    return write_pairs(out, episodes, pairs, manifest)


def _played(out: Path, before: PairSet, settings: PairSettings, journal: Journal) -> PairSet:
    # It imports PyTorch.
    from act_data_builders.played import play_and_correct

    assert before.env is not None
    size = settings.simulators if "simulators" in settings.model_fields_set else None
    with open_pool(before.env, before.env_options, size) as pool, _open_policy(settings) as agent:
        episodes, pairs, lost = play_and_correct(agent.live(), pool, before, settings, journal)
    dropped = {"episodes": lost, "states": Counter[str](), "alternatives": Counter[str]()}
    pairs, verified = _verified(episodes, pairs, settings, dropped, journal)
    if not pairs:
        raise InputError(f"{settings.model} made no mistake in these tasks. Raise --episodes.")
    manifest = _manifest(settings, pool.envs[0], episodes, pairs, dropped) | verified
    return write_pairs(out, episodes, pairs, manifest | {"simulated": True})


def _verified(
    episodes: Sequence[Episode],
    pairs: list[Pair],
    settings: PairSettings,
    dropped: Mapping[str, Counter[str]],
    journal: Journal,
) -> tuple[list[Pair], dict[str, Any]]:
    """The pairs to keep, and what the manifest gains. Adds to `dropped`."""
    if not (settings.verify and settings.env and pairs):
        return pairs, {}
    with open_pool(settings.env, settings.env_options, settings.simulators) as pool:
        pairs, counts = verify_pairs(pool, {e.id: e for e in episodes}, pairs, journal)
    as_good = Counter({f"{kind}/{AS_GOOD}": count[AS_GOOD] for kind, count in counts.items()})
    dropped["alternatives"].update(+as_good)
    return pairs, {"verified": counts}


def _require_pairs(pairs: Sequence[Pair], dropped: Mapping[str, Counter[str]], remedy: str) -> None:
    if not pairs:
        reasons = _listing(dropped["states"] + dropped["alternatives"])
        if "mirrored" in reasons:
            remedy += " `mirrored` needs actions that copy four or more values from their goals."
        raise InputError(f"No state got an alternative ({reasons}). {remedy}")


def _from_logs(out: Path, settings: PairSettings, journal: Journal, held: ExitStack) -> PairSet:
    env, system = None, ""
    simulated: dict[str, Split] = {}
    if settings.env:
        # Opened now, so that a wrong name or option is not first met after training.
        with closing(open_checked(settings.env, settings.env_options)) as env:
            system = env.system
            tasks = tasks_by_split(env, settings.env)
            simulated = {task.id: split for split in SPLITS for task in tasks[split]}
    logs = read_logs(settings, simulated)
    episodes = [e if e.system or not system else replace(e, system=system) for e in logs.episodes]
    if env:
        logs.noted["episodes_of_no_simulator_task"] = sum(
            e.group not in simulated for e in episodes
        )
    if env and any(episode.tools for episode in episodes):
        tools = _required_tools(settings)
        episodes = [replace(e, tools=tools) if _lacks(e, tools) else e for e in episodes]
        logs.noted["episodes_without_tool_schemas"] = sum(e.tools == "[]" for e in episodes)
    if isinstance(env, Translator):
        for episode in (e for e in episodes if e.id in logs.rejected):
            index, action = logs.rejected[episode.id]
            logs.rejected[episode.id] = index, _reworded(env, episode, index, action)
        steps = {episode.id: episode for episode in episodes}
        logs.failed_pairs = [
            replace(
                pair,
                expert=_reworded(env, steps[pair.episode_id], pair.step, pair.expert),
                alternative=_reworded(env, steps[pair.episode_id], pair.step, pair.alternative),
            )
            for pair in logs.failed_pairs
        ]
        logs.failed_pairs = [
            p for p in logs.failed_pairs if normalise(p.expert) != normalise(p.alternative)
        ]
        episodes = _translated(episodes, env, logs.noted)
    unpaired = [episode for episode in episodes if episode.id not in logs.rejected]
    listed = any(step.admissible for episode in unpaired for step in episode.steps)
    if unpaired and "admissible" in settings.alternatives and not listed:
        raise InputError("These logs list no valid actions. Use --alternatives matched or policy.")
    agent = held.enter_context(_open_agent(settings)) if unpaired else None
    fallbacks: Counter[str] = Counter()
    phrasebook = env if isinstance(env, Phrasebook) else None
    pairs: list[Pair] = []
    dropped: dict[str, Counter[str]] = {"states": Counter(), "alternatives": Counter()}
    if unpaired:
        pairs, dropped = make_pairs(unpaired, settings, agent, phrasebook, None, fallbacks, journal)
    elif settings.model or settings.alternatives != ["matched"]:
        notice("These pairs are ready-made, so --model and --alternatives are not used.")
    given, unusable = given_pairs((e for e in episodes if e.id in logs.rejected), logs.rejected)
    pairs += given
    pairs = _preferring(pairs, logs.failed_pairs)
    if failed := len(logs.failed_pairs):
        notice(f"{failed:,} pairs are of origin `failed`: there a lost run chose otherwise.")
    dropped["alternatives"] += unusable
    if settings.require_pairs:
        _require_pairs(
            pairs,
            dropped,
            "A pair needs two different actions in one split: add episodes, or sample alternatives "
            "with --alternatives policy --model MODEL.",
        )
    dropped = {"episodes": logs.dropped_episodes, "text": +logs.left_out, **dropped}
    manifest = _manifest(settings, env, episodes, pairs, dropped) | {
        "formats": logs.formats,
        "noted": +logs.noted,
        "matched_fallbacks": +fallbacks,
        "group_field": logs.group_field,
        "unused_fields": sorted(logs.unused_fields),
        "ood_values": logs.ood_values,
        "broken": logs.broken,
        "too_long": logs.too_long,
    }
    _report_logs(logs, manifest, settings)
    return write_pairs(out, _typed_first(episodes), pairs, manifest)


def _required_tools(settings: PairSettings) -> str:
    """Some environments declare their tools only once a task is known."""
    assert settings.env is not None
    with closing(open_checked(settings.env, settings.env_options)) as env:
        for task in [task for split in SPLITS for task in env.tasks(split)[:1]][:1]:
            env.reset(task)
        if env.tools is None:
            raise InputError(
                f"These logs call tools, and {settings.env} declares none, so live episodes would "
                "ask for actions that the agent never learnt. Give it `tools`, or leave out --env."
            )
        return env.tools


def _lacks(episode: Episode, tools: str) -> bool:
    """Whether an episode has no schemas, and calls only these tools."""
    if episode.tools != "[]":
        return False
    declared = {tool.get("function", tool).get("name") for tool in json.loads(tools)}
    calls = (call for step in episode.steps for call in parse_calls(step.action) or ())
    return all(name in declared for name, _ in calls)


def _preferring(pairs: list[Pair], logged: Sequence[Pair]) -> list[Pair]:
    """A pair that the log bears out takes the place of an equal one."""
    known = {(pair.episode_id, pair.step, normalise(pair.alternative)) for pair in logged}
    others = (p for p in pairs if (p.episode_id, p.step, normalise(p.alternative)) not in known)
    return [*others, *logged]


def _reworded(env: Translator, episode: Episode, index: int, action: str) -> str:
    alone = replace(episode, steps=(replace(episode.steps[index], action=action),))
    return env.translate(alone).steps[0].action


def _translated(episodes: list[Episode], env: Translator, noted: Counter[str]) -> list[Episode]:
    translated = list(map(env.translate, episodes))
    noted["episodes_translated"] = sum(a != b for a, b in zip(translated, episodes, strict=True))
    return translated


def _typed_first(episodes: Sequence[Episode]) -> list[Episode]:
    """Brings forward the first episode to fill each optional field, if it lies deep in the file.

    `datasets` infers types from a file's first megabytes, and refuses a field that is empty there
    and filled later.
    """
    first: dict[str, tuple[int, str]] = {}
    offset = 0
    for episode in episodes:
        filled = {
            "tools": episode.tools is not None,
            "results": any(step.results for step in episode.steps),
            "admissible": any(step.admissible for step in episode.steps),
        }
        for name in filter(filled.get, filled):
            first.setdefault(name, (offset, episode.id))
        if offset < _LEADING_CHARS:
            offset += len(repr(episode))
    late = {name for at, name in first.values() if at >= _LEADING_CHARS}
    return sorted(episodes, key=lambda episode: episode.id not in late)


def _manifest(
    settings: PairSettings,
    env: Env | None,
    episodes: Sequence[Episode],
    pairs: Sequence[Pair],
    dropped: Mapping[str, Counter[str]],
) -> dict[str, Any]:
    options = getattr(env, "options", None)
    resolved = dict(options) if isinstance(options, Mapping) else settings.env_options
    return {
        "settings": settings.model_copy(update={"env_options": resolved}).model_dump(mode="json"),
        "env_label": getattr(env, "label", settings.env),
        "kept": _count(episodes, pairs),
        "dropped": {unit: dict(sorted(counts.items())) for unit, counts in dropped.items()},
    }


def _open_agent(settings: PairSettings) -> AbstractContextManager[Proposer | None]:
    if "policy" not in settings.alternatives:
        if settings.model:
            notice(f"{settings.model} is not loaded: only 'policy' alternatives use a model.")
        return nullcontext()
    return _open_policy(settings)


def _open_policy(settings: PairSettings) -> AbstractContextManager["PolicyAgent"]:
    # Only `policy` alternatives need torch, which takes seconds to import.
    from act.agents.policy import PolicyAgent

    assert settings.model is not None
    shared = {"max_prompt_tokens", "seed", *RequestSettings.model_fields}
    given = settings.model_dump(include=shared, exclude_unset=True)
    return PolicyAgent.open(settings.model, given, Decoding.of(dict(settings)))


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
        optional = settings.played or (split == "ood" and settings.sources)
        if optional and not kept["episodes"]:
            continue
        short = f" ({asked:,} episodes were asked for)" if kept["episodes"] < (asked or 0) else ""
        notice(f"Kept in {split}: {_listing(kept)}{short}")
    for unit, counts in data.manifest["dropped"].items():
        if counts:
            notice(f"Dropped {unit}: {_listing(counts)}")


def _report_logs(logs: Logs, manifest: Mapping[str, Any], settings: PairSettings) -> None:
    if logs.broken:
        count = logs.dropped_episodes["broken"]
        notice(f"Skipped {count:,} broken records. The first is {logs.broken[0]}.")
    if logs.too_long:
        fate = (
            "Their episodes are left out."
            if settings.drop_too_long
            else "They are kept whole: train with a larger max_prompt_tokens, or leave their "
            "episodes out with --set drop_too_long=true."
        )
        notice(
            f"{logs.noted['long_steps']:,} steps are too long (over {settings.max_step_chars:,} "
            f"characters, max_step_chars). The first is {logs.too_long[0]}. {fate}"
        )
    if bare := logs.noted["episodes_without_tool_schemas"]:
        notice(
            f"{bare:,} episodes are of an agent with tools, but list no schemas, so the model will "
            "train without them. If they are sent when it is served, add --set tools=FILE."
        )
    if unknown := logs.noted["episodes_of_no_simulator_task"]:
        notice(
            f"{unknown:,} episodes name none of the simulator's tasks, so they cannot take its "
            "splits. Give each the `task_id` of its task, or name its field with --group-field."
        )
    if logs.ood_values:
        notice(f"Held out as ood: {settings.ood_field} = {', '.join(logs.ood_values[:10])}")
    for key, label in (("noted", "Noted"), ("matched_fallbacks", "Looser matches")):
        if manifest[key]:
            notice(f"{label}: {_listing(manifest[key])}")
    for split in ("train", "id"):
        if not manifest["kept"][split]["pairs"]:
            notice(f"The {split} split has no pairs. Add tasks, or use --alternatives policy.")
