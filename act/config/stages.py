"""The groups of settings that some stages never read.

A stage's settings inherit from the classes here that are true of it. Each turns its group into
constants, so the stage does not list, store or accept them, while shared code can still read them.
"""

from typing import ClassVar

from act.config.settings import RequestSettings, ServerSettings, TrainSettings

SERVER_SETTINGS = (*ServerSettings.model_fields, *RequestSettings.model_fields)


class WithoutSampling(TrainSettings):
    """For a stage in which no model writes anything."""

    server: ClassVar[None] = None  # type: ignore[misc]
    samples_per_batch: ClassVar[int] = 1  # type: ignore[misc]
    concurrent_requests: ClassVar[int]  # type: ignore[misc]
    request_timeout_seconds: ClassVar[float]  # type: ignore[misc]
    request_retries: ClassVar[int]  # type: ignore[misc]


class WithoutStates(TrainSettings):
    """For a stage that trains on questions, and so never shows an agent's state."""

    show_admissible: ClassVar[bool] = True  # type: ignore[misc]
    repeat_observations: ClassVar[bool] = True  # type: ignore[misc]
    text_beside_calls: ClassVar[bool] = False  # type: ignore[misc]
    add_tool_template: ClassVar[None] = None  # type: ignore[misc]
    states_per_episode: ClassVar[int] = 1  # type: ignore[misc]
