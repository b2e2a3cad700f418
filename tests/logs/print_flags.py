"""Run in vLLM's interpreter: for each line of flags, print the line that `vllm serve` would log."""

import importlib
import json
import pkgutil
import sys

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

vllm.platforms.current_platform = CpuPlatform()  # the parser's defaults need some platform


def find(name, *modules):
    for module in modules:
        try:
            return pkgutil.resolve_name(f"vllm.{module}:{name}")
        except (ImportError, AttributeError):
            continue
    raise LookupError(name)


make_parser = find("make_arg_parser", "entrypoints.common.cli_args", "entrypoints.openai.cli_args")
given = find(
    "get_non_default_args", "entrypoints.serve.utils.api_utils", "entrypoints.common.startup"
)
parser = make_parser(importlib.import_module("vllm.utils.argparse_utils").FlexibleArgumentParser())
for line in sys.stdin:
    try:
        answer = str(given(parser.parse_args(json.loads(line))))
    except SystemExit:
        answer = "rejected"
    print(f"non-default args: {answer}", flush=True)
