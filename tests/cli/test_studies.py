import json
import re
import shutil
import threading
import time
from pathlib import Path

import pytest
from filelock import FileLock

from act.data.pairs import read_pairs
from act.errors import InputError
from act.evaluation.studies import JobRecord, Study
from act.recipes import load_recipe
from act.training.learner import Learner
from act_cli.study.plan import plan_recipe
from act_cli.study.runner import Workers, run_recipe, time_left
from tests.support.results import read_summary
from tests.support.run_folders import metrics

RECIPE = """
model = '{model}'
seeds = [0, 1]
splits = ["id"]
data = {{ env = "tests.toy_env:Doors", episodes = 6 }}
stages.critic = {{ judge = "direct", steps = 3, checkpoint_every = 1 }}
stages.imitation = {{ steps = 2 }}
stages.equal = {{ stage = "imitation", tokens_of = "both" }}
eval = {{ max_action_tokens = 4, measures = ["action"] }}
arms.equal = {{ stages = ["equal"] }}
arms.both = {{ stages = ["critic", "imitation"], versus = ["equal"] }}
"""


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "r.toml").write_text(RECIPE.format(model=tiny_model))
    run_recipe(folder / "r.toml", folder / "out")
    return folder


@pytest.fixture
def copied(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "moved"))
    return Path("out")


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/**/*.*")}


def test_the_control_gets_the_tokens_of_the_arm_it_stands_for(finished):
    for seed in ("", ".seed1"):
        spent = {
            name: [row["computed_tokens"] for row in metrics(finished / "out" / f"{name}{seed}")]
            for name in ("critic", "critic+imitation", "equal")
        }
        budget = sum(spent["critic"]) + sum(spent["critic+imitation"])
        assert sum(spent["equal"][:-1]) < budget <= sum(spent["equal"])


def test_the_summary_has_each_seed_and_the_paired_difference(finished):
    summary = read_summary(finished / "out")
    totals = [row for row in summary["rows"] if row["task"] is None]
    assert [(row["arm"], list(row["seeds"])) for row in totals] == [
        ("equal", ["0", "1"]),
        ("both", ["0", "1"]),
    ]
    (difference,) = summary["differences"]
    assert (difference["arm"], difference["versus"]) == ("both", "equal")
    assert difference["n"] == totals[0]["n"]


@pytest.mark.long
def test_a_moved_study_skips_what_is_finished_and_takes_more_seeds(copied):
    before = written(copied)
    rows = read_summary(copied)["rows"]
    assert run_recipe("r.toml", copied) == rows and written(copied) == before
    rows = run_recipe("r.toml", copied, settings={"seeds": [0, 1, 2]})
    assert list(rows[0]["seeds"]) == ["0", "1", "2"]
    assert before.items() <= written(copied).items()


def test_a_job_waits_for_its_inputs_and_for_a_free_place(finished, tmp_path, monkeypatch):
    running, ended, most, together = set(), set(), [], threading.Event()

    def work(self, name):
        assert ended >= set(self._plan.jobs[name].inputs) and name not in ended
        running.add(name)
        most.append(len(running))
        if len(running) > 1:
            together.set()
        if ended:
            together.wait(5)
        time.sleep(0.1)
        running.remove(name)
        ended.add(name)

    monkeypatch.setattr(Workers, "work", work)
    run_recipe(finished / "r.toml", tmp_path / "out", jobs=2)
    assert max(most) == 2 and ended == Study.open(finished / "out").jobs.keys()


@pytest.mark.slow
def test_jobs_done_at_once_give_what_they_give_in_turn(finished, tmp_path):
    out = tmp_path / "out"
    run_recipe(finished / "r.toml", out, settings={"seeds": [0]}, jobs=2)
    for run in ("equal", "critic+imitation"):
        losses = [[row["loss"] for row in metrics(at / run)] for at in (out, finished / "out")]
        assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert len(read_summary(out)["differences"]) == 1
    assert all(job.seconds > 0 for job in Study.open(out).jobs.values())


@pytest.mark.long
def test_a_job_that_fails_in_its_own_process_gives_its_cause(finished, tmp_path, capsys):
    with pytest.raises(InputError, match="pairs ended with status 2"):
        unpaired = {"data": {"env": "tests.toy_env:Chain"}}
        run_recipe(finished / "r.toml", tmp_path / "out", settings=unpaired, jobs=2)
    assert re.search("pairs: Error: No state got an alternative", capsys.readouterr().err)


