"""Ten times the episodes take at most twelve times as long. Run it on an idle machine."""

import time

import pytest

import act
from act.recipes import load_recipe
from act_data_builders import PairSettings, build_pairs


def seconds(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


@pytest.mark.slow
@pytest.mark.env
def test_pairs_and_an_epoch_grow_linearly(tiny_model, tmp_path):
    """The model is tiny so that act's own bookkeeping, which alone could grow faster, shows."""
    times = {}
    for size in (10, 100):
        data = load_recipe("quickstart").data | {"train_episodes": size, "episodes": size // 10}
        pairs = tmp_path / f"pairs-{size}"
        times["pairs", size] = seconds(build_pairs, pairs, PairSettings(**data))
        act.train(
            "imitation", pairs, tmp_path / f"warm-{size}", model=tiny_model, settings={"steps": 1}
        )
        for stage, settings in (("critic", {"judge": "direct"}), ("imitation", {})):
            out = tmp_path / f"{stage}-{size}"
            times[stage, size] = seconds(
                act.train, stage, pairs, out, model=tiny_model, settings=settings
            )
    growth = {name: times[name, 100] / times[name, 10] for name, _ in times}
    print(times, growth)
    assert max(growth.values()) <= 12
