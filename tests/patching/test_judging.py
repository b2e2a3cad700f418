"""The five states must be true."""

import shutil
import sys

import pytest
from trees import COUNTER, MATH, diff, edit, gnu_patch, replacing, snapshot, write_wheel_record

from vmend.patching.core.model import Change
from vmend.patching.core.syntax import Compiler

TWIN = "def f():\n    a = 1\n    b = 2\n    c = 3\n\n\n"


@pytest.fixture
def first_twin(package, save):
    """A patch for the first of two blocks that are alike."""
    (package / "twins.py").write_text(f"{TWIN}x = 0\n{TWIN}")
    return save("p", replacing(package, "twins.py", "b = 2", "b = 20", context=1))


def test_the_stated_line_wins(package, first_twin, vmend_patch):
    assert vmend_patch("apply", first_twin).status == 0
    assert (package / "twins.py").read_text() == TWIN.replace("2", "20") + f"x = 0\n{TWIN}"


def test_a_place_is_never_guessed(package, first_twin, vmend_patch, states):
    edit(package / "twins.py", "def", "# moved\ndef")
    assert states(first_twin) == ["drifted"]
    assert "ambiguous: it fits at lines 3, 10" in vmend_patch("apply", first_twin).err


@pytest.mark.parametrize(("above", "state"), [("", "applied"), ("# moved\n", "drifted")])
def test_a_twin_is_not_patched_in_place_of_the_original(above, state, package, first_twin, states):
    edit(package / "twins.py", "b = 2", "b = 20")
    edit(package / "twins.py", "def", f"{above}def")
    assert states(first_twin) == [state]


def test_a_hunk_may_move(package, floor, vmend_patch):
    edit(package / MATH, "# Approximate", "import os\n" * 40 + "# Approximate")
    expected = (package / MATH).read_text().replace("-(a // -b)", "a // b")
    assert vmend_patch("apply", floor).status == 0
    assert (package / MATH).read_text() == expected


def test_there_is_no_fuzz_and_drift_shows_both_texts(package, floor, vmend_patch):
    edit(package / MATH, "Ceiling division", "Division, rounded up")
    outcome = vmend_patch("status", floor)
    assert outcome.out.startswith("drifted")
    rows = (
        '  expected |     """Ceiling division."""\n  found    |     """Division, rounded up."""\n'
    )
    assert rows in outcome.out


def test_drift_by_an_added_line_shows_only_that_line(package, floor, vmend_patch):
    edit(package / MATH, "    return -(a", "    assert b\n    return -(a")
    rows = [line.strip() for line in vmend_patch("status", floor).out.splitlines()]
    assert [row for row in rows if row.startswith(("expected", "found"))] == [
        "found    |     assert b"
    ]


@pytest.mark.parametrize("context", [0, 1, 3])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text + "LAST = 1\n",
        lambda text: "FIRST = 1\n" + text,
        lambda text: text.replace("def cdiv", "def cdiv(a: int, b: int) -> int: ...\ndef cdiv"),
    ],
    ids=["append", "prepend", "insert"],
)
def test_an_insertion_is_made_once(change, context, package, save, vmend_patch, states):
    text = (package / MATH).read_text()
    patch = save("p", diff(MATH, text, change(text), context))
    assert states(patch) == ["applies"]
    (package / MATH).write_text(change(text))
    assert states(patch) == ["applied"]
    assert vmend_patch("apply", patch).status == 0
    assert (package / MATH).read_text() == change(text)


def test_leading_context_alone_does_not_prove_a_removal(package, save, states):
    text = (package / MATH).read_text()
    patch = save("p", diff(MATH, text + "LAST = 1\n", text))
    (package / MATH).write_text(text + "LAST = 2\n")
    assert states(patch) == ["drifted"]


