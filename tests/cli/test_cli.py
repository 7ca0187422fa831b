import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from peft import AutoPeftModelForCausalLM

from act import trainer
from act.recipes import shipped_recipes
from act_cli.main import cli
from tests.support import tiny

ROW_KEYS = {"arm", "env", "split", "task", "origin", "metric", "value", "low", "high", "n"}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trainer, "DEFAULT_MODEL", str(tiny_model))


def act(line, code=0):
    result = CliRunner().invoke(cli, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def config(run):
    return json.loads(Path(run, "config.json").read_text())


@pytest.mark.env
@pytest.mark.long
def test_the_five_commands_on_real_scienceworld():
    assert act("build-pairs --episodes 4").stdout == "runs/pairs\n"
    assert act("train --stage critic").stdout == "runs/critic\n"
    rows = json.loads(act("eval --ood --json").stdout)["rows"]
    assert all(row.keys() >= ROW_KEYS and row["split"] == "ood" for row in rows)
    assert {r["metric"] for r in rows} == {
        "judgment_accuracy",
        "blind_accuracy",
        "first_position_rate",
    }
    assert "find-plant" in {row["task"] for row in rows}
    assert "from runs/critic" in act("train --stage imitation").stderr
    table = act("eval --episodes 2 --set max_action_tokens=8").stdout
    assert all(
        word in table for word in ("critic+imitation", "action_accuracy", "success", "score")
    )

    assert [path.name for path in Path().iterdir()] == ["runs"]
    assert config("runs/critic")["settings"]["judge"] == "direct"
    played = Path("runs/imitation/eval/scienceworld-id/episodes.jsonl").read_text().splitlines()
    assert [json.loads(line)["goal"][:12] for line in played] == ["Your task is"] * 2
    loaded = AutoPeftModelForCausalLM.from_pretrained("runs/imitation/model")
    assert any(w.abs().sum() > 0 for name, w in loaded.named_parameters() if "lora_B" in name)


@pytest.mark.long
def test_a_named_model_reasons_and_trains_for_whole_epochs(tiny_model, toy_pairs):
    small = "--set max_reply_tokens=4 --set episodes_per_step=12 --set format_steps=0"
    act(f"train --stage critic --model {tiny_model} --data {toy_pairs} {small} --set epochs=2")
    assert config("runs/critic")["settings"]["judge"] == "reasoned"
    assert len(Path("runs/critic/metrics.jsonl").read_text().splitlines()) == 2 * 48 // 12
    assert "a reply that named no answer" in act("eval").stdout
    act(f"train --stage imitation --model {tiny_model} --data {toy_pairs} --steps 1")
    assert config("runs/imitation")["stages"] == ["imitation"]


def test_a_run_given_as_the_model_brings_its_own_data(novice):
    act(f"train --stage imitation --model {novice} --steps 1")
    assert config("runs/imitation")["data_digest"] == config(novice)["data_digest"]


def test_runs_are_never_overwritten_and_can_be_moved(toy_pairs, monkeypatch):
    shutil.copytree(toy_pairs, "runs/pairs")
    outputs = [act("train --stage critic --steps 1").stdout for _ in range(2)]
    assert outputs == ["runs/critic\n", "runs/critic-2\n"]
    before = Path("runs/critic/metrics.jsonl").read_bytes()
    assert "never overwrites" in act("train --stage critic --out runs/critic", code=2).stderr
    assert Path("runs/critic/metrics.jsonl").read_bytes() == before
    assert "lora_alpha is 32" in act("train --stage imitation --set lora_alpha=1", code=2).stderr
    shutil.move("runs", "moved/runs")
    monkeypatch.chdir("moved")
    assert "Evaluating runs/critic-2" in act("eval").stderr


def test_flags_beat_set_which_beats_the_file_however_it_was_saved(toy_pairs):
    text = "steps = 9\r\nlearning_rate = 0.5\r\nlora_rank = 2\r\n"
    Path("s.toml").write_bytes(text.encode("utf-8-sig"))
    options = "--config s.toml --set steps=8 --set learning_rate=1e-3 --steps 1"
    act(f"train --stage critic --data {toy_pairs} {options}")
    settings = config("runs/critic")["settings"]
    assert (settings["steps"], settings["learning_rate"], settings["lora_rank"]) == (1, 1e-3, 2)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train --stage critic", "act build-pairs"),
        ("eval", "act train"),
        ("train --stage critic --data nowhere", "nowhere"),
        (
            "train --stage critic --data {pairs} --set learning_rte=1",
            "Did you mean 'learning_rate'",
        ),
        ("train --stage critic --data {pairs} --set top_k=2", "Unknown setting 'top_k'"),
        ("train --stage critic --data {pairs} --set top_p=0.9", "Unknown setting 'top_p'"),
        ("train --stage critic --data {pairs} --set steps", "key=value"),
        ("train --stage critic --data {pairs} --steps 0", "'steps'"),
        ("train --stage critic --data {pairs} --set learning_rate=nan", "'learning_rate'"),
        ("train --stage critic --data {pairs} --config bad.toml", "line 2"),
        ("train --stage critic --data {pairs} --config none.toml", "none.toml"),
        ("train --stage critic --data {pairs} --out bad.toml/run", "is a file"),
        ("train --stage critic --data {pairs} --model ./none/such/model", "Cannot load the model"),
        ("train --stage critic --data {pairs} --model damaged", "Cannot load the model"),
        ("train --stage critic --data {pairs} --model base", "no chat template"),
        ("train --stage critic --data {pairs} --model base --init x", "Both"),
        ("train --stage critic --data {pairs} --set max_prompt_tokens=20", "max_prompt_tokens"),
        ("train --stage critic --data {pairs} --set lora_targets=nothing", "lora_targets"),
        ("train --stage imitation --data {pairs} --init {pairs}", "act train"),
        ("train --stage imitation --resume", "No unfinished"),
        ("build-pairs --env moon", "Unknown environment 'moon'"),
        ("build-pairs --alternatives clever", "alternatives"),
        ("train --stage critic --data {pairs} --set lora_targets=*proj", "lora_targets"),
        ("train --stage critic --data {pairs} --set kl_beta=0.1", "--judge reasoned"),
        ("train --stage critic --data {pairs} --set epochs=true", "'epochs'"),
        ("run quickstart --set eval.split=dev", "`splits`"),
        ("run quickstart --set stages.pairs.stage=critic", "rename"),
        ("run quickstart --set arms.act.versus=['nobody']", "must name other arms"),
        ("run quickstart --set stages.imitation.tokens_of=act", "needs itself"),
        ("run quickstart --set stages.control={{tokens=9,tokens_of='act'}}", "both set the length"),
        ("run quickstart --set stages.critc.epochs=3", "No arm trains [stages.critc]"),
        ("run few-demos --set stages.critic.epochs=3", "No arm trains [stages.critic]"),
        ("run few-demos --set stages.imitation-as-long-as-best.steps=9", "adds the stage"),
        ("run quickstart --set stages.imitation.mine=3", "`mine` must be true"),
        ("inspect nowhere", "nowhere"),
        ("report nowhere", "no study, run or evaluation"),
        ("report nowhere --out r.pdf", ".html"),
        ("run nothing", "quickstart"),
        ("run quickstart --set stages.critic.step=1", "Did you mean 'steps'"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(line, words, toy_pairs, tiny_model):
    """The cases of top_k and top_p are pitfall 5."""
    Path("bad.toml").write_text("steps = 1\nsteps: 2\n")
    if "base" in line:
        tiny.save("base", template=None)
    Path(shutil.copytree(tiny_model, "damaged"), "model.safetensors").write_bytes(b"cut")
    result = act(line.format(pairs=toy_pairs), code=2)
    assert result.stdout == "" and result.stderr.count("Error:") == 1
    assert words in result.stderr.splitlines()[-1]
    assert not Path("runs").exists()


@pytest.mark.long
def test_a_recipe_shares_stages_and_ends_on_one_table(tiny_model):
    Path("toy.toml").write_text(f"""
        model = '{tiny_model}'
        data = {{ env = "tests.toy_env:Doors", episodes = 6 }}
        stages.judge = {{ stage = "critic", judge = "direct", steps = 2 }}
        stages.imitation = {{ steps = 2 }}
        eval = {{ max_action_tokens = 4 }}
        arms.untrained = {{ stages = [], eval.measures = ["judgment"] }}
        arms."[bold]critic" = {{ stages = ["judge"] }}
        arms.both = {{ stages = ["judge", "imitation"] }}
    """)
    assert act("run toy.toml --dry-run").stdout.count("Train") == 2
    assert not Path("runs").exists()
    table = act("run toy.toml").stdout
    assert "[bold]critic" in table and table.count("metric") == 1
    assert table.endswith(f"Report: {Path('runs/toy/report.html')}\n")
    rows = json.loads(Path("runs/toy/summary.json").read_text())["rows"]
    measured = {(row["arm"], row["split"], row["metric"]) for row in rows}
    assert {("untrained", "id", "judgment_accuracy"), ("both", "ood", "success")} <= measured
    assert config("runs/toy/judge+imitation")["parent"] == "../judge"


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_are_valid(name, monkeypatch):
    monkeypatch.setattr("act_cli.study.needs.missing", lambda plan: [])
    own_data = "--env examples.safe:Safe" if name == "improve" else ""
    assert "Evaluate" in act(f"run {name} --dry-run {own_data}").stdout


@pytest.mark.parametrize("command", ["", *cli.commands])
def test_help_imports_nothing_heavy(command):
    line = [sys.executable, "-X", "importtime", "-c", "from act_cli.main import main; main()"]
    result = subprocess.run([*line, *command.split(), "--help"], capture_output=True, text=True)
    assert "Example:" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "transformers", "pandas", "numpy", "pydantic", "rich"}


def test_the_kernels_folder_cannot_shadow_the_package_that_transformers_needs():
    root = Path(__file__).parents[2]
    assert (root / "kernels/act_kernels").is_dir()
    assert not (root / "kernels/__init__.py").exists()
