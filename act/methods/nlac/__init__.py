"""NLAC (arXiv 2512.04601): one model learns to predict futures in words, and to act on them.

Unlike the paper, the backup draws the next action from the target copy, so that the continuation
is the trained successor model too. A model too small to write backups and critiques gets them
from templates, and keeps only the refinements that it predicts to end better.
"""

from dataclasses import replace

from act.data import PAIRS, QUESTIONS
from act.methods.method import Method, Workbench
from act.methods.nlac.answers import Answers
from act.methods.nlac.episodes import Episodes
from act.methods.nlac.settings import NlacSettings
from act.methods.nlac.stage import Nlac
from act.pairs import PairSet
from act.sampling.protocol import Meter


def _build(settings: NlacSettings, bench: Workbench) -> Nlac:
    meter = Meter(bench.sampler)
    bench = replace(bench, sampler=meter)
    bench.prompter.reserve(settings.max_reply_tokens)
    teacher = bench.speaker(settings.teacher, settings)
    teacher.reserve(settings.max_reply_tokens)
    kind = Episodes if isinstance(bench.source, PairSet) else Answers
    return Nlac(settings, bench, kind(settings, bench, teacher), teacher, meter)


METHOD = Method(NlacSettings, _build, measures=("action", "live"), kinds=(PAIRS, QUESTIONS))
