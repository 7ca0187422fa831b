from pathlib import Path

import act
from act.methods import STAGES
from tests.run_folders import metrics
from tests.teaching import assert_resumes_exactly

ROOT = Path(__file__).parents[1]


def test_the_guides_method_learns_and_resumes(novice, toy_pairs, tmp_path, monkeypatch):
    source = (ROOT / "examples/own_wins.py").read_text()
    assert source in (ROOT / "docs/contributing.md").read_text() and source.count("\n") < 100
    monkeypatch.setitem(STAGES, "own-wins", "examples.own_wins")
    settings = {"steps": 24, "episodes_per_step": 24, "learning_rate": 1e-3, "simulators": 24}
    settings |= {"max_reply_tokens": 16, "dtype": "fp32"}
    run = act.train("own-wins", toy_pairs, tmp_path / "r", init=novice, settings=settings)
    rewards = [row["reward"] for row in metrics(run)]
    assert sum(rewards[-6:]) / 6 > sum(rewards[:6]) / 6 + 0.1
    short = settings | {"steps": 2, "checkpoint_every": 1}
    assert_resumes_exactly("own-wins", toy_pairs, novice, short, tmp_path, after_updates=1)
