import ast
import re
from pathlib import Path

import pytest

import errbar
from errbar.cli import main
from errbar.cli.messages import convert_option_names


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Use the command's `na` option, or `drop`.", "Use the command's --na option, or --drop."),
        ('Pass decimal="," or `decimal="."`', "Pass --decimal , or --decimal ."),
        ('Pass weight_type="frequency".', "Pass --weight-type frequency."),
        ('outliers="drop"; likelihood="student-t"', "--outliers drop; --likelihood student-t"),
        ("Pass drop='y (2)'.", "Pass --drop 'y (2)'."),
        ('`classes` and max_time="1"', '`classes` and max_time="1"'),
        ("Cannot read a/`na`.csv: set `sheet`.", "Cannot read a/`na`.csv: set --sheet."),
    ],
)
def test_option_names_become_flags(message, expected):
    assert convert_option_names(message) == expected


@pytest.mark.parametrize(
    "cell", ["`na`", 'a decimal=","', "it's `na`", "' `na` \" `na`", "`na` \\"]
)
def test_quoted_cell_is_unchanged(cell):
    template = "The model's row has {!r}; set {}, not 'x'."
    actual = convert_option_names(template.format(cell, "`task`"))
    assert actual == template.format(cell, "--task")


@pytest.mark.parametrize(
    ("cell", "flags"),
    [("1,234", "--decimal , or --decimal ."), ("01/02/2024", "--dates dmy or --dates mdy")],
)
def test_command_error_names_flags(tmp_path, capsys, cell, flags):
    (tmp_path / "table.csv").write_text(f'x,y\n"{cell}",1\n"{cell}",2\n')
    assert main(["fit", f"{tmp_path}/table.csv", "--target", "y", "--out", f"{tmp_path}/m"]) == 1
    assert flags in capsys.readouterr().err


def test_library_strings_name_no_flag():
    root, actual = Path(errbar.__file__).parent, []
    for path in root.rglob("*.py"):
        if path.relative_to(root).parts[0] not in ("cli", "report"):
            nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            strings = (
                n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings
            )
            actual += [(path.name, text) for text in strings if re.search(r"--[a-z]", str(text))]
    assert actual == []
