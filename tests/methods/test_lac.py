"""LAC."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import act
from act.agents.reranking import Candidate, Options, Proposer
from act.config.evaluation import EvalSettings
from act.data.pairs import read_pairs
from act.data.records import Step
from act.inference.loading import open_generator
from act.methods import eval_settings
from act.methods.lac.critic import LacCritic
from act.methods.lac.transcript import Transcript, real_steps
from act.models.tree import Continuation
from act.reporting.findings import gather
from act.runtime.files import read_jsonl
from act.runtime.journal import Cache
from act_cli.study.plan import plan_recipe
from act_data_builders import PairSettings, build_pairs
from tests.support import tiny
from tests.support.marks import long_but
from tests.support.stand_in import serving
from tests.support.teaching import assert_resumes_exactly, totals, trained_texts
from tests.support.tiny import FAST, own_logprobs

SHORT = {"max_imagined_tokens": 16, "imagined_steps": 1}


@pytest.fixture(scope="module")
def bridge(tiny_model, tmp_path_factory):
    """The pairs, an actor that has never met a rotten bridge, and a LAC critic that has."""
    folder = tmp_path_factory.mktemp("bridge")
    env = {"env": "tests.toy_env:Bridge", "alternatives": ["admissible"]}
    sound = build_pairs(folder / "sound", PairSettings(**env, env_options={"rot": False})).folder
    pairs = build_pairs(folder / "pairs", PairSettings(**env)).folder
    settings = FAST | {"episodes_per_step": 8, "learning_rate": 5e-3}
    actor = act.train(
        "imitation", sound, folder / "actor", model=tiny_model, settings=settings | {"steps": 20}
    )
    settings |= {"steps": 90, "imagined_steps": 1}
    return pairs, actor, act.train("lac", pairs, folder / "c", model=tiny_model, settings=settings)


def test_a_fine_tuned_critic_avoids_the_priors_trap(bridge, tmp_path, monkeypatch):
    pairs, actor, critic = bridge
    lac = {"agent": "lac", "critic": str(critic)}
    assert totals(actor, pairs, tmp_path / "plain")["success"] == 0.5
    assert totals(actor, pairs, tmp_path, **lac)["success"] == 1
    rows = read_jsonl(next(tmp_path.glob("*/decisions.jsonl")))
    trap = next(row for row in rows if row["observation"] == "red")
    likeliest = trap["candidates"][0]
    assert (likeliest["action"], trap["action"]) == ("take bridge", "take ford")
    assert likeliest["note"] == "Result: You fall.\nReflection: The task is lost.\nVerdict: BAD"
    page = act.report(tmp_path, tmp_path / "r.html").read_text()
    assert page.count('class="card decision"') == len(rows) == 16 and "Tokens per step" in page

    # The ablations come from the cache.
    monkeypatch.delattr(LacCritic, "_assess")
    monkeypatch.delattr(Proposer, "_pools")
    assert totals(actor, pairs, tmp_path, **lac, alpha=0)["success"] == 0.5
    assert totals(actor, pairs, tmp_path, **lac, alpha=1e6)["success"] == 1
    assert totals(actor, pairs, tmp_path, **lac, prior=False)["success"] == 1
    arms = gather([tmp_path]).totals
    assert [row["value"] for row in arms if row["metric"] == "success"] == [1, 0.5, 1, 1]


def test_min_p_keeps_the_critic_from_overruling_a_sure_policy(bridge, tmp_path, monkeypatch):
    pairs, actor, critic = bridge
    lac = {"agent": "lac", "critic": str(critic), "alpha": 1e6}
    assert totals(actor, pairs, tmp_path / "all", **lac, min_p=1e-30)["success"] == 1
    monkeypatch.delattr(LacCritic, "_assess")
    assert totals(actor, pairs, tmp_path / "one", **lac, min_p=1)["success"] == 0.5


def test_a_shortened_transcript_keeps_the_users_latest_request(tiny_model):
    history = [Step("Hello.", "How can I help?"), Step("Cancel my trip.", "look({})")]
    history += [Step(f"page {n}", "look({})", results=(f"page {n}",)) for n in range(60)]
    state = act.State("Hello.", "last", tuple(history), tools="[]", results=("last",))
    with open_generator(tiny_model, EvalSettings(max_prompt_tokens=600)) as generator:
        tokens = Transcript(generator.renderer).encode(state, real_steps(state))
        text = generator.model.chat.decode(tokens)
    assert "Request: Cancel my trip." in text and "page 0" not in text and len(tokens) <= 600


def test_a_transcript_keeps_its_newest_step(tiny_model):
    with open_generator(tiny_model, EvalSettings(max_prompt_tokens=300)) as generator:
        transcript, state = Transcript(generator.renderer), act.State("Goal.", "here")
    room = 300 - len(transcript.encode(state, []))
    steps = [[("Result", digit * (room // 2))] for digit in "123"]
    assert generator.model.chat.decode(transcript.encode(state, steps)).endswith("33\n")
    with pytest.raises(act.InputError, match="without its older steps"):
        transcript.encode(state, [[("Result", "1" * room)]])


def test_alpha_is_chosen_on_dev_alone(bridge, tmp_path):
    pairs, actor, critic = bridge
    data = tmp_path / "pairs"
    data.mkdir()
    (data / "pairs.jsonl").touch()
    (data / "manifest.json").write_text(json.dumps(read_pairs(pairs).manifest | {"kept": {}}))
    # Here dev has no trap, so that the critic is of no use on it.
    kept = [
        e
        for e in read_jsonl(pairs / "episodes.jsonl")
        if (e["split"], e["task"]) != ("dev", "rotten")
    ]
    (data / "episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
    settings = {"agent": "lac", "critic": str(critic), "measures": ["action"]}
    settings["alpha"] = [5, 2, 1, 0.5, 0]
    assert totals(actor, data, tmp_path / "a", **settings)["action_accuracy"] == 0.5
    assert totals(actor, pairs, tmp_path / "b", **settings)["action_accuracy"] == 1


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        ({}, ["Result", "Reflection", "Verdict"]),
        ({"reflection": False}, ["Result", "Verdict"]),
        ({"imagined_steps": 0}, ["Reflection", "Verdict"]),
    ],
)
def test_q_is_the_models_own_log_odds_of_words_of_several_tokens(change, fields, tiny_model):
    settings = eval_settings()(agent="lac", dtype="fp32", **SHORT | change)
    state = act.State("Goal.", "second", (act.Step("first", "wait"),))
    options = Options((Candidate("go", -1), Candidate("stay", -2)))
    with open_generator(tiny_model, settings) as generator:
        (found,) = LacCritic(generator, settings, Cache(None, "")).assess([(state, options)])
        transcript = Transcript(generator.renderer)
    assert bool(found.reflection) == settings.reflection
    past = [("Action", "wait"), ("Result", "second")]
    past += [line.split(": ", 1) for line in found.reflection.split("\n") if line]
    plain = AutoModelForCausalLM.from_pretrained(tiny_model)
    for candidate in found.candidates:
        lines = [line.split(": ", 1) for line in candidate.note.split("\n")]
        assert [field for field, _ in lines] == fields
        prompt = transcript.encode(state, [past, [("Action", candidate.action), *lines[:-1]]])
        words = [generator.model.chat.text(word) for word in (" GOOD", " BAD")]
        good, bad = (
            own_logprobs(plain, Continuation(prompt + transcript.label("Verdict"), word)).sum()
            for word in words
        )
        assert min(map(len, words)) > 1
        assert candidate.q == pytest.approx((good - bad).item(), abs=1e-3)


def test_a_future_goes_on_only_while_its_verdict_is_unknown(tiny_model, monkeypatch):
    settings = eval_settings()(
        agent="lac", imagined_steps=3, max_imagined_tokens=2, reflection=False
    )
    verdicts = iter([[0, -1, -9, -9, -8, 0], [-9, -8, 0], [-3, -8, 0]])
    monkeypatch.setattr("act.inference.generators.total_logprobs", lambda *_: next(verdicts))
    options = Options((Candidate("go", -1), Candidate("stay", -2)))
    with open_generator(tiny_model, settings) as generator:
        critic = LacCritic(generator, settings, Cache(None, ""))
        (found,) = critic.assess([(act.State("Goal.", "here"), options)])
    assert [(c.q, c.note.count("Verdict:")) for c in found.candidates] == [(1, 1), (5, 3)]


@pytest.mark.parametrize("detours", long_but(["unknown", "bad"], "unknown"))
def test_verdicts_come_from_how_real_episodes_end(detours, tiny_model, toy_pairs, tmp_path):
    settings = FAST | {"steps": 1, "episodes_per_step": 48, "detours": detours}
    with trained_texts() as seen:
        act.train("lac", toy_pairs, tmp_path / "r", model=tiny_model, settings=settings)
    verdicts = [(prompt, reply.strip()) for prompt, reply in seen if prompt.endswith("Verdict:")]
    data = read_pairs(toy_pairs)
    steps = sum(len(episode.steps) for episode in data.episodes_in("train"))
    assert len(verdicts) == len(data.pairs_in("train")) + steps
    rule = {"You": "GOOD", "That": "BAD", "Nothing": detours.upper()}
    found = {(prompt.rpartition("Result: ")[2].split()[0], verdict) for prompt, verdict in verdicts}
    assert found == set(rule.items())


def test_an_alternative_that_wins_is_good_and_the_run_resumes(bridge, tiny_model, tmp_path):
    settings = {"steps": 3, "checkpoint_every": 1, "episodes_per_step": 8}
    run = assert_resumes_exactly("lac", bridge[0], tiny_model, settings, tmp_path, 2)
    row = read_jsonl(run / "metrics.jsonl")[0]
    assert (row["good"], row["bad"], row["unknown"]) == (12, 4, 0)


def test_a_verdict_counts_in_full_however_many_tokens_it_has(bridge, tiny_model, tmp_path):
    """The loss is the mean of the verdicts' total log-probabilities, up to a common factor."""
    settings = {"steps": 1, "episodes_per_step": 8, "reflection": False, "imagined_steps": 0}
    settings |= {"dtype": "fp32", "precondition_items": 0}
    with trained_texts() as seen:
        run = act.train("lac", bridge[0], tmp_path / "r", model=tiny_model, settings=settings)
    (row,) = read_jsonl(run / "metrics.jsonl")
    plain, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model), tiny.tokenizer()
    replies = [Continuation(*(tuple(tokenizer.encode(text)) for text in pair)) for pair in seen]
    scores = [own_logprobs(plain, reply) for reply in replies]
    assert len({*map(len, scores)}) > 1
    assert row["loss"] == pytest.approx(-torch.cat(scores).mean().item(), abs=1e-4)