@pytest.mark.long
def test_an_interrupted_study_ends_as_an_unbroken_one(finished, tmp_path, monkeypatch):
    update = Learner.update

    def interrupted(self, *arguments):
        if self.model.version == 2:
            raise KeyboardInterrupt
        return update(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "update", interrupted)
        run_recipe(finished / "r.toml", tmp_path / "out", settings={"seeds": [0]})
    run_recipe(finished / "r.toml", tmp_path / "out", settings={"seeds": [0]})
    weights = "out/critic+imitation/model/adapter_model.safetensors"
    assert (tmp_path / weights).read_bytes() == (finished / weights).read_bytes()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"stages": {"critic": {"steps": 4}}}, "its steps was 3 and is now 4"),
        ({"data": {"episodes": 7}}, "its episodes was 6"),
        ({"eval": {"episodes": 2}}, "its episodes was None"),
        ({"primary": "success"}, "fixed as action_accuracy"),
    ],
)
def test_a_changed_recipe_is_refused_and_nothing_is_lost(change, words, copied):
    before = written(copied), (copied / "manifest.json").read_bytes()
    with pytest.raises(InputError, match=words):
        run_recipe("r.toml", copied, settings=change)
    assert (written(copied), (copied / "manifest.json").read_bytes()) == before


@pytest.mark.parametrize("change", [{"stages": {"critic": {"steps": 4}}}, {}])
def test_work_that_stood_on_a_removed_run_is_not_reused(change, copied):
    for run in copied.glob("critic*"):
        if "+" not in run.name:
            shutil.rmtree(run)
    with pytest.raises(InputError, match="the work before it"):
        run_recipe("r.toml", copied, settings=change)


def test_one_arm_is_planned_with_its_control_and_with_what_is_finished(tmp_path):
    def planned(*arms):
        return plan_recipe("alfworld-135m", tmp_path, {}, arms)

    evaluations = ["eval/imitation/id", "eval/imitation/ood"]
    assert [*planned("imitation").jobs] == ["pairs", "imitation", *evaluations]
    assert [*planned("act").arms] == ["imitation", "act", "imitation-as-long-as-act"]
    for name in evaluations:
        (tmp_path / name).mkdir(parents=True)
    assert [*planned("untrained").arms] == ["imitation", "untrained"]
    with pytest.raises(InputError, match=r"no arm 'imitate'\. Its arms are imitation, "):
        planned("imitate")


def test_planning_finds_a_misspelt_environment(tmp_path):
    with pytest.raises(InputError, match=r"`env`.*scienceworld"):
        plan_recipe("quickstart", tmp_path, {"data": {"env": "sciencewrld"}})


def test_one_study_has_one_worker(copied):
    with FileLock(copied / ".lock"), pytest.raises(InputError, match="Another process"):
        run_recipe("r.toml", copied)


def test_the_time_left_comes_from_jobs_of_the_same_kind(copied):
    plan = plan_recipe("r.toml", copied, {"seeds": [0, 1, 2]})
    study = plan.study()
    for name, job in plan.jobs.items():
        seconds = 600 if job.kind == ("train", "critic") else 60
        study.jobs[name] = JobRecord(definition={}, seconds=seconds)
    assert time_left(plan, study) == " About 0:14:00 left."


@pytest.mark.long
def test_a_mined_round_trains_on_the_last_models_mistakes(novice, toy_pairs, tmp_path):
    (tmp_path / "r.toml").write_text(f"""
        model = '{novice}'
        splits = ["id"]
        data = {{ env = "tests.toy_env:Doors", episodes = 12 }}
        stages.imitation = {{ steps = 1 }}
        stages.critic = {{ judge = "direct", steps = 1, mine = true }}
        arms.mined = {{ stages = ["imitation", "critic"] }}
    """)
    out = tmp_path / "out"
    run_recipe(tmp_path / "r.toml", out)
    first, mined = read_pairs(out / "pairs"), read_pairs(out / "imitation+critic.pairs")
    assert {pair.origin for pair in mined.pairs_in("train")} == {"policy"}
    assert mined.held_out_digest == first.held_out_digest
    assert mined.manifest["settings"]["model"] == str(out / "imitation")
    config = json.loads((out / "imitation+critic/config.json").read_text())
    assert config["data_digest"] == mined.digest


def test_the_untrained_control_is_asked_as_the_critic_is(tmp_path):
    (tmp_path / "r.toml").write_text("""
        data = { env = "tests.toy_env:Doors" }
        stages.critic = { show_admissible = false }
        arms.untrained = { stages = [] }
    """)
    asked = plan_recipe(tmp_path / "r.toml", tmp_path, {}).jobs["eval/untrained/id"].definition
    assert (asked["judge"], asked["show_admissible"]) == ("reasoned", False)


def test_an_arm_and_its_control_must_decode_alike():
    with pytest.raises(InputError, match=r"'act' decodes as 'free, no loops' and its control"):
        load_recipe("alfworld-135m", {"arms": {"act": {"eval": {"decoding": "free"}}}})
