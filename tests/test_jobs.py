"""What makes an output stale, what is reused, and whose files are never touched."""

import hashlib
import json
import runpy
from itertools import count

import pytest

from steadyguard import UserError
from steadyguard.files import jobs, journal


def make(output, settings, text, code=()):
    with jobs.Job(output, settings, code) as job:
        if not job.finished:
            job.draft.write_text(text)
            job.finish()
    return output.read_text()


def make_adapter(output, settings):
    with jobs.Job(output, settings) as job:
        if not job.finished:
            job.draft.mkdir()
            (job.draft / "adapter_config.json").write_text("{}")
            (job.draft / "adapter_model.safetensors").write_text(str(settings))
            job.finish()


def test_other_settings_neither_reuse_nor_destroy_finished_work(tmp_path):
    output = tmp_path / "out.csv"
    assert make(output, {"n": 1}, "first") == "first"
    assert make(output, {"n": 1}, "not run") == "first"
    assert make(output, {"n": 2}, "second") == "second"
    assert make(output, {"n": 1}, "not run") == "first"
    assert [path.read_text() for path in tmp_path.glob("out.csv.work/*/out.csv")] == ["second"]


def test_a_users_file_is_refused_and_nothing_moves(tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    with pytest.raises(UserError, match="did not write it"):
        make(tmp_path / "mine.csv", {}, "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.csv": "mine"}

    make(tmp_path / "out.csv", {}, "first")
    (tmp_path / "out.csv").write_text("edited")
    with pytest.raises(UserError, match="has been edited"):
        make(tmp_path / "out.csv", {}, "again")
    assert (tmp_path / "out.csv").read_text() == "edited"

    with pytest.raises(UserError, match="did not write it"), jobs.Job(tmp_path / "late.csv", {}) as job:
        job.draft.write_text("new")
        job.output.write_text("saved meanwhile")
        job.finish()
    assert job.output.read_text() == "saved meanwhile"


def test_stray_files_change_no_digest_and_are_not_moved(tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    make_adapter(adapter, {"n": 1})
    before = jobs.digest(adapter)
    for name in (".DS_Store", "._adapter_model.safetensors", "Thumbs.db", "notes.txt"):
        (adapter / name).write_text("stray")
    assert jobs.digest(adapter) == before and jobs.read_meta(adapter)["settings"] == {"n": 1}
    make_adapter(adapter, {"n": 1})
    with pytest.raises(UserError, match="notes.txt"):
        make_adapter(adapter, {"n": 2})
    (adapter / "notes.txt").unlink()
    make_adapter(adapter, {"n": 2})
    assert jobs.digest(adapter) != before


def test_the_first_releases_digests_still_match(tmp_path):
    def first_release():
        files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in tmp_path.iterdir()}
        return hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:16]

    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (tmp_path / name).write_text(name)
    assert jobs.digest(tmp_path) == first_release()
    for name in ("README.md", ".gitattributes"):
        (tmp_path / name).write_text(name)
    recorded = first_release()
    (tmp_path / ".DS_Store").touch()
    assert jobs.unchanged(tmp_path, recorded)
    (tmp_path / "model.safetensors").write_text("other weights")
    assert not jobs.unchanged(tmp_path, recorded)


FILES = {
    "script.py": '''
import shelf
from shelf import floor as lowest
RATES = {"a": 1}
RATES["b"] = 2
def loss(x):
    """The loss."""
    return shelf.target(x) * RATES["a"] + lowest  # a comment
def train():
    return loss(1)
def main():
    print(shelf.GUARD, "help")
''',
    "shelf.py": """
GUARD, OTHER = "one", 0
SYMMETRIC = 0.1
floor = 7
def target(x):
    return x + SYMMETRIC
def metric(x):
    return x - 5
""",
    "engine/deep.py": "BUDGET = 64\n",
}


@pytest.mark.parametrize(
    "old, new, redone",
    [
        (") * RATES", ") / RATES", True),
        ("x + SYMMETRIC", "x - SYMMETRIC", True),
        ("0.1", "0.2", True),
        ('["b"] = 2', '["a"] = 2', True),
        ("floor = 7", "floor = 8", True),
        ("64", "65", True),
        ("The loss.", "A loss.", False),
        ("a comment", "another", False),
        ("loss(1)", "loss(\n        1,\n    )", False),
        ('"one"', '"two"', False),
        ("x - 5", "x - 6", False),
        ('"help"', '"more help"', False),
    ],
)
def test_an_edit_takes_effect_where_it_matters(old, new, redone, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "engine").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    code = [runpy.run_path(str(tmp_path / "script.py"))["train"], tmp_path / "engine"]
    make(tmp_path / "out.csv", {"n": 1}, "before", code)
    assert old in "".join(FILES.values())
    for name, text in FILES.items():
        (tmp_path / name).write_text(text.replace(old, new))
    assert make(tmp_path / "out.csv", {"n": 1}, "after", code) == ("after" if redone else "before")
    assert jobs.read_meta(tmp_path / "out.csv")["settings"] == {"n": 1}


def test_work_is_reused_across_inputs_but_not_across_settings_or_code(tmp_path):
    def asked(items, n=1, code=()):
        calls = []

        def work(missing):
            calls.extend(missing)
            return [{item: None if item == "fails" else (item, n)} for item in missing]

        with jobs.Job(tmp_path / "out.csv", {"n": n, "input_hash": items}, code) as job:
            results = job.resume(items, work, "work", len)
            job.draft.touch()
            job.finish()
        assert results == {item: None if item == "fails" else [item, n] for item in items}
        return calls

    assert asked(["a", "b", "a", "fails"]) == ["a", "b", "fails"]
    assert asked(["c", "a", "b", "fails"]) == ["c", "fails"]
    assert asked(["a"]) == []
    assert asked(["a"], n=2) == asked(["a"], code=[journal]) == ["a"]


def test_the_time_left_is_weighed_by_size(monkeypatch, capsys):
    monkeypatch.setattr(journal.time, "monotonic", count(0, 60).__next__)
    journal.resume(None, ["long" * 5, *"abcdefghijklmnopqrstuvwxyz0123456789+-*/"], each_alone, "work", len)
    assert capsys.readouterr().out.count("about 2 min") == 1


def each_alone(items):
    return [{item: 1} for item in items]


def test_a_newer_format_is_refused(tmp_path):
    make(tmp_path / "out.csv", {}, "text")
    record = jobs.meta_path(tmp_path / "out.csv")
    record.write_text(record.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(UserError, match="newer steadyguard"):
        make(tmp_path / "out.csv", {}, "other")
