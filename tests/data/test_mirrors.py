import json
import os
import random
import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import act
from act.data.exchange import Exchange
from act.data.mirrors import Mirrors
from act.data.pairs import read_pairs
from act.data.records import Episode, Step
from act.data.tool_calls import format_calls, parse_calls
from act.training.mirroring import Mirroring
from act_data_builders import build_pairs, inspect_pairs
from tests.support.run_folders import metrics
from tests.support.teaching import MEASURING, assert_resumes_exactly, totals, trained_texts
from tests.support.tiny import FAST
from tests.toy_env import COLOURS, Doors

THINGS = ("mug", "pen", "egg", "watch", "soap bar", "key")
PLACES = ("shelf", "desk", "safe", "fridge", "sofa")


def episode(name, goal, *turns, tools=None):
    steps = tuple(Step(seen, action) for seen, action in turns)
    return Episode(str(name), "train", goal, steps, tools=tools)


def chores():
    """A log that lists no valid actions. Heating takes the oven, and cooling the fridge."""
    draws = random.Random(0)
    for number in range(30):
        (thing, other), place = draws.sample(THINGS, 2), draws.choice(PLACES)
        verb, device = draws.choice([("heat", "oven"), ("cool", "fridge")])
        yield episode(
            number,
            f"{verb.title()} a {thing} and put it in the {place}.",
            (f"You see a {thing} 1, a {other} 2 and a pencil 1.", f"take {thing} 1"),
            (f"{thing.capitalize()} 1 is in your hand.", f"{verb} {thing} 1 with {device} 1"),
            ("Done.", f"put {thing} 1 in {place} 1"),
        )


def call(name, **arguments):
    return format_calls([(name, arguments)])


def desk():
    """The order is in the request and its payment in a result. The way decides the last call."""
    draws = random.Random(0)
    ways = {"refund": "pay_back", "voucher": "send_code", "repair": "book", "swap": "ship"}
    for number in range(60):
        order, card, way = f"W{100 + number}", f"card_{700 + number}", draws.choice([*ways])
        city, code = draws.choice(
            [("Paris", "CDG"), ("Rome", "FCO"), ("Oslo", "OSL"), ("Nice", "NCE")]
        )
        result = json.dumps({"note": f"Paid by\n{card}", "day": f"2024-05-{number % 28 + 1:02}"})
        arguments = {"card": card, "way": way, "day": json.loads(result)["day"], "hub": code}
        yield episode(
            number,
            f"A {way} for {order}, please. I am in {city}.",
            ("Hello.", call("get_order", order=order)),
            (result, call("settle", **arguments)),
            ("Fine.", call(ways[way])),
            ("Fine.", f"Order {order} is settled."),
            tools="[]",
        )


def test_an_exchange_swaps_whole_words_both_ways_and_keeps_their_case():
    exchange = Exchange([("pen", "soap bar")])
    text = "Pen 1, a pencil, a soap bar 2, PEN and open"
    assert exchange(text) == "Soap bar 1, a pencil, a pen 2, SOAP BAR and open"
    assert exchange(exchange("a pen and a soap bar")) == "a pen and a soap bar"


@pytest.mark.parametrize("seed", range(3))
def test_a_mirror_of_a_log_is_a_right_episode(seed):
    episodes, changed = list(chores()), 0
    mirrors, draws = Mirrors(episodes), random.Random(seed)
    for one in episodes:
        twin = mirrors.draw(one, draws).episode(one)
        verb, thing, place = re.fullmatch(
            r"(\w+) a (.+) and put it in the (.+)\.", twin.goal
        ).groups()
        device = {"Heat": "oven", "Cool": "fridge"}[verb]
        right = [f"take {thing} 1", f"{verb.lower()} {thing} 1 with {device} 1"]
        assert [step.action for step in twin.steps] == [*right, f"put {thing} 1 in {place} 1"]
        assert one.goal.startswith(verb) and thing in THINGS and place in PLACES
        assert twin.steps[0].observation.startswith(f"You see a {thing} 1")
        assert twin.steps[0].observation.endswith("a pencil 1.")
        changed += twin != one
    assert changed > 20


