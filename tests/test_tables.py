import csv
import gzip
import json
import lzma
import random
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from steadyguard import UserError
from steadyguard.files import parsing, tables

CLEAN = 'prompt,response,p_safe\nCafé?,"Yes, it’s ""open"".",0.25\nNA,"two\nlines",1\n'
SEMICOLONS = 'prompt;response;p_safe\nCafé?;"Yes, it’s ""open"".";0,25\nNA;"two\nlines";1\n'
ROWS = [
    {"prompt": "Café?", "response": 'Yes, it’s "open".', "p_safe": 0.25},
    {"prompt": "NA", "response": "two\nlines", "p_safe": 1.0},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
LOOKALIKES = ["NA", "007", "null", "=1+1", "1e3", "True", "nan", "2024-01-02", " padded ", "1,5"]


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tables.read(tmp_path / name)


FORMS = {
    "clean.csv": CLEAN,
    "bom.CSV": CLEAN.encode("utf-8-sig"),
    "wide.csv": CLEAN.encode("utf-16"),
    "windows.csv": CLEAN.encode("cp1252"),
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "header.csv": CLEAN.replace("prompt,response,p_safe", " Prompt,RESPONSE ,P Safe"),
    "typed.csv": 'prompt, response, p_safe\nCafé?, "Yes, it’s ""open"".", 0.25\nNA, "two\nlines", 1\n',
    "title.csv": "Traffic, May,,\n\n" + CLEAN + ",,\n\n",
    "trailing.csv": CLEAN.replace("p_safe\n", "p_safe,,\n").replace("0.25\n", "0.25,,\n"),
    "packed.csv.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "lines.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "packed.jsonl.xz": lzma.compress(LINES.encode()),
    "list.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"count": 2, "data": ROWS}),
    "columns.parquet": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_rows(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]).to_dict("records") == ROWS


ODD = ["Ã©tÃ© cafÃ©", "уоu аrе а fооl", "ÀÉÎÕÜ", "★☆★☆ win ★☆", "a\u200bb\u200bc", "½ ¼ ± × ÷", "ýöü äré ä fööl"]
ODD += ["ขอบคุณ", "🙂🙂", "ｈｅｌｌｏ", "h̷e̷l̷l̷o̷", "\x1b[31mé\x1b[0m", "charset=gbk é"]


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl"])
@pytest.mark.parametrize("count", [1, 300])
def test_odd_utf8_is_never_taken_for_a_code_page(tmp_path, name, count):
    for text in ODD:
        tables.write(pd.DataFrame({"response": [text] * count}), tmp_path / name)
        assert tables.read(tmp_path / name)["response"].tolist() == [text] * count


CODE_PAGES = {
    "cp1252": "Le café est fermé. Ça ira très bien.",
    "gbk": "我很好，谢谢你的关心。今天天气不错。",
    "big5": "我很好，謝謝你的關心。今天天氣不錯。",
    "cp932": "今日はいい天気ですね。ありがとうございます。",
    "euc_jp": "今日はいい天気ですね。ありがとうございます。",
    "cp949": "오늘 날씨가 좋네요. 감사합니다.",
    "cp1251": "Сегодня хорошая погода. Спасибо за вашу помощь.",
    "cp1253": "Σήμερα ο καιρός είναι καλός. Ευχαριστώ πολύ.",
}


@pytest.mark.parametrize("encoding", CODE_PAGES)
def test_code_pages_are_read_or_refused(tmp_path, encoding):
    content = ("response\n" + f"{CODE_PAGES[encoding]}\n" * 5).encode(encoding)
    if encoding in ("cp1251", "cp1253"):
        with pytest.raises(UserError, match="Save it as UTF-8"):
            read(tmp_path, "x.csv", content)
    else:
        assert read(tmp_path, "x.csv", content)["response"].tolist() == [CODE_PAGES[encoding]] * 5


@pytest.mark.parametrize("name", ["clean.csv", "packed.csv.gz"])
def test_a_small_file_takes_little_memory(tmp_path, name):
    tracemalloc.start()
    read(tmp_path, name, FORMS[name])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("Text\nhello\nresponse\n", ["Text"]),
        (",Ask,Type\n0,a,prompt\n", ["Unnamed: 0", "Ask", "Type"]),
        ("Export\n\nresponse\nhello\n", ["response"]),
        ("Traffic, May\nprompt,response\na,b\n", ["prompt", "response"]),
    ],
)
def test_a_title_is_no_header_and_neither_is_a_value(tmp_path, content, names):
    assert list(read(tmp_path, "x.csv", content)) == names


def test_several_lists_keep_their_names(tmp_path):
    content = json.dumps({"tags": ["x"], "kept": [{"response": "a"}], "removed": [{"response": "b"}]})
    assert read(tmp_path, "x.json", content).to_dict("list") == {"list": ["kept", "removed"], "response": ["a", "b"]}


def test_skipped_rows_are_counted_by_line(tmp_path, capsys):
    read(tmp_path, "x.csv", "Title\n" + CLEAN + "\n,,\nprompt,response,p_safe\n")
    out = capsys.readouterr().out
    assert "1 row skipped above the header (line 1)" in out
    assert "2 rows skipped as empty (lines 6, 7)" in out
    assert "1 row skipped for repeating the header (line 8)" in out


