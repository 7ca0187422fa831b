"""A frozen task model that answers and revises, and the prompt of the critic that advises it."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from act.data.chats import Chat, after_thought, turns
from act.data.questions.folder import QuestionSet
from act.data.questions.question import Attempt, Question
from act.data.runs import model_stamp
from act.errors import ActError, InputError
from act.inference.generators import TextGenerator
from act.inference.protocol import Reply, SamplingParams
from act.methods.rl4f.eval_settings import RepairSettings
from act.rewards import sorting
from act.runtime.journal import Cache

CRITIQUE_REQUEST = "Say briefly what to change in the attempt."
_REVISE = "Correct the attempt. Reply with the answer alone."
_REQUESTS_PER_CALL = 64

Advise = Callable[[Sequence[Attempt]], list[str]]
"""A function that gives each attempt a critique."""


def shown(asked: str, attempt: str, critique: str = "") -> str:
    return f"{asked}\nAttempt: {attempt}" + (f"\nFeedback: {critique}" if critique else "")


def writer_chat(asked: str, attempt: str) -> Chat:
    return [{"role": "system", "content": CRITIQUE_REQUEST}, *turns(shown(asked, attempt))]


class TaskModel:
    """The frozen model whose answers are critiqued. It is prompted few-shot, and decodes greedily.

    Replies are cached, and it raises if it would need more than `max_requests` distinct requests.
    `truncated` counts the replies that reached their token limit, and `cut` has their texts.
    """

    def __init__(
        self,
        generator: TextGenerator,
        data: QuestionSet,
        settings: RepairSettings,
        cache: Path | None,
        max_requests: int | None = None,
    ) -> None:
        longest = max(settings.max_answer_tokens, settings.max_critique_tokens)
        generator = generator.reserving(longest)
        self._generator, self._settings, self._checker = generator, settings, data.checker
        loaded = [getattr(settings, key, None) for key in ("dtype", "load_in_4bit")]
        self._cache = Cache(cache, (model_stamp(settings.task_model), loaded))
        self._max_requests = max_requests
        self._shots = _varied(data.questions_in("train"), settings.shots)
        self._critiqued = [shot for shot in self._shots if shot.critique]
        self.truncated = 0
        self.cut: set[str] = set()

    def require_usable(self, questions: Sequence[Question]) -> None:
        settings = self._settings
        given = settings.first_answers == "given"
        if given and (lacking := next((q for q in questions if not q.attempt), None)):
            raise InputError(
                f"The question {lacking.text[:60]!r} has no 'attempt'. Give every question one, "
                "or use first_answers=model."
            )
        chats = (self._revision(Attempt(q, q.attempt if given else ""), " ") for q in questions)
        spare = settings.max_answer_tokens + settings.max_critique_tokens
        self._generator.require_chats_fit(chats, think=False, spare=spare)

    def first(self, questions: Sequence[Question]) -> list[Attempt]:
        texts = [question.attempt for question in questions]
        if self._settings.first_answers == "model":
            shots = [(self._asked(q), q.reply(self._checker)) for q in self._shots]
            chats = [_chat("", shots, self._asked(question)) for question in questions]
            texts = self._replies(chats, self._settings.max_answer_tokens)
        return list(map(Attempt, questions, texts))

    def revise(self, attempts: Sequence[Attempt], critiques: Sequence[str]) -> list[Attempt]:
        """Revises each attempt after its critique, or without one if the critique is empty."""
        chats = list(map(self._revision, attempts, critiques))
        texts = self._replies(chats, self._settings.max_answer_tokens)
        return [
            Attempt(attempt.question, text) for attempt, text in zip(attempts, texts, strict=True)
        ]

    def critique(self, attempts: Sequence[Attempt]) -> list[str]:
        shots = [(shown(self._asked(q), q.attempt), q.critique) for q in self._critiqued]
        cases = (shown(self._asked(attempt.question), attempt.text) for attempt in attempts)
        chats = [_chat(CRITIQUE_REQUEST, shots, case) for case in cases]
        return self._replies(chats, self._settings.max_critique_tokens)

    def _revision(self, attempt: Attempt, critique: str) -> Chat:
        shots = [
            (
                shown(self._asked(q), q.attempt, q.critique if critique else ""),
                q.reply(self._checker),
            )
            for q in self._critiqued
        ]
        return _chat(_REVISE, shots, shown(self._asked(attempt.question), attempt.text, critique))

    def _asked(self, question: Question) -> str:
        return question.asked(self._checker)

    def _replies(self, chats: Sequence[Chat], tokens: int) -> list[str]:
        def request(new: list[tuple[Chat, int]]) -> list[Reply]:
            if self._max_requests and len(self._cache) + len(new) > self._max_requests:
                raise ActError(
                    f"The task model has answered {len(self._cache):,} requests, and {len(new)} "
                    f"more would pass max_requests. Go on with --resume --set max_requests=N: "
                    "no answer is asked for twice."
                )
            sampling = SamplingParams(tokens, temperature=0)
            return self._generator.answer([chat for chat, _ in new], sampling, think=False)

        replies: list[Reply] = []
        for start in range(0, len(chats), _REQUESTS_PER_CALL):
            keys = [(chat, tokens) for chat in chats[start : start + _REQUESTS_PER_CALL]]
            replies += self._cache.get(keys, Reply, request)
        self.truncated += sum(reply.truncated for reply in replies)
        self.cut.update(after_thought(reply.text) for reply in replies if reply.truncated)
        return [after_thought(reply.text) for reply in replies]


def retriever(data: QuestionSet) -> Advise:
    """Returns a function that gives each attempt the critique of its nearest example by BM25."""
    import bm25s

    examples = critiqued(data)

    def tokens(cases: Iterable[tuple[Question, str]]) -> list[list[str]]:
        texts = [f"{question.text} {attempt}" for question, attempt in cases]
        return list(bm25s.tokenize(texts, stopwords=None, return_ids=False, show_progress=False))

    index = bm25s.BM25()
    index.index(tokens((q, q.attempt) for q in examples), show_progress=False)

    def retrieve(attempts: Sequence[Attempt]) -> list[str]:
        queries = tokens((attempt.question, attempt.text) for attempt in attempts)
        found, _ = index.retrieve(queries, k=1, show_progress=False)
        return [examples[best].critique for (best,) in found]

    return retrieve


def rule_of(data: QuestionSet) -> Advise | None:
    """Returns a function that gives any attempt a correct critique, if the task was generated."""
    if data.manifest.get("settings", {}).get("generate") not in sorting.TASKS:
        return None
    return lambda attempts: [sorting.critique(a.text, a.question.answer) for a in attempts]


def critiqued(data: QuestionSet) -> list[Question]:
    if found := [question for question in data.questions_in("train") if question.critique]:
        return found
    raise InputError(
        f"{data.folder} has no example critiques in its train split. Build it from a file with "
        "'attempt' and 'critique' columns."
    )


def _chat(system: str, shots: Sequence[tuple[str, str]], case: str) -> Chat:
    opening = [{"role": "system", "content": system}] if system else []
    return opening + turns(*(text for shot in shots for text in shot), case)


def _varied(questions: Sequence[Question], count: int) -> list[Question]:
    """Picks `count` few-shot examples, preferring critiques that begin with different words."""
    openings: dict[str, Question] = {}
    for question in questions:
        if question.critique:
            openings.setdefault(question.critique.split(maxsplit=1)[0], question)
    ranked = [*openings.values(), *sorted(questions, key=lambda question: not question.critique)]
    return list(dict.fromkeys(ranked))[:count]
