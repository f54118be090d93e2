import json
import os
from decimal import Decimal
from pathlib import Path

import pytest

from sglang_amd_layers.accuracy.gsm8k.intervals import paired_difference, wilson
from sglang_amd_layers.accuracy.gsm8k.scoring import classic_answer, strict_answer


@pytest.mark.parametrize(
    "text, strict, classic",
    [
        ("So 9 * 2 = 18.\n#### 18", "18", "18"),
        ("#### $18.00", "18", "0"),
        ("#### 2.5", "2.5", "5"),
        ("#### -3", "-3", "3"),
        ("####-$1,250.50 in all", "-1250.5", "50"),
        ("#### \N{MINUS SIGN}7", "-7", "7"),
        ("#### 72\nCheck: 72 / 2 = 36\n#### 36", "72", "36"),
        ("It is 41.\n####", "41", "41"),
        ("She has 10-5", "5", "5"),
        ("They are 3,4,5", "5", "345"),
        ("About .5 of it", "0.5", "5"),
        ("It costs 1.05", "1.05", None),
        ("No idea.", None, None),
    ],
)
def test_readings(text, strict, classic):
    assert (strict_answer(text), classic_answer(text)) == tuple(value and Decimal(value) for value in (strict, classic))


def test_the_strict_scorer_agrees_with_all_of_openais_labels():
    path = Path(os.environ.get("GSM8K_DATA", ""), "example_model_solutions.jsonl")
    if not path.exists():
        pytest.skip("set GSM8K_DATA to grade_school_math/data of openai/grade-school-math")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    answers = [(row["ground_truth"], answer) for row in rows for answer in row.values() if isinstance(answer, dict)]
    wrong = [
        answer
        for truth, answer in answers
        if (strict_answer(answer["solution"]) == strict_answer(truth)) != answer["is_correct"]
    ]
    assert (len(answers), wrong) == (5276, [])


def test_intervals():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    # With no answer changed, Tango's bound is z^2 / (n + z^2).
    assert paired_difference(0, 0, 100) == pytest.approx((-0.03699, 0.03699), abs=1e-5)
    # With many changed it nears Wald's: -0.01 +- 1.96 * sqrt(0.05 - 0.01^2) / 100.
    assert paired_difference(200, 300, 10_000) == pytest.approx((-0.01438, -0.00562), abs=5e-5)
