import pytest

from vmend.errors import UsageError
from vmend.rehearsal.cards import choose_card


@pytest.mark.parametrize(
    ("wanted", "capability"),
    [
        ("h100", "sm90"),
        ("NVIDIA H100 80GB HBM3", "sm90"),
        ("sm_90", "sm90"),
        ("9.0", "sm90"),
        ("4090", "sm89"),
        ("RTX 5090", "sm120"),
        ("dgx-spark", "sm121"),
    ],
)
def test_a_card_has_many_names(wanted, capability):
    assert choose_card(wanted).capability == capability


def test_an_unknown_card_is_refused_with_the_choices():
    with pytest.raises(UsageError, match=r"'mi300'.*b200.*sm100"):
        choose_card("mi300")


@pytest.mark.parametrize(
    ("answer", "card"),
    [
        ("NVIDIA L4, 8.9, 23034", ("NVIDIA L4", "sm89", 23034 << 20, "local")),
        ("NVIDIA GB10, 12.1, [N/A]", ("NVIDIA GB10", "sm121", 120 << 30, "local")),
        ("No devices were found", ("NVIDIA H100 80GB HBM3", "sm90", 80 << 30, "default")),
    ],
)
def test_the_default_is_the_local_card(tmp_path, monkeypatch, answer, card):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    found = choose_card(None)
    assert (found.name, found.capability, found.memory, found.source) == card
