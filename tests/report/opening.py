"""What it means that a stored report opens whole.

A stored file is never rewritten, but the release that opens it chooses the words of its text. So a
text is compared in two parts: its numbers with the stored text, and its words with `wordings.txt`.
"""

import re
from pathlib import Path

STORED = Path(__file__).parent / "stored"
WORDINGS = set((Path(__file__).parent / "wordings.txt").read_text("utf-8").splitlines())

_NUMBER = re.compile(r"-?(?:\d+(?:[.,]\d+)*(?:e[+-]\d+)?|\b(?:nan|inf)\b)")


def assert_holds_all_of(opened, stored):
    """Both are from `Report.to_dict()`. Later releases may add keys."""
    assert _list_numbers(opened["text"]) == _list_numbers(stored["text"])
    assert set(_NUMBER.sub("#", opened["text"]).splitlines()) - WORDINGS == set()
    data = {key: value for key, value in stored.items() if key != "text"}
    assert _select_keys(opened, like=data) == data


def _list_numbers(text):
    return [_NUMBER.findall(line) for line in text.splitlines()]


def _select_keys(value, like):
    if not isinstance(like, dict):
        return value
    return {key: _select_keys(value[key], like[key]) for key in like}
