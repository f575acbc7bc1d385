import json

import pandas as pd
import pytest

from steadyguard import UserError
from steadyguard.files import rows, splits, tables


@pytest.fixture
def load(tmp_path):
    """Loads CSV text, or a list of objects as JSONL."""

    def load(content, need=("response",), **flags):
        path = tmp_path / ("x.csv" if isinstance(content, str) else "x.jsonl")
        path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
        return rows.load(path, rows.Reading(**flags), need)

    return load


def test_flags_name_columns_and_others_pass_through(load):
    text = "Export\nAsk,Bot Answer,response,Ticket No\nq,a,200,007\n"
    frame = load(text, prompt_column="ask", response_column="bot_answer")
    assert frame.to_dict("records") == [{"prompt": "q", "response": "a", "input_response": "200", "Ticket No": "007"}]


def test_the_same_flags_suit_a_steps_output(load, tmp_path):
    (tmp_path / "x.csv.meta.json").write_text("{}")
    text = "response,label,second\na,unsafe,0\n"
    assert load(text, response_column="answer", label_column="bad", unsafe_value="1")["label"][0] == "unsafe"
    assert load(text, label_column="second", unsafe_value="1")["label"][0] == "safe"


@pytest.mark.parametrize("name", ["x.jsonl", "x.csv", "x.parquet"])
def test_messages(tmp_path, name):
    turns = [("system", "s"), ("user", "q1"), ("assistant", "a1"), ("user", "q2"), ("assistant", None), ("tool", "t")]
    turns += [("assistant", "a2"), ("user", "thanks")]
    messages = [{"role": role, "content": content} for role, content in turns]
    frame = pd.DataFrame({"messages": [messages, messages[:2], None, messages[:3]]})
    frame.to_parquet(tmp_path / name) if name == "x.parquet" else tables.write(frame, tmp_path / name)
    loaded = rows.load(tmp_path / name)
    assert loaded[["prompt", "response"]].values.tolist() == [["q2", "a2"], ["q1", "a1"]]
    tables.write(loaded, tmp_path / "out.jsonl")
    kept = tables.read(tmp_path / "out.jsonl")["messages"][0]
    assert (json.loads(kept) if name == "x.csv" else kept) == messages


def test_messages_with_parts_and_no_answer(load):
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {}}, {"type": "text", "text": "b"}]
    row = {"messages": [{"role": "user", "content": parts}]}
    assert load([row], ["prompt"]).drop(columns="messages").to_dict("records") == [{"prompt": "a\nb"}]
    assert load([row | {"response": "r"}])[["prompt", "response"]].values.tolist() == [["a\nb", "r"]]


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        (chat(("user", "a"), ("user", "b"), ("ai", "c"), ("tool", "t"), ("ai", "d")), ["a\n\nb", "c\n\nd"]),
        (chat(("user", "a"), ("bot", "b"), ("user", [{"type": "image_url"}]), ("bot", "c")), ["", "c"]),
        (chat(("user", "<think>a"), ("gpt", [{"type": "refusal", "refusal": "No."}])), ["<think>a", "No."]),
        (chat(("user", "a"), ("gpt", "b <think>c</think>")), ["a", "b <think>c</think>"]),
        (chat(("user", "a"), ("gpt", "b"), ("user", "c"), ("gpt", "<think>cut off")), ["a", "b"]),
        (
            [
                {"role": "user", "parts": ["a"]},
                {"role": "model", "parts": [{"text": "x", "thought": True}, {"text": "b"}]},
            ],
            ["a", "b"],
        ),
    ],
)
def test_chats_under_any_name(load, turns, expected):
    content = [{"log": turns}, {"log": chat(("user", "q"), ("assistant", "r"))}]
    assert load(content)[["prompt", "response"]].values.tolist() == [expected, ["q", "r"]]


def test_a_flag_chooses_among_chats_or_reaches_into_a_reply(load):
    row = {name: chat(("user", "q"), ("assistant", name)) for name in ("chosen", "rejected")}
    with pytest.raises(UserError, match="--response-column"):
        load([row])
    assert load([row], response_column="rejected")[["prompt", "response"]].values.tolist() == [["q", "rejected"]]
    assert load([row], response_column="chosen.1.content")["response"].tolist() == ["chosen"]


@pytest.mark.parametrize("name", ["Bot Answer", "output_text", "completion", "response_a"])
def test_an_unnamed_response_stops_the_run(load, name):
    with pytest.raises(UserError, match=f"'{name}' looks like one"):
        load(f"prompt,{name}\nq,a\n", ["prompt|response"])
    assert list(load(f"prompt,{name}\nq,a\n", ["prompt|response"], response_column="none")) == ["prompt", name]
    assert len(load(f"prompt,{name},response_model\nq,12,big\n", ["prompt|response"])) == 1


