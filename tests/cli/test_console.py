import io
import sys

import pandas as pd

from bayes_cardio.cli import console


def test_console_prints_markup_as_text(capsys):
    names = ["[bold]flow[/]", "[/oops]", ":smile:"]
    console.print_table(pd.DataFrame({"[red]error": [0.5, 1, 2]}, index=names), "[title]")
    console.print_bullets(names)
    stdout = capsys.readouterr().out
    assert [stdout.count(name) for name in names] == [2, 2, 2]
    assert "[red]error" in stdout
    assert "[title]" in stdout


def test_print_result_replaces_escape_codes(capsys):
    console.print_result("a\x1b[2Jb")
    assert capsys.readouterr().out == "a?[2Jb\n"


def test_configure_encoding_escapes_unencodable_characters(monkeypatch):
    class Terminal(io.BytesIO):
        def isatty(self):
            return True

    terminal = Terminal()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(terminal, "cp1252"))
    console.configure_encoding()
    console.print_result("R² of Δp")
    assert terminal.getvalue().decode("cp1252").strip() == r"R² of \u0394p"


def test_print_table_does_not_wrap_in_pipe(capsys):
    console.print_table(pd.DataFrame({f"a long heading {i}": [i + 0.25] for i in range(20)}))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.strip()]
    assert len(lines) == 3
    assert len(lines[-1].split()) == 20