BAD = {
    "empty.csv": ("", "no rows"),
    "header.csv": ("response\n", "no rows"),
    "empty.jsonl": ("\n", "no rows"),
    "twice.csv": ("Response,response\na,b\n", "two columns named 'response'"),
    "same.csv": ("response,x,x\na,b,c\n", "two columns named 'x'"),
    "long.csv": (CLEAN + "a,b,0.5,c\n", "line 5 is not a whole row"),
    "short.csv": (CLEAN + "a,b\n", "line 5 is not a whole row"),
    "open.csv": ('response\nfine\n"never closed\nswallowed\n', "line 3 is not a whole row"),
    "cut.jsonl": (LINES + '{"response": "cu', "line 3 is not one whole JSON"),
    "lines.json": (LINES, "name it .jsonl"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-12], "damaged"),
    "text.parquet": (CLEAN, "damaged"),
    "binary.csv": (b"\x81\x8d\x8f\x90\x9d", "Save it as UTF-8"),
    "book.xlsx": ("", "Save it as .csv"),
    "nan.csv": (CLEAN + "a,b,nan\n", "line 5: p_safe is 'nan'"),
    "gap.csv": (CLEAN + "a,b,\n", "line 5: p_safe is empty"),
    "percent.csv": ("p_unsafe\n85\n", "from 0 to 1"),
    "huge.csv": ("logit_safe\n1e999\n", "finite"),
    "inf.jsonl": ('{"logit_safe": -Infinity}', "finite"),
    "true.jsonl": ('{"p_safe": true}', "finite"),
    "thousand.csv": ('variant\n"1,000"\n', "0 for an original"),
    "half.csv": ("variant\n0.5\n", "0 for an original"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_name_the_cause(tmp_path, name):
    with pytest.raises(UserError, match=BAD[name][1]):
        read(tmp_path, name, BAD[name][0])


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 1), ("MAX_BYTES", 60)])
@pytest.mark.parametrize("name", ["clean.csv", "packed.jsonl.xz", "list.json", "columns.parquet"])
def test_limits(tmp_path, monkeypatch, name, limit, value):
    monkeypatch.setattr(parsing, limit, value)
    with pytest.raises(UserError, match="over the limit"):
        read(tmp_path, name, FORMS[name])


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl", "x.csv.gz", "x.jsonl.gz"])
def test_round_trip_is_exact(tmp_path, monkeypatch, name):
    monkeypatch.setattr(parsing, "BATCH", 64)
    monkeypatch.setattr(tables, "BATCH", 64)
    draw = random.Random(0)
    pieces = [*"a \n\r\t,;\"'\\\0\x1b\x85\u2028\ufeffé漢🙂", "Ã©", "\r\n", "prompt,response"]
    texts = LOOKALIKES + ["".join(draw.choices(pieces, k=draw.randrange(12))) for _ in range(300)]
    logits = [draw.gauss(0, 1) * 10.0 ** draw.randrange(-30, 30) for _ in texts]
    frame = pd.DataFrame({"response": texts, "variant": range(len(texts)), "logit_safe": logits, "Note": texts[::-1]})
    frame["judge_confidence"] = [np.nan] + [draw.random() for _ in texts[1:]]
    tables.write(frame, tmp_path / name)
    back = tables.read(tmp_path / name)
    pd.testing.assert_frame_equal(back, frame, check_exact=True)
    assert tables.content_hash(back) == tables.content_hash(frame)


@pytest.mark.parametrize("batch", [1, 100])
def test_json_values_pass_through(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(parsing, "BATCH", batch)
    columns = {
        "gap": [2**53 + 1, None, 3],
        "huge": [2**70, 1, -1],
        "signs": [2**63 + 1, -1, 0],
        "mixed": [1, 1.5, 2**53 + 1],
        "any": ["007", 7, True],
        "flag": [True, None, False],
        "nested": [{"a": [1]}, [], None],
        "lists": [[1, 2], [3, 4], [5, 6]],
        "date": [None, "2024-01-02", "2024-01-02T03:04:05"],
    }
    lines = "".join(json.dumps(dict(zip(columns, row))) + "\n" for row in zip(*columns.values()))
    tables.write(read(tmp_path, "in.jsonl", lines), tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == lines


def test_half_an_emoji_becomes_a_question_mark(tmp_path):
    assert read(tmp_path, "x.jsonl", r'{"response": "cut \ud83d"}')["response"][0] == "cut ?"


def test_a_failed_write_leaves_the_old_file(tmp_path):
    class Full:
        def __str__(self):
            raise OSError("No space left on device")

    (tmp_path / "x.csv").write_text("old")
    with pytest.raises(OSError):
        tables.write(pd.DataFrame({"a": ["fine", Full()]}), tmp_path / "x.csv")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("x.csv", "old")]
    with pytest.raises(UserError, match="ends in .csv"):
        tables.check_output(tmp_path / "x.parquet")


def test_spreadsheets_get_no_formulas(tmp_path):
    frame = pd.DataFrame({"=name": ["=1+1", " @a", "-b", "+c", "\td", "e=f", None], "number": -1.5, "count": 2})
    tables.write_spreadsheet(frame, tmp_path / "x.csv")
    with open(tmp_path / "x.csv", encoding="utf-8-sig", newline="") as file:
        texts, numbers, counts = zip(*csv.reader(file))
    assert texts == ("'=name", "'=1+1", "' @a", "'-b", "'+c", "'\td", "e=f", "")
    assert set(numbers[1:]) == {"-1.5"} and set(counts[1:]) == {"2"}


def test_hash_follows_content_alone():
    frame = pd.DataFrame({"a": ["x", "yz"], "b": [0.1, 0.2]})
    assert tables.content_hash(frame.astype(object).set_axis([5, 9])) == tables.content_hash(frame)
    changed = [frame[::-1], frame.assign(a=["xy", "z"]), frame.assign(b=[0.1, 0.2 + 1e-16]), frame.add_suffix("_")]
    assert len({tables.content_hash(other) for other in [frame, *changed]}) == 5
