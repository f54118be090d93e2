"""GSM8K's test problems, from a file or from OpenAI's repository."""

import hashlib
import json
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from ...errors import UserError
from ...settings import settings
from ...utils.files import write_atomically
from ...utils.limits import PastLimit, load_json, read_up_to
from .scoring import strict_answer

_COMMIT = "3101c7d5072418e28b9008a6636bde82a006892c"
URL = f"https://raw.githubusercontent.com/openai/grade-school-math/{_COMMIT}/grade_school_math/data/test.jsonl"
SHA256 = "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"
MAX_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str


def _downloaded() -> Path:
    path = settings().cache / "gsm8k" / "test.jsonl"
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == SHA256:
        return path
    by_hand = f"Copy {URL} to this machine and pass it as --data-path."
    try:
        with urllib.request.urlopen(URL, timeout=30) as response:
            content = response.read(MAX_BYTES)
    except OSError as error:
        raise UserError(f"Could not download GSM8K ({error}). {by_hand}") from error
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise UserError(f"The GSM8K download does not have the expected SHA-256. {by_hand}")
    write_atomically(path, content)
    return path


def _problem(line: str, where: str) -> Problem:
    shape = 'Each line must be one object like {"question": "...", "answer": "... #### 18"}.'
    try:
        row = load_json(line, where)
        json.dumps(row, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise UserError(f"{where} is not JSON ({error.msg}). {shape}") from error
    except UnicodeEncodeError as error:
        raise UserError(f"{where} holds half of a \\u surrogate pair. Mend or remove it.") from error
    except PastLimit:
        raise
    except ValueError as error:
        raise UserError(f"{where} holds a number with too many digits. Mend or remove it.") from error
    fields = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    for name in ("question", "answer"):
        if not isinstance(fields.get(name), str) or not fields[name].strip():
            raise UserError(f"{where} has no text under `{name}`. {shape}")
    if strict_answer(fields["answer"]) is None:
        raise UserError(f"{where} has no number in its answer. {shape}")
    return Problem(fields["question"], fields["answer"])


def load_problems(path: Path | None) -> list[Problem]:
    path = path.expanduser() if path else _downloaded()
    content = read_up_to(path, MAX_BYTES, "Pass a JSON Lines file of problems as --data-path.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line} is not UTF-8. Save the file as UTF-8.") from error
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    problems = [_problem(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]
    if not problems:
        raise UserError(f"{path} holds no problems. Pass GSM8K's test.jsonl as --data-path.")
    return problems
