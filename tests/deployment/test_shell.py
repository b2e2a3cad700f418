import subprocess

import pytest

from vmend.deployment.shell import commands
from vmend.deployment.variables import Variables, read_env_file

VALUES = {"TWO": "a  b", "EMPTY": "", "JSON": '{"k":1}'}


@pytest.mark.parametrize(
    "words",
    [
        r"""plain 'single $TWO' "double $TWO" '' "" a'b'"c" \$TWO a\ b""",
        "$TWO x${TWO}y $EMPTY $JSON",
        '${UNSET:-d} "${EMPTY:-d}" "${EMPTY-d}" ${TWO:+set} ${UNSET:+set} ${UNSET:-${JSON}}',
        r'"{\"model\": \"$1\", \"n\": \x}"',
        'a \\\n  b "c\\\nd" # comment',
        'a#b "$@" $2 5$',
        "a 2>&1 b </dev/null c",
    ],
)
def test_words_are_split_as_a_real_shell_splits_them(words):
    arguments = ["first one", "second"]
    script = f"printf '%s\\0' {words}"
    real = subprocess.check_output(["/bin/sh", "-c", script, "sh", *arguments], env=VALUES)
    (ours,) = commands(script, Variables(VALUES, []), arguments)
    assert ours[2:] == real.decode().split("\0")[:-1]


def test_commands_are_separated_and_never_run(tmp_path):
    unresolved = []
    script = f"a && b; c | d\ne $(touch {tmp_path}/x) `touch {tmp_path}/y` &"
    assert list(commands(script, Variables({}, unresolved), [])) == [[name] for name in "abcde"]
    assert len(unresolved) == 2
    assert not list(tmp_path.iterdir())


def test_env_file(tmp_path):
    path = tmp_path / ".env"
    path.write_text(
        "# comment\r\nA=1 # one\r\nexport B = \"x $A\\n\"\nC='$A'\nD=${OUTER}/d#e\nE=\n\n"
        "F='two\nlines'\n"
    )
    assert read_env_file(path, {"OUTER": "o"}) == {
        "A": "1",
        "B": "x 1\n",
        "C": "$A",
        "D": "o/d#e",
        "E": "",
        "F": "two\nlines",
    }
