"""The `kvtide` command."""

import argparse
import logging

from kvtide import __version__
from kvtide.vllm._diagnosis import diagnose


def main() -> int:
    parser = argparse.ArgumentParser(prog="kvtide", description="A KV-cache backend for vLLM.")
    parser.add_argument("--version", action="version", version=f"kvtide {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "check that vLLM can serve with kvtide here, and say what to do if not"
    commands.add_parser("doctor", help=summary, description=summary).set_defaults(run=_doctor)
    status: int = parser.parse_args().run()
    return status


def _doctor() -> int:
    # What vLLM logs as it is imported would bury the report.
    logging.disable(logging.WARNING)
    num_problems = 0
    for finding in diagnose():
        print(f"{'FAIL' if finding.remedy else 'ok':<6}{finding.subject:<9}{finding.detail}")
        if finding.remedy:
            print(f"{'':<15}{finding.remedy}")
            num_problems += 1
    print("\nNot ready." if num_problems else "\nReady: vllm serve MODEL --kv-cache-backend kvtide")
    return 1 if num_problems else 0
