"""The README's first screen shows what its sample prints."""

import re

import pytest

from helpers import ROOT


def first_block(language):
    text = (ROOT / "README.md").read_text()
    return re.search(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1]


@pytest.mark.slow
def test_the_sample_prints_the_ode_and_the_verdicts_that_are_shown(capsys):
    exec(first_block("python"), {})
    printed = capsys.readouterr().out
    _, *rows, _ = first_block("math").splitlines()
    assert len(rows) == 2
    assert all(row in printed for row in rows)
    table = first_block("text").split()
    assert printed.split()[-len(table) :] == table
