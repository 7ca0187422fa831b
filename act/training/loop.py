"""The one training loop. It knows no method by name."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from act.config.settings import TrainSettings
from act.data.runs import DEV, Run
from act.errors import ActError, InputError
from act.runtime import ranks, signals
from act.runtime.console import notice, progress
from act.runtime.files import new_folder
from act.training import checkpoints
from act.training.learner import Learner
from act.training.schedule import learning_rate
from act.training.stage import POLICY, Stage
from act.training.tracking import tracking
from act.training.validation import Validation

_MOST_SKIPPED_IN_A_ROW = 3
_LOGGED_BY_THE_LOOP = ("step", "role", "learning_rate", "seconds")
_STOPPING = "Stopping after this step, with a checkpoint. Ctrl-C twice stops at once."


def run_stage(
    stage: Stage,
    learners: Mapping[str, Learner],
    settings: TrainSettings,
    run: Run,
    validation: Validation | None = None,
) -> None:
    """Trains to the stage's end, from the run's newest whole checkpoint, and saves the model."""
    first = skipped = 0
    if state := checkpoints.restore(run.checkpoints, learners):
        first, skipped = state["step"], state["skipped"]
        stage.load_state_dict(state["stage"])
        if validation and state.get("best"):
            validation.best = tuple(state["best"])
        notice(f"Going on after step {first} of {stage.steps}.")
    run.trim_logs(first)
    with (
        tracking(settings.track, run, first) as track,
        signals.deferred(_STOPPING),
        progress(f"Training {run.stage}", stage.steps - first) as advance,
    ):
        for step in range(first, stage.steps):
            usual = learning_rate(step, stage.steps, settings.learning_rate, settings.warmup_steps)
            started, done = time.perf_counter(), step + 1
            note, finite = "", True
            for update in stage.updates(step):
                rate = usual if update.learning_rate is None else update.learning_rate
                measured = learners[update.role].update(update.examples, rate)
                if taken := update.metrics.keys() & {*measured, *_LOGGED_BY_THE_LOOP}:
                    raise InputError(f"act logs {min(taken)!r} itself. Rename the stage's metric.")
                metrics = {**update.metrics, **measured}
                seconds, started = time.perf_counter() - started, time.perf_counter()
                # JSON has no NaN.
                row = {key: x if math.isfinite(x) else None for key, x in metrics.items()}
                row |= {"learning_rate": rate, "seconds": seconds}
                with _writing(run, f"the log of step {done}"):
                    run.log(done, update.role, row, update.samples)
                track(done, update.role, row)
                shown = ("loss", *update.metrics)[:3]
                note = note or "  ".join(f"{key} {metrics[key]:.3f}" for key in shown)
                finite = finite and not metrics["skipped"]
            skipped = 0 if finite else skipped + 1
            if skipped:
                notice(f"Skipped step {done}: its loss or gradient is not finite.")
            if skipped == _MOST_SKIPPED_IN_A_ROW:
                raise ActError(
                    f"Training diverged at step {done}. Lower learning_rate, in a new run."
                )
            if validation and (figures := validation.after(done, stage.steps)):
                with _writing(run, f"the log of step {done}"):
                    run.log(done, DEV, figures, ())
                track(done, DEV, figures)
            signal = ranks.stop_signal()
            if signal or (settings.checkpoint_every and done % settings.checkpoint_every == 0):
                state = {"skipped": skipped, "stage": stage.state_dict()}
                state |= {"best": validation.best} if validation else {}
                with _writing(run, f"the checkpoint of step {done}"):
                    run.flush_logs()
                    keep = settings.keep_checkpoints
                    checkpoints.save(run.checkpoints, done, state, learners, keep)
            if signal:
                notice(f"Saved step {done}. Go on with {run.how_to_resume}.")
                signals.stop(signal)
            advance(note=note)
        if validation:
            validation.finish()
        with _writing(run, "the model"), new_folder(run.model) as partial:
            learners[POLICY].model.save(partial)


@contextmanager
def _writing(run: Run, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers pass on the system's error only as text.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        stored = checkpoints.saved(run.checkpoints)
        kept = (
            f"The last checkpoint, {stored[-1]}, is whole." if stored else "It has no checkpoint."
        )
        raise ActError(
            f"Could not write {what} to {run.folder}: {getattr(error, 'strerror', None) or error}. "
            f"{kept} Make room on the disk, and go on with {run.how_to_resume}."
        ) from error
