"""Prompts, beside their parsers.

A chat is append-only: instructions, goal and history come first and what changes comes last, so
that the steps of an episode share their prefix.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from act.console import notice
from act.errors import InputError
from act.models.chat import ChatEncoder, Message
from act.models.tree import Continuation, Tokens
from act.records import Episode, Pair, State

Judge = Literal["reasoned", "direct"]

MAX_ACTION_TOKENS = 128
OPEN, CLOSE = "<action>", "</action>"
_INSTRUCTION = f"Give each action as {OPEN}...{CLOSE}."
_QUESTIONS: dict[Judge, str] = {
    "direct": "Which is better?\n1. {}\n2. {}",
    "reasoned": (
        "Which is the better next action?\n1. {}\n2. {}\n"
        f"Reason about what each would achieve, then copy the better one into {OPEN}...{CLOSE}."
    ),
}
# History is dropped in blocks, so that neighbouring steps still share a prefix.
_STEPS_PER_BLOCK = 4


def tagged(action: str) -> str:
    return f"{OPEN}{action}{CLOSE}"


def parse_action(reply: str) -> str | None:
    """The text in the last complete pair of tags after any thought; None if absent or empty."""
    _, opened, rest = reply.rpartition("</think>")[2].rpartition(CLOSE)[0].rpartition(OPEN)
    if not opened or reply.rfind("<think>") > reply.rfind("</think>"):
        return None
    return rest.partition(CLOSE)[0].strip() or None


def both_orders(pair: Pair) -> tuple[tuple[str, str], tuple[str, str]]:
    """The candidates with the expert's first, then with it second."""
    return (pair.expert, pair.alternative), (pair.alternative, pair.expert)


def messages(state: State, question: str = "", dropped: int = 0) -> list[Message]:
    """The chat for a state, less its `dropped` oldest steps. The goal always stays."""
    chat = [{"role": "system", "content": f"{state.system}\n{_INSTRUCTION}".strip()}]
    for step in state.history[dropped:]:
        chat.append({"role": "user", "content": step.observation})
        chat.append({"role": "assistant", "content": tagged(step.action)})
    listed = "Valid actions: " + "; ".join(state.admissible) if state.admissible else ""
    chat.append({"role": "user", "content": _paragraphs(state.observation, listed, question)})
    gap = f"({dropped} earlier steps are not shown.)" if dropped else ""
    chat[1]["content"] = _paragraphs(state.goal, gap, chat[1]["content"])
    return chat


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


@dataclass
class Prompter:
    """Encodes states within a token budget. `counts` tallies prompts, and those that lost steps."""

    chat: ChatEncoder
    max_tokens: int
    context_tokens: int | None = None
    show_admissible: bool = True
    counts: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.reserve(MAX_ACTION_TOKENS)

    def reserve(self, reply_tokens: int) -> None:
        """Lowers the budget, if need be, to leave room in the model's context for a reply."""
        if self.context_tokens is None:
            return
        if reply_tokens >= self.context_tokens:
            raise InputError(
                f"A reply of {reply_tokens} tokens leaves no room for a prompt in the model's "
                f"context of {self.context_tokens}. Lower max_reply_tokens, or use another model."
            )
        self.max_tokens = min(self.max_tokens, self.context_tokens - reply_tokens)

    def acting(self, state: State) -> Tokens:
        return self._fit(state, "", thinking=False)

    def judging(self, state: State, candidates: tuple[str, str], judge: Judge) -> Tokens:
        question = _QUESTIONS[judge].format(*candidates)
        return self._fit(state, question, thinking=judge == "reasoned")

    def demonstration(self, state: State, action: str) -> Continuation:
        return Continuation(self.acting(state), self.chat.reply(tagged(action)))

    def verdicts(self, state: State, pair: Pair) -> tuple[Continuation, ...]:
        """The expert's action then the alternative as the direct answer, in each of both orders.

        Each runs through its closing tag, so that one which begins the other is not favoured.
        """
        prompts = [self.judging(state, order, "direct") for order in both_orders(pair)]
        answers = [self.chat.text(tagged(action)) for action in (pair.expert, pair.alternative)]
        return tuple(Continuation(prompt, answer) for prompt in prompts for answer in answers)

    def require_steps_fit(self, episodes: Iterable[Episode]) -> None:
        """Raises now for a state that would not fit in the middle of a run."""
        for episode in episodes:
            for step in range(len(episode.steps)):
                self._require_fit(episode, step, "", thinking=False)

    def require_pairs_fit(
        self, episodes: Mapping[str, Episode], pairs: Iterable[Pair], judge: Judge
    ) -> None:
        for pair in pairs:
            question = _QUESTIONS[judge].format(pair.expert, pair.alternative)
            self._require_fit(episodes[pair.episode_id], pair.step, question, judge == "reasoned")

    def report(self) -> None:
        if self.counts["shortened"]:
            notice(
                f"{self.counts['shortened']} of {self.counts['prompts']} prompts lost their oldest "
                f"steps to fit {self.max_tokens} tokens (max_prompt_tokens)."
            )

    def _require_fit(self, episode: Episode, step: int, question: str, thinking: bool) -> None:
        bare = self._encode(episode.state(step), question, thinking, dropped=step)
        self._check(bare, f"The prompt for step {step} of episode {episode.id!r}")

    def _check(self, prompt: Tokens, subject: str) -> None:
        if len(prompt) > self.max_tokens:
            raise InputError(
                f"{subject} needs {len(prompt)} tokens even without its history, and the limit is "
                f"{self.max_tokens}. Raise it with --set max_prompt_tokens=N, as far as the "
                "model's context allows, or shorten the observation."
            )

    def _encode(self, state: State, question: str, thinking: bool, dropped: int) -> Tokens:
        if not self.show_admissible:
            state = replace(state, admissible=None)
        return self.chat.prompt(messages(state, question, dropped), thinking)

    def _fit(self, state: State, question: str, thinking: bool) -> Tokens:
        steps = len(state.history)

        def encode(blocks: int) -> Tokens:
            return self._encode(state, question, thinking, min(blocks * _STEPS_PER_BLOCK, steps))

        blocks, prompt = _fewest_dropped(encode, -(-steps // _STEPS_PER_BLOCK), self.max_tokens)
        self._check(prompt, "A prompt")
        self.counts.update(prompts=1, shortened=int(blocks > 0))
        return prompt


def _fewest_dropped(encode: Callable[[int], Tokens], blocks: int, limit: int) -> tuple[int, Tokens]:
    """Searches outwards from the newest steps, so that the cost follows the limit, not the episode.

    If nothing fits, returns the prompt with every block dropped.
    """
    too_few, enough, stride = -1, blocks + 1, 8
    best: Tokens = ()
    while enough - too_few > 1:
        trial = max(enough - stride, 0) if too_few < 0 else (too_few + enough) // 2
        prompt = encode(trial)
        if len(prompt) <= limit or trial == blocks:
            enough, best, stride = trial, prompt, stride * 2
        else:
            too_few = trial
    return enough, best
