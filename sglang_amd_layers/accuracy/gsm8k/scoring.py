"""Two readings of a GSM8K answer: the classic one that published scores use, and a strict one."""

import re
from decimal import Decimal

# A minus between two operands is a subtraction, and a comma belongs to a number only before three digits.
_NUMBER = re.compile(r"((?<![\w)%-])-\$?)?(\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII)


def classic_answer(text: str) -> Decimal | None:
    """The last run of digits once commas are gone, as SGLang's script reads it."""
    runs = re.findall(r"\d+", text.replace(",", ""))
    # That script parses the run as a Python literal, for which a leading zero is an error unless all are zeros.
    if not runs or not re.fullmatch(r"0+|[1-9][0-9]*", runs[-1]):
        return None
    return Decimal(runs[-1])


def strict_answer(text: str) -> Decimal | None:
    """The number after the first ####, or else the last number, with its sign and decimals."""
    text = text.replace("\N{MINUS SIGN}", "-")
    numbers = _NUMBER.findall(text.partition("####")[2])[:1] or _NUMBER.findall(text)[-1:]
    if not numbers:
        return None
    sign, digits = numbers[0]
    return Decimal(sign[:1] + digits.replace(",", ""))
