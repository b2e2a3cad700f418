"""The overlay reaches Ray's workers, on a real cluster that stays on loopback."""

import json
import os
import secrets
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import pytest
from trees import MATH, VMEND, replacing
from uv import find_uv_bin

# Pinned, because what follows was checked against this release's source.
RAY = "ray==2.61.0"
ON_LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray swaps 127.0.0.1 for the address that has a route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "CUDA_VISIBLE_DEVICES": "",
}
RAY_COMMAND = """
from ray._private.node import Node
from ray.scripts.scripts import main

# Even with the dashboard and usage statistics off, this process asks clouds for their metadata.
Node.start_api_server = lambda *args, **options: None
main()
"""
HEAD = [
    *("start", "--head", "--block", "--node-ip-address=127.0.0.1", "--include-dashboard=false"),
    *("--disable-usage-stats", "--no-monitor", "--num-cpus=2", "--object-store-memory=80000000"),
    *("--num-gpus=0", '--resources={"TPU": 0}'),  # a TPU would be looked up at a metadata server
    *("--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"),
]
DRIVER = """
import json, sys, ray

@ray.remote
class Worker:
    def answer(self):
        from vllm.utils.math_utils import cdiv
        return cdiv(7, 2)

job, own = json.loads(sys.argv[2])
ray.init(address=sys.argv[1], runtime_env=job, _node_ip_address="127.0.0.1", log_to_driver=False)
workers = [Worker.options(runtime_env=each).remote() for each in own]
print(json.dumps(ray.get([worker.answer.remote() for worker in workers], timeout=240)))
"""


@pytest.fixture(scope="module")
def ray_folder(engine, tmp_path_factory):
    """Ray, beside the engine and not in it. vLLM's own requirements cover all of Ray's but one."""
    folder = tmp_path_factory.mktemp("ray")
    install = [find_uv_bin(), "pip", "install", "-q", "--no-deps", "--target", folder]
    subprocess.run([*install, "-p", engine("0.24.0").python, RAY, "msgpack<2"], check=True)
    return folder


@pytest.fixture
def patch(engine, save):
    return save("floor", replacing(engine("0.24.0").package, MATH, "-(a // -b)", "a // b"))


@pytest.fixture
def cluster(engine, ray_folder):
    """Starts a node through `launcher`. Yields `ask`, which tries one worker a runtime_env."""
    python = engine("0.24.0").python
    env = {**os.environ, **ON_LOOPBACK, "PYTHONPATH": str(ray_folder), "PYTHONUNBUFFERED": "1"}
    env.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())  # for this cluster alone

    @contextmanager
    def start(*launcher):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def ask(*runtime_envs, job=None):
            driver = [python, "-c", DRIVER, f"127.0.0.1:{port}", json.dumps([job, runtime_envs])]
            result = subprocess.run(driver, env=env, capture_output=True, text=True, timeout=300)
            assert result.returncode == 0, result.stderr
            return json.loads(result.stdout.splitlines()[-1])

        # Not under tmp_path, which is too long for the name of a socket.
        with tempfile.TemporaryDirectory() as folder:
            env["RAY_TMPDIR"] = folder
            command = [*launcher, python, "-c", RAY_COMMAND, *HEAD, f"--port={port}"]
            with running(command, env, until="Ray runtime started"):
                yield ask

    return start


@contextmanager
def running(command, env, until):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as child:
        try:
            log = ""
            while until not in log:
                log += (line := child.stdout.readline())
                assert line, log
            yield
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def test_a_node_started_through_vmend_run(cluster, patch):
    with cluster(*VMEND, "run", "--patch", patch, "--") as ask:
        assert ask(None) == [3]


def test_a_stock_node_with_the_overlay_in_runtime_env(cluster, patch, ray_folder, tmp_path):
    subprocess.run([*VMEND, "patch", "export", patch, "-o", tmp_path / "overlay"], check=True)
    overlaid = {"env_vars": {"PYTHONPATH": f"{tmp_path / 'overlay'}:{ray_folder}"}}
    stock = {"env_vars": {"PYTHONPATH": str(ray_folder)}}
    with cluster() as ask:
        assert ask(None, stock, job=overlaid) == [3, 4]
