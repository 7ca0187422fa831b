"""The training loop that every stage runs in, with its logs and checkpoints."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from act.config.migrations import best_on_dev
from act.data.provenance import Provenance
from act.data.runs import DEV, Run
from act.errors import ActError, InputError
from act.models.tree import Continuation
from act.runtime import ranks, signals
from act.runtime.console import notice, progress
from act.runtime.files import new_folder
from act.training import checkpoints
from act.training.learner import Learner
from act.training.preconditions import Preconditioned
from act.training.schedule import learning_rate
from act.training.settings import StageSettings
from act.training.stage import POLICY, Stage, Stateless, Update
from act.training.tracking import tracking
from act.training.validation import Evaluation, Validation

_MOST_SKIPPED_IN_A_ROW = 3
_DIVERGED = "Training diverged by step {}, so no model is saved. Lower learning_rate, in a new run."
_STOPPING = "Stopping after this step, with a checkpoint. Ctrl-C twice stops at once."


def run_stage(
    stage: Stage,
    learners: Mapping[str, Learner],
    settings: StageSettings,
    run: Run,
    provenance: Provenance,
    validation: Validation | None = None,
) -> None:
    """Trains a stage to its end, resuming from the newest intact checkpoint, and saves the model.

    `provenance` records which tasks the stage plays. It is saved before any weights are, so it
    lists every task that saved weights were trained on.
    """
    first = skipped = 0
    if state := checkpoints.restore(run.checkpoints, learners):
        first, skipped = state["step"], state["skipped"]
        stage.load_state_dict(state["stage"])
        if validation:
            validation.best = best_on_dev(state)
        notice(f"Going on after step {first} of {stage.steps}.")
    run.trim_logs(first if state else -1)

    def save(done: int) -> None:
        _require_finite(learners[POLICY], done)
        state: dict[str, Any] = {"skipped": skipped, "stage": stage.state_dict()}
        if validation:
            state["best"] = validation.best
        with _writing(run, f"the checkpoint of step {done}"):
            run.flush_logs()
            provenance.save(run)
            checkpoints.save(run.checkpoints, done, state, learners, settings.keep_checkpoints)

    def keep(done: int) -> None:
        if not (run.checkpoints / f"step_{done:06d}").exists():
            save(done)

    def check(done: int) -> None:
        items = getattr(settings, "precondition_items", 0)
        if not (items and isinstance(stage, Preconditioned)):
            return
        if unmet := stage.unmet_precondition(done, items):
            if done:
                keep(done)
            raise ActError(
                f"{unmet} To train all the same, add --set precondition_items=0 to "
                f"{run.how_to_resume}."
            )

    def stop(done: int, signal: int) -> NoReturn:
        keep(done)
        notice(f"Saved step {done}. Go on with {run.how_to_resume}.")
        signals.stop(signal)

    def measure(done: int) -> None:
        with suppress(signals.Stalled):
            if validation and (figures := validation.after(done, stage.steps)):
                with _writing(run, f"the log of step {done}"):
                    run.log(done, DEV, figures, ())
                track(done, DEV, figures)

    with (
        tracking(settings.track, run, first) as track,
        signals.deferred(_STOPPING),
        progress(f"Training {run.stage}", stage.steps - first) as advance,
    ):
        # Such a stage may make the policy worse, so the starting weights can be the best.
        if isinstance(stage, Evaluation) and "best" not in (state or {}):
            measure(first)
        for step in range(first, stage.steps):
            done, note, finite = step + 1, "", True
            try:
                check(step)
                for update, row in _updates(stage, step, learners, settings):
                    # JSON has no NaN.
                    logged = {key: x if math.isfinite(x) else None for key, x in row.items()}
                    with _writing(run, f"the log of step {done}"):
                        run.log(done, update.role, logged, update.samples)
                    track(done, update.role, logged)
                    shown = ("loss", *update.metrics)[:3]
                    note = note or "  ".join(f"{key} {row[key]:.3f}" for key in shown)
                    finite = finite and not row["skipped"]
            except signals.Stalled:
                # An interrupted step can be checkpointed only if it has changed nothing yet.
                if isinstance(stage, Stateless) and step and not note:
                    stop(step, signals.received())
                notice(
                    f"A simulator hangs. Go on from the last checkpoint with {run.how_to_resume}."
                )
                raise
            skipped = 0 if finite else skipped + 1
            if skipped:
                notice(f"Skipped step {done}: its loss or gradient is not finite.")
            if skipped == _MOST_SKIPPED_IN_A_ROW:
                raise ActError(_DIVERGED.format(done))
            measure(done)
            if signal := ranks.stop_signal():
                stop(done, signal)
            if settings.checkpoint_every and done % settings.checkpoint_every == 0:
                save(done)
            advance(note=note)
        if validation:
            validation.finish()
        _require_finite(learners[POLICY], stage.steps, in_use=True)
        with _writing(run, "the model"), new_folder(run.model) as partial:
            provenance.save(run)
            learners[POLICY].model.save(partial)


def _updates(
    stage: Stage, step: int, learners: Mapping[str, Learner], settings: StageSettings
) -> Iterator[tuple[Update, dict[str, float]]]:
    """Applies each of a step's updates, and yields it with its row of metrics."""
    usual = learning_rate(step, stage.steps, settings.learning_rate, settings.warmup_steps)
    started = time.perf_counter()
    for update in stage.updates(step):
        rate = usual if update.learning_rate is None else update.learning_rate
        measured = learners[update.role].update(update.examples, rate)
        seconds, started = time.perf_counter() - started, time.perf_counter()
        measured |= {"learning_rate": rate, "seconds": seconds}
        if taken := update.metrics.keys() & {"step", "role", *measured}:
            raise InputError(f"act logs {min(taken)!r} itself. Rename the stage's metric.")
        yield update, {**update.metrics, **measured}


def _require_finite(learner: Learner, done: int, in_use: bool = False) -> None:
    """Raises if a weight is not finite or, with `in_use`, if a forward pass overflows."""
    finite = learner.is_finite()
    if finite and in_use:
        finite = bool(learner.score([Continuation((0,), (0,))])[0].isfinite().all())
    if not finite:
        raise ActError(_DIVERGED.format(done))


@contextmanager
def _writing(run: Run, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        stored = checkpoints.saved(run.checkpoints)
        kept = (
            f"The last checkpoint, {stored[-1]}, is whole." if stored else "It has no checkpoint."
        )
        raise ActError(
            f"Could not write {what} to {run.folder}: {error.strerror or error}. "
            f"{kept} Make room on the disk, and go on with {run.how_to_resume}."
        ) from error
