"""The registry of finding codes: one class for each, in one module for each topic."""

from vmend.report.codes.deployments import *  # noqa: F403
from vmend.report.codes.engine import *  # noqa: F403
from vmend.report.codes.files import *  # noqa: F403
from vmend.report.codes.memory import *  # noqa: F403
from vmend.report.codes.serving import *  # noqa: F403
from vmend.report.codes.settings import *  # noqa: F403
from vmend.report.codes.tensors import *  # noqa: F403
from vmend.report.codes.values import *  # noqa: F403
