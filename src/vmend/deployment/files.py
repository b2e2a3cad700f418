"""Reading the small text files that describe a deployment."""

from pathlib import Path
from typing import Any

from vmend.errors import InputError

MAX_BYTES = 16 << 20


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from None


def read_yaml(path: Path, loader: Any = None) -> Any:
    import yaml  # noqa: PLC0415 (slow, and most checks read no YAML)

    try:
        return yaml.load(read_text(path), loader or yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path} is not valid YAML: {error.problem}{line}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None
