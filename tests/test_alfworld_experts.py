import os
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from act.envs.alfworld import AlfWorld, catalogue
from act.errors import InputError


def unpack(grammar, folder, wanted=lambda name: True):
    if "ACT_TEST_DATA" not in os.environ:
        pytest.skip("ACT_TEST_DATA is not set")
    try:
        catalogue.require_packages()
    except InputError:
        pytest.skip("the extra `alfworld` is not installed")
    with tarfile.open(Path(os.environ["ACT_TEST_DATA"], f"alfworld/games_{grammar}.tar.xz")) as tar:
        tar.extractall(folder, (member for member in tar if wanted(member.name)), filter="data")
    return folder


def replay(env, task, actions):
    return [env.reset(task), *map(env.step, actions)]


@pytest.mark.env
@pytest.mark.slow
@pytest.mark.parametrize("split", ["id", "ood", "train"])
@pytest.mark.parametrize("grammar", ["move", "put"])
def test_the_default_expert_wins_95_percent(grammar, split, tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(unpack(grammar, tmp_path)))
    with closing(AlfWorld(grammar=grammar)) as env:
        games = {task.id: replay(env, task, env.expert(task)) for task in env.tasks(split)[:30]}
    lost = [name for name, seen in games.items() if not seen[-1].success]
    steps = [len(seen) - 1 for seen in games.values()]
    print(f"{grammar} {split}: lost {lost}, mean steps {sum(steps) / 30:.1f}, most {max(steps)}")
    assert len(games) == 30 and len(lost) <= 1
