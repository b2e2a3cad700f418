"""Models and donors that are on the Hub, through the command line and a Hub on loopback."""

import json

import mock_hub
import pytest
from checkpoints import copy_checkpoint, read_tensors
from mock_hub import COMMIT, REPO
from repairs import DONOR, HEADLESS, MTP, assert_sound, read_json
from repairs import vmend as run_vmend

from vmend.checkpoint import open_checkpoint

SHARDED = "qwen35-modelopt0.49-nvfp4-sharded"


class Downloadable(mock_hub.Handler):
    """huggingface_hub asks for a file's identity before it downloads it."""

    def do_HEAD(self):
        file = self.server.folder.joinpath(*self.path.split("/")[5:])
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{file.name.encode().hex()}"')
        self.send_header("Content-Length", file.stat().st_size)
        self.end_headers()


@pytest.fixture
def run(tmp_path):
    def run(hub, *words):
        hub.RequestHandlerClass = Downloadable
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "PATH": str(tmp_path)}
        env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub")}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        return run_vmend(*words, "-o", tmp_path / "out", "--json", env=env)

    return run


def head_of(folder):
    return {name: t for name, t in read_tensors(folder).items() if name.startswith("mtp.")}


def ranges(hub, file):
    asked = (headers["Range"] for path, headers in hub.requests if path.endswith(f"/{file}"))
    spans = (each.removeprefix("bytes=").split("-") for each in asked)
    return [range(int(first), int(last) + 1) for first, last in spans]


@pytest.mark.parametrize(("command", "donor"), [("graft", SHARDED), ("fix", DONOR)])
def test_only_the_head_of_a_donor_is_fetched(run, corpus, tmp_path, command, donor):
    with mock_hub.serving(corpus / donor) as hub:
        done = run(hub, command, corpus / HEADLESS, "--head-from", REPO)

    assert json.loads(done.stdout)["status"] == "written", done.stderr
    out = tmp_path / "out"
    assert read_tensors(out) == read_tensors(corpus / HEADLESS) | head_of(corpus / donor)
    assert read_json(out / "vmend-repair.json")["request"]["head_from"]["revision"] == COMMIT
    assert not [*tmp_path.glob("hf/hub/*")]
    for name, tensor in open_checkpoint(str(corpus / donor)).tensors.items():
        # The read of a header may reach a little way into the data.
        fetched = [each for each in ranges(hub, tensor.file) if each.start > 8]
        touched = any(each.start < tensor.end and tensor.start < each.stop for each in fetched)
        assert not touched or name.startswith("mtp."), name


def test_a_donor_that_fails_midway_leaves_nothing(run, corpus, tmp_path):
    donor = copy_checkpoint(corpus / DONOR, tmp_path / "donor")
    start = min(t.start for t in open_checkpoint(str(donor)).head.tensors.values())

    class Vanishing(list):
        def append(self, request):
            if request[1].get("Range", "").startswith(f"bytes={start}-"):
                (donor / "model.safetensors").unlink()

    with mock_hub.serving(donor) as hub:
        hub.requests = Vanishing()
        done = run(hub, "graft", corpus / HEADLESS, "--head-from", REPO)
    assert (done.returncode, done.stdout, REPO in done.stderr) == (2, "", True)
    assert not [*tmp_path.glob("*out*")]


def test_a_model_is_planned_from_its_headers_and_then_downloaded(run, corpus, tmp_path):
    model = corpus / "head-under-wrong-key"
    with mock_hub.serving(model) as hub:
        plan = json.loads(run(hub, "fix", REPO, *MTP, "--dry-run").stdout)
        assert not [*tmp_path.glob("hf/hub/*")]
        done, again = (json.loads(run(hub, "fix", REPO, *MTP).stdout) for _ in range(2))

    assert [each["status"] for each in (plan, done, again)] == ["planned", "written", "exists"]
    assert plan["diff"] == done["diff"] != ""
    assert not [finding for finding in done["findings"] if finding["severity"] == "error"]
    assert_sound(tmp_path / "out")
    assert read_tensors(tmp_path / "out") == read_tensors(model)
