"""The command line prints the Python parameters of library messages as options."""

import pytest

from cgplugin.cli import display
from cgplugin.cli.messages import translate_parameters
from cgplugin.errors import InputError


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("pass `resume=True` or `overwrite=True`", "pass --resume or --overwrite"),
        ("set `charge`, or `ionic_strength=`", "set --charge, or --ionic-strength"),
        ("use `beads='heavy'` or `beads=\"ca\"`", "use --beads heavy or --beads ca"),
        ("`refine_rounds=0`", "--refine-rounds 0"),
        ("`average=False`", "--no-average"),
        ("`select='not water'`", "--select 'not water'"),
        ("`units='nm,kJ/mol'`", "--units nm,kJ/mol"),
        ("`system=FILE`, `beads=out/1.txt`", "--system FILE, --beads out/1.txt"),
        ("`timestep=1.5`, `time=2ns`", "--timestep 1.5fs, --time 2ns"),
        ("`force_field=['a.xml', 'b.xml']`", "--force-field a.xml --force-field b.xml"),
        ("`warm_up=(0.1, 0.2)`", "--warm-up 0.1 0.2"),
    ],
)
def test_parameters_are_translated_into_options(message, expected):
    assert translate_parameters(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "run `cgplugin map` with a charge`s value",
        "`coulomb_14=0.5`, `topology` and ``",
        "`overwrite=False` and `charge=None`",
        "`atoms`charge`sites_`",
    ],
)
def test_text_without_a_matching_option_is_unchanged(message):
    assert translate_parameters(message) == message


def test_summaries_notes_and_failures_are_translated(capsys):
    display.print_summary({"Verdict": "unchecked: `refine_rounds=0`"})
    display.print_notes({"assumed `charge=0`": 2})
    display.print_failures("skipped:", ["record 1:\nset `energy_unit`"])
    assert tuple(capsys.readouterr()) == (
        "Verdict  unchecked: --refine-rounds 0\nNote: assumed --charge 0 for 2 molecules\n",
        "skipped: record 1: set --energy-unit\n",
    )


def test_errors_are_translated(cli, monkeypatch):
    def raise_error(*_):
        raise InputError("pass `overwrite=True`")

    monkeypatch.setattr("cgplugin.cli.model_summary.describe_file", raise_error)
    assert cli("info water") == (1, "", "error: pass --overwrite\n")
