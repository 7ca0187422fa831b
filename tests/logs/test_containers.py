import gzip
import json
import time

import datasets
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from act.data.pairs import read_pairs
from act.errors import InputError
from tests.logs.samples import act, anthropic, build, chat, openai, read, write

RECORDS = [openai(n) for n in range(6)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl.gz", "\ufeff\r\n" + "\r\n\r\n".join(LINES)),
        ("a.json", "\n".join(json.dumps(dict(sorted(record.items()))) for record in RECORDS)),
        ("a.json.gz", "\ufeff" + json.dumps(RECORDS, indent=1)),
        ("a.json", json.dumps({"version": 1, "episodes": RECORDS})),
        ("a.log", "\n".join(LINES)),
        ("a.jsonl", json.dumps(RECORDS, indent=1)),
    ],
    ids=range(6),
)
def test_a_log_reads_the_same_however_it_is_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(text.encode()))
    assert read(tmp_path / name).episodes == read(write(tmp_path, RECORDS)).episodes


def test_parquet_and_data_sets_add_no_arguments_to_calls(tmp_path, monkeypatch):
    records = [anthropic(n) for n in range(3)]
    expected = read(write(tmp_path, records)).episodes
    for record in records:
        del record["messages"][2:]
        record["messages"][0]["content"] = [{"text": record["messages"][0]["content"]}]
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    rows = datasets.Dataset(table)
    rows.save_to_disk(tmp_path / "saved")
    hub = {("someone/logs", "all"): {"train": rows}}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: hub[name])
    for source in ("a.parquet", "a.parquet.gz", "saved", "someone/logs:all"):
        monkeypatch.chdir(tmp_path)
        assert [e.steps for e in read(source).episodes] == [e.steps[:1] for e in expected]
    with pytest.raises(InputError, match="cannot be loaded as a data set"):
        read("someone/missing")
    with pytest.raises(InputError, match="no file or folder"):
        read("logs/missing.jsonl")


def test_folders_and_repeated_sources(tmp_path):
    (tmp_path / "logs/day").mkdir(parents=True)
    write(tmp_path / "logs/day", RECORDS[:2])
    (tmp_path / "logs/README.md").write_text("About")
    other, out = write(tmp_path, map(anthropic, (1, 2))), tmp_path / "out"
    said = act("build-pairs", "--from", tmp_path / "logs", "--from", other, "--out", out).stderr
    assert "Anthropic messages with tool calls (2)" in said and "README.md" in said
    assert list(read_pairs(out).episodes) == ["t0", "t1", "t1#2", "t2"]


def test_a_pairs_folder_loads_everywhere_and_is_itself_a_log(tmp_path):
    data = build(
        tmp_path,
        [chat("q", "Action: a"), *map(openai, range(30))],
        ood_field="id",
        skip_broken=True,
    )
    assert read_pairs(data.folder).episodes == data.episodes
    assert read(data.folder, seed=5).episodes == list(data.episodes.values())
    for name, rows in (
        ("episodes.jsonl", 30),
        ("pairs.jsonl", len(data.pairs)),
        ("manifest.json", 1),
    ):
        path = str(data.folder / name)
        assert len(pd.read_json(path, lines=True)) == rows
        assert len(datasets.Dataset.from_json(path, cache_dir=str(tmp_path / "cache"))) == rows


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (LINES[0][:-9].encode(), "not valid JSON"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b'{"a": 1}', "no format that act knows"),
        (b"[" * 101 + b"]" * 101, "100 levels"),
        (b"[" * 50_000, "100 levels"),
        (b'"' + b"a" * 200_000 + b'"', "max_line_bytes"),
        (LINES[0].replace('_id": "b"', '_id": "z"').encode(), "no result answers"),
        (LINES[0].replace('0}"', '0"').encode(), "arguments of refund is not valid JSON"),
    ],
    ids=range(8),
)
def test_a_broken_line_is_named_or_else_skipped_and_counted(tmp_path, line, reason):
    path, out = tmp_path / "log.jsonl", tmp_path / "out"
    path.write_bytes(b"\n".join([LINES[1].encode(), b"", line, LINES[2].encode()]))
    command = ["build-pairs", "--from", path, "--out", out, "--set", "max_line_bytes=99999"]
    said = act(*command, code=2).stderr
    assert f"{path}, line 3" in said and reason in said and "--skip-broken" in said
    assert list(tmp_path.iterdir()) == [path]
    act(*command, "--skip-broken")
    data = read_pairs(out)
    assert len(data.episodes) == 2 and data.manifest["dropped"]["episodes"] == {"broken": 1}


@pytest.mark.parametrize(("name", "limit"), [("a.jsonl.gz", "line"), ("a.json.gz", "file")])
def test_a_huge_text_is_refused_without_being_unpacked(tmp_path, name, limit):
    (tmp_path / name).write_bytes(gzip.compress(b"[" * 2**22) * 1000)
    started = time.process_time()
    with pytest.raises(InputError, match=f"max_{limit}_bytes"):
        read(tmp_path / name, max_file_bytes=2**24)
    assert time.process_time() - started < 3


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet", "a.tar.xz"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(LINES[0].encode())[:-20])
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        read(tmp_path / name)


def test_a_broken_first_line_of_a_json_file_costs_one_record(tmp_path):
    (tmp_path / "a.json").write_text("\n".join([LINES[0][:-9], *LINES[1:]]))
    assert len(read(tmp_path / "a.json", skip_broken=True).episodes) == 5


def test_tool_calls_late_in_a_large_log_still_load_with_datasets(tmp_path):
    talk = [chat(f"{n}" + "x" * 7000, f"Action: go {n}") for n in range(900)]
    path = str(build(tmp_path, [*talk, openai(1)]).folder / "episodes.jsonl")
    assert len(datasets.Dataset.from_json(path, cache_dir=str(tmp_path / "cache"))) == 901


def test_half_an_emoji_is_replaced_and_counted(tmp_path):
    data = build(tmp_path, [chat("cut \ud83d", "go a"), chat("whole 😀", "go b")])
    assert [e.goal for e in read_pairs(data.folder).episodes.values()] == ["cut �", "whole 😀"]
    assert data.manifest["noted"]["lone_surrogates_replaced"] == 1