def test_only_the_arguments_that_are_copied_and_mean_nothing_are_exchanged():
    episodes = list(desk())
    mirrors, draws = Mirrors(episodes), random.Random(0)
    for number, one in enumerate(episodes):
        assert set(mirrors.exchangeable(one)) == {f"W{100 + number}", f"card_{700 + number}"}
        twin = mirrors.draw(one, draws).episode(one)
        ((_, asked),), ((_, settled),) = (parse_calls(step.action) for step in twin.steps[:2])
        assert asked["order"] in twin.goal and asked["order"] in twin.steps[-1].action
        assert json.loads(twin.steps[1].observation)["note"] == f"Paid by\n{settled['card']}"
        assert mirrors.alternatives(one, draws)[-1] == []


def test_a_tools_argument_follows_the_word_that_the_request_uses():
    def with_calls(one):
        thing, place = re.search(r" a (.+) and put it in the (.+)\.", one.goal).groups()
        actions = [("take", {"item": f"{thing} 1"}), ("go", {"to": "fridge 1"})]
        actions += [("cool", {"by": "fridge 1"}), ("go", {"to": f"{place} 1"})]
        turns = [(f"{one.steps[0].observation} A fridge 1.", format_calls([a])) for a in actions]
        return episode(one.id, one.goal, *turns, tools="[]")

    episodes = [*map(with_calls, chores())]
    mirrors, draws = Mirrors(episodes), random.Random(0)
    twins = [mirrors.draw(one, draws).episode(one) for one in episodes]
    for twin in twins:
        assert [s.action for s in twin.steps] == [s.action for s in with_calls(twin).steps]
    assert sum(twin not in episodes for twin in twins) > 20


def test_a_parameter_with_few_values_borrows_names_for_mirrors_and_not_for_pairs():
    def errand(thing, place):
        turns = [
            (f"You see a {thing}.", call("take", item=thing)),
            ("Taken.", call("go", to=place)),
        ]
        return episode(thing, f"Bring something to the {place}.", *turns, tools="[]")

    episodes = [*map(errand, THINGS, PLACES)]
    mirrors, draws, reached = Mirrors(episodes), random.Random(0), set()
    for one in episodes * 20:
        twin = mirrors.draw(one, draws).episode(one)
        place = re.fullmatch(r"Bring something to the (.+)\.", twin.goal)[1]
        assert twin.steps == errand(one.id, place).steps and one.id != place
        reached.add(place)
        assert {*mirrors.alternatives(one, draws)[1]} < {call("go", to=to) for to in PLACES}
    assert reached == {*THINGS[:5], *PLACES}


def mail(name):
    """The agent always copies the archive in, and every address ends alike."""
    to = f"{name}@firm.org"
    turns = [("Hello.", call("send", to="archive@firm.org")), ("Sent.", call("send", to=to))]
    return episode(name, f"Write to {to}.", *turns, tools="[]")


def test_a_routine_value_and_a_shared_word_do_not_stop_a_tools_mirrors():
    episodes = [*map(mail, ("ann", "bob", "eve", "kim", "tom"))]
    mirrors, draws = Mirrors(episodes), random.Random(0)
    assert [[*mirrors.exchangeable(one)] for one in episodes] == [
        [f"{one.id}@firm.org"] for one in episodes
    ]
    twins = [mirrors.draw(one, draws).episode(one) for one in episodes * 4]
    for twin in twins:
        assert twin.steps == mail(re.search(r"(\w+)@", twin.goal)[1]).steps
    assert sum(twin.goal != mail(twin.id).goal for twin in twins) > 10


def test_a_routine_value_stays_even_where_a_user_names_it():
    """It still counts among its parameter's values, which are four only with it."""
    names = "ann", "bob", "ann", "bob", "tom"
    episodes = [replace(mail(name), id=str(index)) for index, name in enumerate(names)]
    episodes[-1] = replace(episodes[-1], goal="Write to tom@firm.org, and copy archive@firm.org.")
    assert [*Mirrors(episodes).exchangeable(episodes[-1])] == ["tom@firm.org"]


