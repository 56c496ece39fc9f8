import logging

import pytest
from vllm.config import LoggingConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.logger import configure_logging_if_needed
from vllm.utils.argparse_utils import FlexibleArgumentParser

from support.bare_scheduler import model_path


@pytest.fixture(scope="session")
def configure():
    """The config that `vllm serve` builds from these flags."""
    parser = make_arg_parser(FlexibleArgumentParser())

    def configure(*flags):
        args = parser.parse_args(["--model", model_path(), "--skip-tokenizer-init", *flags])
        return AsyncEngineArgs.from_cli_args(args).create_engine_config()

    return configure


@pytest.fixture
def vllm_log(caplog, monkeypatch):
    # The first engine of a process would otherwise do this, and so stop the propagation.
    configure_logging_if_needed(LoggingConfig())
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog
