"""The run folder."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from act.errors import InputError
from act.files import append_jsonl, new_folder, read_versioned, write_json
from act.settings import PromptSettings

FORMAT_VERSION = 1
PASSED_TO_EVALUATION = (*PromptSettings.model_fields, "judge", "think", "max_reply_tokens")
_PACKAGES = ("agentic-critical-training", "torch", "transformers", "peft")
_REMEDY = "Give a folder that `act train` wrote."


class RunConfig(BaseModel):
    """`config.json`. `data` and `parent` are relative to the run, so a project can be moved.

    `stages` is the chain that led here, this run's last. `model` is the base that it began from.
    """

    format_version: int = FORMAT_VERSION
    stages: list[str]
    model: str
    default_model: bool = False
    parent: str | None = None
    data: str
    data_digest: str
    held_out_digest: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class Run:
    folder: Path
    config: RunConfig

    @classmethod
    def create(cls, folder: Path, config: RunConfig) -> "Run":
        packages = {name: version(name) for name in _PACKAGES}
        with new_folder(folder) as partial:
            write_json(partial / "config.json", config.model_dump())
            manifest = {"format_version": FORMAT_VERSION, "kind": "run", "packages": packages}
            write_json(partial / "manifest.json", manifest)
        return cls(folder, config)

    @classmethod
    def open(cls, folder: Path) -> "Run":
        path = folder / "config.json"
        try:
            config = RunConfig.model_validate(read_versioned(path, FORMAT_VERSION, _REMEDY))
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"{path}: {fault['loc'][0]!r}: {fault['msg']}. {_REMEDY}") from None
        return cls(folder, config)

    @property
    def stage(self) -> str:
        return self.config.stages[-1]

    @property
    def data(self) -> Path:
        return self._beside(self.config.data)

    @property
    def parent(self) -> Path | None:
        return None if self.config.parent is None else self._beside(self.config.parent)

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def model(self) -> Path:
        """Appears whole when training ends, so it also marks a finished run."""
        return self.folder / "model"

    def finished_model(self) -> Path:
        if not self.model.is_dir():
            raise InputError(
                f"{self.folder} has not finished training. Finish it with "
                f"`act train --stage {self.stage} --out {self.folder} --resume`."
            )
        return self.model

    def log(
        self, step: int, role: str, metrics: Mapping[str, Any], samples: Sequence[Mapping[str, Any]]
    ) -> None:
        append_jsonl(self.folder / "metrics.jsonl", [{"step": step, "role": role, **metrics}])
        if samples:
            (self.folder / "samples").mkdir(exist_ok=True)
            append_jsonl(self.folder / "samples" / f"step_{step:06d}.jsonl", samples)

    def trim_logs(self, steps: int) -> None:
        """Forgets what was logged after `steps` steps, and what a kill left half written."""
        with (self.folder / "metrics.jsonl").open("a+b") as file:
            file.seek(0)
            whole = (line for line in file if line.endswith(b"\n"))
            file.truncate(sum(len(line) for line in whole if json.loads(line)["step"] <= steps))
        for path in self.folder.glob("samples/step_*.jsonl"):
            if int(path.stem.removeprefix("step_")) > steps:
                path.unlink()
        for partial in [*self.folder.glob(".model.*"), *self.checkpoints.glob(".step_*")]:
            shutil.rmtree(partial)

    def _beside(self, path: str) -> Path:
        return Path(os.path.relpath((self.folder / path).resolve()))


def relative(path: Path, run_folder: Path) -> str:
    return Path(os.path.relpath(path.resolve(), run_folder.resolve())).as_posix()


def kind_of(folder: str | Path) -> str | None:
    """`pairs` or `run` for a folder that act wrote."""
    try:
        return str(json.loads(Path(folder, "manifest.json").read_bytes())["kind"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def model_source(name: str | Path) -> str | Path:
    """What to load for `name`, which is a run or a model."""
    return Run.open(Path(name)).finished_model() if kind_of(name) == "run" else name
