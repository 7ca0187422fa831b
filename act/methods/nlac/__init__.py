"""NLAC (arXiv 2512.04601): one model learns to predict futures in words, and to act on them.

Unlike the paper, the backup draws the next action from the target copy, so that the continuation
is the trained successor model too. A model too small to write backups and critiques gets them
from templates, and keeps only the refinements that it predicts to end better.
"""

from dataclasses import replace

from act.data.folders import PAIRS, QUESTIONS
from act.data.pairs import PairSet
from act.inference.protocol import Meter
from act.methods.nlac.answers import Answers
from act.methods.nlac.episodes import Episodes
from act.methods.nlac.settings import NlacSettings
from act.methods.nlac.stage import Nlac
from act.training.method import Method, TrainContext


def _build(settings: NlacSettings, context: TrainContext) -> Nlac:
    meter = Meter(context.sampler)
    context = replace(context, sampler=meter).reserving(settings.max_reply_tokens)
    teacher = context.generator(settings.teacher, settings).reserving(settings.max_reply_tokens)
    kind = Episodes if isinstance(context.source, PairSet) else Answers
    return Nlac(settings, context, kind(settings, context, teacher), teacher, meter)


METHOD = Method(NlacSettings, _build, measures=("action", "live"), kinds=(PAIRS, QUESTIONS))
