"""An environment with an official vLLM in it, which a test may change without harm to others."""

import subprocess
from contextlib import contextmanager


def linked_environment(vllm, folder):
    """Returns its interpreter and its site-packages. vLLM's files are links to the real ones."""
    subprocess.run([vllm.python, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "rest.pth").write_text(
        f"import site; site.addsitedir({str(vllm.package.parent)!r})"
    )
    subprocess.run(["cp", "-rs", vllm.package, packages], check=True)
    return folder / "bin" / "python", packages


@contextmanager
def changed(path, edit=lambda content: content + b"\n"):
    """The file is replaced, or created, and then put back."""
    aside = path.parents[1] / f"{path.name}.aside"
    exists = path.exists()
    content = path.read_bytes() if exists else b""
    if exists:
        path.rename(aside)
    path.write_bytes(edit(content))
    try:
        yield
    finally:
        aside.replace(path) if exists else path.unlink()