def test_a_model_that_already_avoids_every_bad_action_is_stopped(agent, toy_pairs, tmp_path):
    with pytest.raises(
        act.ActError, match=r"[1-9]\d* have a BAD action, and in 0 of those.*--mine"
    ):
        act.train("lac", toy_pairs, tmp_path / "r", init=agent, settings={"steps": 1})
    assert not (tmp_path / "r/model").exists()


def test_an_endpoint_proposes_and_its_prior_is_the_share_of_draws(bridge, tmp_path, monkeypatch):
    pairs, actor, critic = bridge
    with serving(actor / "model") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        server.chat = lambda body: {
            "content": f"<action>take {'bridge' if body['temperature'] else 'ford'}</action>"
        }
        settings = {"agent": "lac", "critic": str(critic), "alpha": 9, "candidates": 2}
        assert totals("openai:x", pairs, tmp_path, **settings, episodes=2)["success"] == 1
    row = read_jsonl(next(tmp_path.glob("*/decisions.jsonl")))[0]
    assert [c["prior"] for c in row["candidates"]] == [math.log(6 / 7), math.log(1 / 7)]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"alpha": 1}, "without --agent lac"),
        ({"critic": "x"}, "without an --agent"),
        ({"agent": "lac", "alpha": 0, "prior": False}, "nothing is left"),
        ({"agent": "lac", "critic": "openai:x"}, "needs a model's weights"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words, bridge):
    with pytest.raises(act.InputError, match=words):
        act.evaluate(bridge[1], bridge[0], settings=settings)


def test_an_arm_that_trains_only_its_critic_has_every_seed(tmp_path):
    plan = plan_recipe("paper-lac", tmp_path, {"seeds": [0, 1]})
    assert [one.seed for one in plan.arms["lac"].replicates] == [0, 1]
    assert plan.jobs["eval/lac.seed1/ood"].inputs == ["pairs", "lac.seed1"]
    assert len(plan.arms["policy"].replicates) == 1
