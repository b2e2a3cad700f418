"""Write knowledge/additions.json, and confirm the release of each change in knowledge/releases.py.

    python scripts/release_table.py [FOLDER]

FOLDER holds RELEASE/vllm for the releases that are at hand. The others' wheels are fetched.
"""

import json
import sys
import tempfile
from pathlib import Path

from replay_releases import sources_of

from vmend.knowledge.additions import TABLE
from vmend.knowledge.releases import SUPPORTED

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from release_sources import MARKERS, has_change, names_in

RELEASES = sorted({*SUPPORTED, "0.25.0"})


def main() -> None:
    names, changes = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for release in RELEASES:
            at_hand = Path(*sys.argv[1:2], release)
            source = str(at_hand) if at_hand.is_dir() else release
            files = sources_of(source, Path(scratch), sys.executable)
            names[release] = names_in(files)
            changes[release] = {change for change in MARKERS if has_change(files, change)}
    table: dict[str, dict[str, list[str]]] = {}
    for kind, newest in names[RELEASES[-1]].items():
        by_release = table.setdefault(kind, {})
        for name in sorted(newest - names[RELEASES[0]][kind]):
            last_without = max(at for at, r in enumerate(RELEASES) if name not in names[r][kind])
            by_release.setdefault(RELEASES[last_without + 1], []).append(name)
    TABLE.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")
    wrong = [
        f"{release} {'lacks' if change.is_in(release) else 'has'} {change}"
        for release in RELEASES
        for change in MARKERS
        if change.is_in(release) != (change in changes[release])
    ]
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()
