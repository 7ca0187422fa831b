"""The one training loop. It knows no method by name."""

import math
import time
from collections.abc import Mapping

from act.console import notice, progress
from act.errors import ActError
from act.runs import Run
from act.settings import TrainSettings
from act.training import checkpoints
from act.training.learner import Learner
from act.training.schedule import learning_rate
from act.training.stage import Stage

_MOST_SKIPPED_IN_A_ROW = 3


def run_stage(
    stage: Stage, learners: Mapping[str, Learner], settings: TrainSettings, run: Run
) -> None:
    """Trains to the stage's end, from the run's newest checkpoint if it has one."""
    stored = checkpoints.saved(run.checkpoints)
    first = checkpoints.restore(stored[-1], stage, learners) if stored else 0
    run.trim_logs(first)
    skipped = 0
    with progress(f"Training {run.stage}", stage.steps - first) as advance:
        for step in range(first, stage.steps):
            rate = learning_rate(step, stage.steps, settings.learning_rate, settings.warmup_steps)
            started, done = time.perf_counter(), step + 1
            note = ""
            for update in stage.updates(step):
                metrics = {**update.metrics, **learners[update.role].update(update.examples, rate)}
                seconds, started = time.perf_counter() - started, time.perf_counter()
                # JSON has no NaN.
                row = {key: x if math.isfinite(x) else None for key, x in metrics.items()}
                row |= {"learning_rate": rate, "seconds": seconds}
                run.log(done, update.role, row, update.samples)
                note = "  ".join(f"{k} {metrics[k]:.3f}" for k in ("loss", *update.metrics)[:3])
                skipped = skipped + 1 if metrics["skipped"] else 0
                if skipped:
                    notice(f"Skipped step {done}: its loss or gradient is not finite.")
                if skipped == _MOST_SKIPPED_IN_A_ROW:
                    raise ActError(f"Training diverged at step {done}. Lower learning_rate.")
            if settings.checkpoint_every and done % settings.checkpoint_every == 0:
                checkpoints.save(run.checkpoints, done, stage, learners)
            advance(note=note)
