import hashlib

import pytest

from sglang_amd_layers.accuracy.gsm8k import dataset
from sglang_amd_layers.errors import UserError
from tests.servers import PROBLEMS

SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF and blank lines": lambda text: ("\n" + text.replace("\n", "\r\n \r\n")).encode(),
    "letter case": lambda text: text.replace('"question"', '"Question"').replace('"answer"', '"ANSWER"').encode(),
}


@pytest.mark.parametrize("saved", SAVED_AS)
def test_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "data").write_bytes(SAVED_AS[saved](PROBLEMS.read_text()))
    assert dataset.load_problems(tmp_path / "data") == dataset.load_problems(PROBLEMS)


@pytest.mark.parametrize(
    "row, message",
    [
        (b'{"question": "cut', "is not JSON"),
        (b"[1]", "has no text under `question`"),
        (b'{"question": "Q", "answer": "none"}', "has no number"),
        (b"caf\xe9", "is not UTF-8"),
        (rb'{"question": "\ud800", "answer": "1"}', "holds half of"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, message):
    (tmp_path / "data").write_bytes(PROBLEMS.read_bytes() + b"\n" + row)
    with pytest.raises(UserError, match=f"line 14 {message}"):
        dataset.load_problems(tmp_path / "data")


def test_the_download_is_checked_and_made_once(tmp_path, monkeypatch):
    source = tmp_path / "upstream.jsonl"
    monkeypatch.setattr(dataset, "URL", source.as_uri())
    with pytest.raises(UserError, match=r"Could not download.*--data-path"):
        dataset.load_problems(None)
    source.write_bytes(PROBLEMS.read_bytes())
    with pytest.raises(UserError, match="SHA-256"):
        dataset.load_problems(None)
    monkeypatch.setattr(dataset, "SHA256", hashlib.sha256(PROBLEMS.read_bytes()).hexdigest())
    assert len(dataset.load_problems(None)) == 12
    source.unlink()
    assert len(dataset.load_problems(None)) == 12