def test_who_made_the_change(package, floor, vmend_patch, states):
    with open(floor, "rb") as stream:
        assert gnu_patch(package.parent, stream.read())
    assert states(floor) == ["applied"]
    assert "vmend did not bake it" in vmend_patch("revert", floor).err
    write_wheel_record(package)
    assert states(floor) == ["upstream"]
    shutil.rmtree(next(package.parent.glob("*.dist-info")))
    assert states(floor) == ["upstream"]


def test_an_upstream_patch_blocks_nothing_and_stays_upstream(
    package, floor, save, vmend_patch, states
):
    edit(package / MATH, "-(a // -b)", "a // b")
    write_wheel_record(package)
    needed = save("needed", replacing(package, MATH, "n & (-n)", "n & -n"))
    assert vmend_patch("apply", floor, needed).status == 0
    assert states(floor, needed) == ["upstream", "applied"]


def test_a_file_that_is_gone_is_no_evidence(package, floor, save, vmend_patch, states):
    deletion = save("deletion", diff(MATH, (package / MATH).read_text(), None))
    both = replacing(package, COUNTER, "= 0", "= 1") + replacing(package, MATH, "-n", "-(n)")
    (package / MATH).unlink()
    write_wheel_record(package)
    assert states(floor, deletion) == ["not-applicable"] * 2
    assert states(save("both", both)) == ["drifted"]
    assert vmend_patch("apply", floor).status == 1


def test_half_a_patch_is_completed(package, save, vmend_patch, states):
    text = (package / MATH).read_text()
    whole = text.replace("# Approx", "A = 1\n# Approx") + "B = 2\n"
    patch = save("p", diff(MATH, text, whole))
    for half in (text + "B = 2\n", text.replace("# Approx", "A = 1\n# Approx")):
        (package / MATH).write_text(half)
        assert states(patch) == ["applies"]
        assert vmend_patch("apply", patch).status == 0
        assert (package / MATH).read_text() == whole
        assert vmend_patch("revert", patch).status == 0
        assert (package / MATH).read_text() == half


@pytest.mark.parametrize(
    ("old", "new"),
    [("self.counter += 1", "self.counter +="), ("        return i", "return i"), ("import", "(")],
)
def test_the_result_must_compile(old, new, package, save, vmend_patch, states):
    patch = save("p", replacing(package, COUNTER, old, new))
    assert states(patch) == ["drifted"]
    assert "does not compile" in vmend_patch("apply", patch).err


def test_vllm_s_own_python_decides_what_compiles(engine):
    python = engine("0.35.0").python
    change = Change(b"a = 1\n", b"try:\n    a = 1\nexcept* OSError:\n    pass\n")  # from 3.11
    assert Compiler(python=python).problem("x.py", change) is None
    assert (Compiler().problem("x.py", change) is None) == (sys.version_info >= (3, 11))
    assert Compiler(python=python).problem("x.py", Change(b"a = 1\n", b"a =\n"))


@pytest.fixture
def on_floor(package, save):
    """A patch that rewrites the line that `floor` wrote."""
    text = (package / MATH).read_text()
    sides = (text.replace("-(a // -b)", body) for body in ("a // b", "a // b + 100"))
    return save("on-floor", diff(MATH, *sides))


def test_a_stack_is_judged_in_order(package, floor, on_floor, save, vmend_patch, states):
    assert states(floor, on_floor) == ["applies", "applies"]
    assert states(on_floor, floor) == ["drifted", "applies"]
    assert vmend_patch("apply", floor, on_floor).status == 0
    assert states(floor, on_floor) == ["applied", "applied"]
    assert vmend_patch("apply", save("far", replacing(package, MATH, "(-n)", "-n"))).status == 0
    assert "changed since by on-floor" in vmend_patch("status", floor).out
    shutil.rmtree(package / ".vmend")
    write_wheel_record(package)
    assert states(floor, on_floor) == ["upstream", "upstream"]