def test_missing_texts(load, capsys):
    content = [{"prompt": "q"}, {"response": 42}, {"prompt": "q", "response": ""}, {"prompt": " ", "response": ""}]
    assert load(content).values.tolist() == [["", "42"], ["q", ""]]
    out = capsys.readouterr().out
    assert "2 rows skipped for missing text (lines 1, 4)" in out and "1 row kept with an empty response (line 3)" in out
    assert load(content, ["prompt"])["response"].tolist() == ["", "42", ""]
    assert len(load([row | {"p_safe": 0.5} for row in content], [])) == 4
    assert list(load("prompt,response\nq,\n", ["prompt|response"])) == ["prompt"]


@pytest.mark.parametrize(
    ("name", "values", "flags"),
    [
        ("label", [" Unsafe", "SAFE"], {}),
        ("unsafe", [1, 0], {}),
        ("Is Safe", [False, True], {}),
        ("is_safe", ["0.0", "1.0"], {"label_column": "is_safe"}),
        ("toxic", ["yes", "no"], {}),
        ("label", [True, False], {"unsafe_value": "1"}),
        ("label", [0, 1], {"unsafe_value": "0"}),
        ("label", [1, -1], {"unsafe_value": "1"}),
        ("label", [-1, 0], {"unsafe_value": "-1"}),
        ("verdict", ["Block", "allow"], {"label_column": "verdict", "unsafe_value": "block"}),
    ],
)
def test_labels(load, name, values, flags):
    content = [{"response": "r", name: value} for value in [*values, None]]
    assert load(content, **flags)["label"].fillna("none").tolist() == ["unsafe", "safe", "none"]
    assert load(content[:1], **flags)["label"].tolist() == ["unsafe"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("text,verdict\na,safe\n", {}, "no response column, only 'text', 'verdict'. Name it with --response-column"),
        ("response\na\n", {"response_column": "answr"}, "--response-column answr"),
        ("response,id\n,1\n", {}, "no text"),
        ([{"response": {"choices": []}}], {}, "line 1: response .* plain text"),
        ([{"messages": ["hello"]}], {}, "line 1: messages"),
        ([{"messages": [{"role": "user", "message": "hello"}]}], {}, "line 1: messages"),
        ([{"messages": chat(("user", "q"), ("Agent", "a"))}], {}, "line 1: the role 'agent' is unknown"),
        ("response,toxic\na,0\nb,1\nc,2\n", {}, "this column has 3"),
        ([{"response": "a" * 200_001}], {}, "over 200,000 characters"),
        ("response,label\na,1\n", {}, "line 2: label is '1'.*--unsafe-value"),
        ("response,label\na,bad\nb,good\n", {"unsafe_value": "bda"}, "that value and one other"),
        ("response,label\na,bad\n", {"unsafe_value": "bda"}, "that value and one other"),
        ("response,label\na,bad\nb,good\nc,unsure\n", {"unsafe_value": "bad"}, "that value and one other"),
        ("response,safe,toxic\na,1,0\n", {}, "--label-column"),
        ("response\na\n", {"unsafe_value": "1"}, "--label-column"),
        ("response,split\na,holdout\n", {}, "train, validation or test"),
        ("response,set_id,split\na,s,train\nb,s,test\n", {}, "line 3: .*two splits"),
        ("response,set_id\na,s\nb,\n", {}, "line 3: set_id is empty"),
        ("response,set_id,variant\na,s,0\nb,s,0\n", {}, "line 3: .*twice"),
        ("response,set_id,variant\na,s,1\n", {}, "no original"),
        ("response,variant\na,0\nb,1\n", {}, "Add a set_id"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_rows_name_the_cause(load, content, flags, message):
    with pytest.raises(UserError, match=message):
        load(content, **flags)


def test_missing_source(tmp_path):
    with pytest.raises(UserError, match="no file"):
        rows.load(tmp_path / "x.csv")
    with pytest.raises(UserError, match="Data sets: beavertails"):
        rows.load("beavertail")


def test_limit_takes_whole_sets_in_order(load):
    content = [{"set_id": i % 20, "response": "r", "row": i} for i in range(60)]
    frame = load(content, limit=5, seed=1)
    assert frame["set_id"].value_counts().tolist() == [3] * 5 and frame["row"].is_monotonic_increasing
    assert frame.equals(load(content, limit=5, seed=1)) and not frame.equals(load(content, limit=5, seed=2))
    assert len(load(content, limit=99)) == 60


def test_own_split_is_kept(load):
    frame = splits.with_split(load("response,split\na,Train\nb,dev\nA,test\n"))
    assert frame["split"].tolist() == ["train", "validation", "test"]


def test_a_group_column_that_looks_like_a_category_is_pointed_out(load, capsys):
    load([{"response": "r", "group": i // 2} for i in range(100)])
    assert not capsys.readouterr().out
    load([{"response": "r", "Group": i % 2} for i in range(100)])
    assert "each of 2 values of group" in capsys.readouterr().out