def test_a_value_stays_beside_others_of_its_kind_that_the_expert_picked():
    def mix(colour, *parts):
        turns = [("Done.", call("pour", thing=f"{part} paint")) for part in parts]
        last = "Mixed.", call("focus", on=f"{colour} paint")
        return episode(colour, f"Make {colour} paint.", *turns, last, tools="[]")

    recipes = "green blue yellow", "orange red yellow", "violet red blue", "grey black white"
    episodes = [mix(*recipe.split()) for recipe in recipes]
    assert not any(map(Mirrors(episodes).exchangeable, episodes))
    bought = [mix(recipe.split()[0]) for recipe in recipes]
    assert all(map(Mirrors(bought).exchangeable, bought))


def test_a_mirror_never_gives_a_value_to_another_tool():
    tools = dict.fromkeys(PLACES, "weather") | dict.fromkeys(THINGS, "price")
    episodes = [
        episode(name, f"Look up {name}.", ("Hello.", call(tool, of=name)), tools="[]")
        for name, tool in tools.items()
    ]
    right = {one.goal: one.steps for one in episodes}
    mirrors, draws = Mirrors(episodes), random.Random(0)
    twins = [mirrors.draw(one, draws).episode(one) for one in episodes * 10]
    assert all(twin.steps == right[twin.goal] for twin in twins)
    assert sum(twin not in episodes for twin in twins) > len(twins) / 2


def test_a_word_of_json_itself_stays():
    episodes = [
        episode(word, f"Find {word}.", ("Hello.", call("search", text=word)), tools="[]")
        for word in ("null", "crash", "leak", "hang", "typo")
    ]
    assert [*map(bool, map(Mirrors(episodes).exchangeable, episodes))] == [False] + [True] * 4


def test_an_identifier_that_the_user_abbreviates_stays():
    episodes = [replace(e, goal=f"{e.goal} It ends in 1234.") for e in desk()]
    changed = Exchange([("card_700", "card_71234")]).episode(episodes[0])
    assert set(Mirrors(episodes).exchangeable(changed)) == {"W100"}


@pytest.mark.parametrize("form", ["2025-03-{}T12:00", "v1.{}.0", "build_{}", "10:{}am"])
@pytest.mark.parametrize("choose", [min, max])
def test_a_value_that_is_chosen_by_its_order_stays(form, choose):
    draws, episodes = random.Random(0), []
    for number in range(20):
        listed = [form.format(n) for n in draws.sample(range(10, 29), 3)]
        turns = ("", call("list")), (" ".join(listed), call("use", which=choose(listed)))
        episodes.append(episode(number, "Use the best.", *turns, tools="[]"))
    assert not any(map(Mirrors(episodes).exchangeable, episodes))


def test_a_code_is_not_taken_for_a_word():
    assert Exchange([("OR", "ME")])("Tell me: OR or ME?") == "Tell me: ME or OR?"


def test_a_value_that_decides_other_actions_is_not_exchanged():
    mixes = {"green": "blue", "orange": "red", "pink": "white", "grey": "black"}
    episodes = [
        episode(n, f"Make {paint} paint.", ("", f"pour {part}"), ("", f"show {paint}"))
        for n, (paint, part) in enumerate([*mixes.items()] * 8)
    ]
    assert not any(map(Mirrors(episodes).exchangeable, episodes))


def test_a_value_with_a_plural_or_in_the_instructions_stays():
    episodes = list(chores())
    mug = next(one for one in episodes if " mug " in one.goal)
    assert "mug" in Mirrors(episodes).exchangeable(mug)
    assert "mug" not in Mirrors(episodes).exchangeable(replace(mug, goal=f"{mug.goal} Mugs break."))
    told = [replace(one, system="Never drop a mug.") for one in episodes]
    assert "mug" not in Mirrors(told).exchangeable(mug)


