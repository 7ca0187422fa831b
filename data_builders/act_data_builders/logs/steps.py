"""Logs that already list their steps: act's episodes, rollouts and ScienceWorld's gold paths."""

from collections.abc import Mapping
from typing import Any

from act.data.conversations import wording
from act.data.conversations.draft import Draft, decoded, expect, first_of
from act.data.conversations.marks import is_cut_off, is_to_be_learnt
from act.data.pairs import tool_fault
from act.data.records import SPLITS, Step, normalise
from act.data.sources.decoding import BrokenRecord
from act.data.sources.fields import with_folded_keys


def read_steps(record: Mapping[str, Any]) -> Draft:
    """act's own episodes are taken as they stand."""
    own = record.get("split") in SPLITS and "end_reason" in record
    unanswered = ""
    draft = Draft("act episodes" if own else "lists of steps", [])
    for number, step in enumerate(expect(record["steps"], list, "'steps'")):
        step = with_folded_keys(expect(step, dict, f"step {number}"))
        observation = expect(step.get("observation"), str, f"'observation' of step {number}")
        action = expect(step.get("action"), str, f"'action' of step {number}")
        thought, said = first_of(step, "thought", "reasoning"), step.get("said")
        if not own:
            written, action = action, wording.action_of(action, draft.left_out)
            thought = thought or wording.thought_in(written[: max(written.rfind(action), 0)])
        elif normalise(str(step.get("logged_action"))) == normalise(action):
            action = str(step.get("logged_action") or action)
        # In live play, a reply without an action is a step that the next prompt shows.
        if not (action.strip() or (own and step.get("masked"))):
            draft.left_out["turns_without_action"] += 1
            unanswered = _joined(unanswered, observation)
            continue
        observation, unanswered = _joined(unanswered, observation), ""
        valid = _texts(first_of(step, "admissible", "valid_actions", "admissible_commands"), number)
        # A list without the action that was taken is not the complete list.
        if not own and valid is not None and normalise(action) not in map(normalise, valid):
            draft.left_out["incomplete_action_lists"] += 1
            valid = None
        results = _texts(step.get("results"), number) or ()
        thought, said = (text if isinstance(text, str) else "" for text in (thought, said))
        masked = not is_to_be_learnt(step)
        draft.steps.append(
            Step(observation, action, valid, results, masked, thought=thought, said=said)
        )
        if is_cut_off(step | {"status": None}):
            draft.spoil("cut_off_replies")
    opening = draft.steps[0].observation if draft.steps else ""
    draft.goal = expect(first_of(record, "goal", "instruction") or opening, str, "'goal'")
    draft.system = expect(record.get("system") or "", str, "'system'")
    if own:
        draft.task = expect(record.get("task") or "", str, "'task'")
        draft.goal = expect(record.get("goal", opening), str, "'goal'")
    if record.get("tools") is not None:
        decoded(record["tools"], "'tools'")
        draft.tools = expect(record["tools"], str, "'tools' beside 'steps'")
    if fault := tool_fault(draft.tools, draft.steps):
        raise BrokenRecord(fault)
    return draft


def _joined(unanswered: str, observation: str) -> str:
    """What was seen before a thought is still there to act on, and `OK.` adds nothing."""
    if not unanswered:
        return observation
    is_new = observation.strip() not in ("", "OK", "OK.", unanswered.strip())
    return f"{unanswered}\n{observation}" if is_new else unanswered


def _texts(value: Any, number: int) -> tuple[str, ...] | None:
    if value is None:
        return None
    subject = f"the valid actions or results of step {number}"
    return tuple(expect(text, str, f"each of {subject}") for text in expect(value, list, subject))


def read_gold_path(record: Mapping[str, Any]) -> Draft:
    """Each entry holds the observation that follows its action. The path ends with its task."""
    goal = expect(record["taskDescription"], str, "'taskDescription'")
    draft = Draft("ScienceWorld gold paths", [], goal, task=str(record.get("taskName", "")))
    path = expect(record["path"], list, "'path'")
    seen = goal
    for number, entry in enumerate(path, start=1):
        entry = expect(entry, dict, f"entry {number} of 'path'")
        draft.steps.append(Step(seen, expect(entry.get("action"), str, f"action {number}")))
        seen = expect(entry.get("observation"), str, f"observation {number}")
        draft.outcome = {"score": entry.get("score")}
        if str(entry.get("isCompleted")).lower() == "true":
            draft.left_out["steps_after_done"] += len(path) - number
            break
    return draft