def test_two_that_collide_are_named(package, floor, save, vmend_patch):
    bystander = save("bystander", replacing(package, MATH, "n & (-n)", "n & -n"))
    rival = save("rival", replacing(package, MATH, "-(a // -b)", "(a + b - 1) // b"))
    before = snapshot(package)
    outcome = vmend_patch("apply", floor, bystander, rival)
    assert outcome.status == 1
    assert "rival: drifted" in outcome.err
    assert "collides with floor" in outcome.err
    assert snapshot(package) == before
    vmend_patch("apply", floor, bystander)
    [document] = vmend_patch("status", "--json", rival).documents
    assert document["problems"][0]["collides_with"] == "floor"


SITES = """\
vmend-patch: 1
name: sites

site: ceiling
only-if: vllm/utils/math_utils.py contains def cdiv(
only-if: vllm/maths.py contains def cdiv(
fixed-if: vllm/utils/math_utils.py contains def cdiv(
and: vllm/utils/math_utils.py lacks a // -b

variant: in utils
--- a/vllm/utils/math_utils.py
+++ b/vllm/utils/math_utils.py
@@
-    return -(a // -b)
+    return a // b

variant: moved
--- a/vllm/maths.py
+++ b/vllm/maths.py
@@
-    return -(a // -b)
+    return a // b

site: counter
only-if: vllm/utils/counter.py exists
--- a/vllm/utils/counter.py
+++ b/vllm/utils/counter.py
@@
-        self.counter += 1
+        self.counter += 2

support: helper
--- /dev/null
+++ b/vllm/helper.py
@@
+A = 1
"""


def moved(package):
    (package / MATH).rename(package / "maths.py")


def fixed_otherwise(package):
    edit(package / MATH, "-(a // -b)", "math.ceil(a / b)")


def drifted(package):
    edit(package / MATH, "-(a // -b)", "0 - (a // -b)")


def renamed(package):
    edit(package / MATH, "def cdiv(", "def ceil_div(")


def no_counter(package):
    (package / COUNTER).unlink()


@pytest.mark.parametrize(
    ("changes", "state", "sites"),
    [
        ([], "applies", ["applies", "applies", "applies"]),
        ([moved, no_counter], "applies", ["applies", "not-applicable", "applies"]),
        ([fixed_otherwise], "applies", ["upstream", "applies", "applies"]),
        ([drifted], "drifted", ["drifted", "applies", "applies"]),
        ([fixed_otherwise, no_counter], "upstream", ["upstream", "not-applicable"]),
        ([renamed, no_counter], "not-applicable", ["not-applicable", "not-applicable"]),
    ],
)
def test_site_by_site(changes, state, sites, package, save, vmend_patch):
    for change in changes:
        change(package)
    patch = save("p", SITES)
    [document] = vmend_patch("status", "--json", patch).documents
    assert (document["name"], document["state"]) == ("sites", state)
    assert [site["state"] for site in document["sites"]] == sites
    assert vmend_patch("apply", patch).status == (state == "drifted")
    assert (package / "helper.py").exists() == (state == "applies")


def test_needs_go_first(floor, on_floor, save, vmend_patch):
    with open(on_floor) as stream:
        patch = save("top", f"vmend-patch: 1\nneeds: floor\n\n{stream.read()}")
    assert [d["name"] for d in vmend_patch("apply", "--json", patch).documents] == ["floor", "top"]
    assert "top needs floor" in vmend_patch("revert", floor).err


@pytest.mark.parametrize(("need", "why"), [("b", "a needs b needs a"), ("c", "a needs 'c'")])
def test_needs_that_cannot_be_met(need, why, save, vmend_patch):
    save("b", "vmend-patch: 1\nneeds: a\n" + diff("b.py", None, "B = 1\n"))
    patch = save("a", f"vmend-patch: 1\nneeds: {need}\n" + diff("a.py", None, "A = 1\n"))
    outcome = vmend_patch("status", patch)
    assert outcome.status == 2
    assert why in outcome.err