def test_a_label_that_was_not_taken_stays_true():
    lost = episode(
        "lost", "Cool a mug and put it in the shelf.", ("A mug 1.", "put mug 1 in shelf 1")
    )
    label = "cool mug 1 with fridge 1"
    mirroring = Mirroring([*chores(), lost], [("lost", label)], share=1, seed=0)
    twins = [mirroring.twins([lost], step)[0] for step in range(60)]
    assert all(exchange(label).endswith("with fridge 1") for _, exchange in twins)
    assert len({twin.goal for twin, _ in twins}) > 8


@pytest.mark.skipif("ACT_TEST_DATA" not in os.environ, reason="ACT_TEST_DATA is not set")
@pytest.mark.long
def test_on_a_real_log_identifiers_are_exchanged_and_choices_are_not(tmp_path):
    log = Path(os.environ["ACT_TEST_DATA"], "trajectories/tau_airline.json.gz")
    data = build_pairs(tmp_path / "p", {"sources": [str(log)], "alternatives": ["mirrored"]})
    mirrors = Mirrors(data.episodes_in("train"))
    slots = {key for one in data.episodes.values() for _, key in mirrors.exchangeable(one).values()}
    assert {"reservation_id", "user_id"} <= slots
    assert not slots & {"cabin", "date", "flight_type", "insurance", "summary", "expression"}


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    settings = {"env": "tests.toy_env:Doors", "env_options": {"tasks_per_split": 96}}
    settings |= {"episodes": 32, "train_episodes": 5, "alternatives": ["mirrored"]}
    return build_pairs(tmp_path_factory.mktemp("mirrored") / "pairs", settings).folder


def test_an_alternative_is_valid_loses_and_is_right_in_the_twin(mirrored):
    data, env = read_pairs(mirrored), Doors(96)
    tasks = {task.id: task for split in ("train", "dev", "id", "ood") for task in env.tasks(split)}
    assert len(data.pairs) > 200
    for pair in data.pairs:
        assert pair.origin == "mirrored" and pair.alternative in data.state(pair).admissible
        assert pair.alternative not in env.expert(tasks[pair.episode_id])
        couple = pair.expert.split()[1], pair.alternative.split()[1]
        twin = Exchange([couple]).episode(data.episodes[pair.episode_id])
        assert twin.steps[pair.step].action == pair.alternative and couple[1] in twin.goal


def test_held_out_values_never_reach_training(tmp_path):
    def record(split, number):
        thing = f"{split}{'abcdefgh'[number]}"
        turns = [("user", f"Fetch the {thing}."), ("assistant", f"take {thing}")]
        return {"split": split, "messages": [{"role": r, "content": c} for r, c in turns]}

    log = [record(split, number) for split in ("train", "test") for number in range(8)]
    data = build_pairs(tmp_path / "p", {"sources": log, "alternatives": ["mirrored"]})
    assert data.pairs_in("train") and all(" train" in pair.alternative for pair in data.pairs)


def test_inspect_shows_twins(mirrored):
    shown = asdict(inspect_pairs(mirrored))["mirrors"]
    assert len(shown) == 3
    for twin in shown:
        ((_, colour),) = twin["exchanged"]
        assert colour in twin["goal"] and twin["actions"][0] == f"take {colour} key"


@pytest.mark.long
def test_mirrors_teach_what_the_same_demonstrations_do_not(mirrored, tiny_model, tmp_path):
    def wins(name, **own):
        settings = FAST | {"steps": 150, "episodes_per_step": 5} | own
        run = act.train("imitation", mirrored, tmp_path / name, model=tiny_model, settings=settings)
        return totals(run, **MEASURING)["success"]

    assert wins("mirrored") > wins("plain", mirror=0) + 0.2


@pytest.mark.parametrize(
    ("stage", "own"),
    [
        ("imitation", {"judge_weight": 1}),
        ("critic", {"judge": "direct"}),
        pytest.param("critic", {"judge": "pointwise"}, marks=pytest.mark.long),
        pytest.param(
            "critic",
            {"format_steps": 1, "max_reply_tokens": 4, "kl_beta": 0.1},
            marks=pytest.mark.long,
        ),
        pytest.param(
            "critic",
            {"rationales": "mirrored", "warm_start_steps": 2, "max_reply_tokens": 4},
            marks=pytest.mark.long,
        ),
        pytest.param(
            "self-imitation",
            {"steps_per_round": 2, "episodes_per_round": 4, "retry_losses": True},
            marks=pytest.mark.long,
        ),
    ],
)
def test_mirrors_are_fresh_and_resume_exactly(stage, own, mirrored, novice, tmp_path):
    settings = own | {"steps": 4, "episodes_per_step": 5, "checkpoint_every": 1, "mirror": 1}
    with trained_texts() as seen:
        assert_resumes_exactly(stage, mirrored, novice, settings, tmp_path, after_updates=3)
    shown = read_pairs(mirrored).episodes_in("train")
    openings = {re.search(r"\w+ the \w+ door\.\s+You see[^.]+\.", text)[0] for text, _ in seen}
    assert len(openings) > len(shown)


def test_a_warm_start_quotes_the_value_of_the_twin(mirrored, novice, tmp_path):
    settings = {"rationales": "mirrored", "warm_start_steps": 2, "steps": 1, "max_reply_tokens": 2}
    with trained_texts() as seen:
        act.train("critic", mirrored, tmp_path / "r", init=novice, settings=settings)
    thoughts = [(prompt, reply) for prompt, reply in seen if "The task needs" in reply]
    assert len(thoughts) > 5
    for prompt, reply in thoughts:
        assert re.search(r'needs "(\w+)"', reply)[1] == re.search(r"the (\w+) door\.", prompt)[1]


def test_the_judge_learns_from_the_agents_own_mistakes(mirrored, novice, agent, tmp_path):
    settings = {"steps": 2, "episodes_per_step": 5, "mirror": 1, "judge_weight": 1}
    with trained_texts() as seen:
        act.train("imitation", mirrored, tmp_path / "a", init=novice, settings=settings)
    questions = [text for text, _ in seen if "Which is better?" in text]
    assert questions
    for text in questions:
        colour = re.search(r"the (\w+) door\.", text)[1]
        named = re.findall("|".join(COLOURS), text.rpartition("Which is better?")[2])
        assert named.count(colour) == 1
    act.train("imitation", mirrored, tmp_path / "b", init=agent, settings=settings)
    judged = [metrics(tmp_path / run)[0]["judged_pairs"] for run in "ab"]
    assert judged[1] < judged[0]


def test_a_second_try_turns_a_lost_task_into_a_lesson_and_a_pair(toy_pairs, novice, tmp_path):
    settings = {"rounds": 1, "steps_per_round": 1, "episodes_per_round": 48, "decoding": "valid"}
    settings |= {"judge_weight": 1, "episodes_per_step": 999, "simulators": 48}
    once, twice = (
        metrics(act.train("self-imitation", toy_pairs, tmp_path / n, init=novice, settings=s))[0]
        for n, s in (("a", settings), ("b", settings | {"retry_losses": True}))
    )
    rescued = twice["lessons"] - once["lessons"]
    assert twice["success"] == once["success"] and rescued > 0
    # A second try's own detours make pairs too.
    assert twice["judged_pairs"] - once["judged_pairs"] >= rescued


def test_a_run_whose_cost_is_unknown_cannot_promise_its_tokens(mirrored, tiny_model, tmp_path):
    settings = {"tokens": 1000, "judge_weight": 1}
    with pytest.raises(act.InputError, match="its control the tokens"):
        act.train("imitation", mirrored, tmp_path / "r", model=tiny_model, settings=settings)


def test_data_with_nothing_to_mirror_is_refused(tiny_model, tmp_path):
    data = build_pairs(tmp_path / "p", {"env": "tests.toy_env:Bridge", "require_pairs": False})
    with pytest.raises(act.InputError, match="nothing to mirror"):
        act.train("imitation", data, tmp_path / "r", model=tiny_model, settings={"mirror": 0.5})
