"""Reports what a vLLM changes for each of kvtide's features. `make compat` runs this.

    python -m kvtide.vllm._compat WHEEL
    python -m kvtide.vllm._compat --record WHEEL

The second form makes the wheel's release a supported one, by writing its snapshot. Run it for each
supported release after a change to `features`.
"""

import argparse
import importlib.util
import sys
import zipfile
from importlib import metadata
from pathlib import Path

from kvtide.vllm._compat import RELEASES, checks, nearest_release, release_of
from kvtide.vllm._compat.checks import Snapshot
from kvtide.vllm._compat.features import FEATURES
from kvtide.vllm._compat.source import Source


def main() -> int:
    parser = argparse.ArgumentParser(description="Report what a vLLM changes for kvtide.")
    parser.add_argument("wheel", nargs="?", type=Path, help="by default, the installed vLLM")
    parser.add_argument("--record", action="store_true", help="write this release's snapshot")
    arguments = parser.parse_args()
    try:
        version, vllm = _open_wheel(arguments.wheel) if arguments.wheel else _open_installed()
        return (_record if arguments.record else _report)(version, vllm)
    except (OSError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        parser.error(f"cannot read {str(arguments.wheel or 'vLLM')!r}: {error}")


def _open_wheel(wheel: Path) -> tuple[str, Source]:
    root = zipfile.Path(wheel)
    for folder in root.iterdir():
        if folder.name.startswith("vllm-") and folder.name.endswith(".dist-info"):
            return metadata.PathDistribution(folder).version, Source(root / "vllm")
    raise ValueError("it is not a wheel of vLLM")


def _open_installed() -> tuple[str, Source]:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise ValueError("it is not installed")
    return metadata.version("vllm"), Source(Path(spec.origin).parent)


def _record(version: str, vllm: Source) -> int:
    if (release := release_of(version)) is None:
        raise ValueError(f"{version!r} is not the version of a release")
    snapshot = Snapshot.take(vllm, FEATURES)
    # A release can fail even against its own snapshot, by lacking what a feature imports or uses.
    print(f"vLLM {version!r}, compared with what each feature needs:\n")
    if _print_differences(vllm, snapshot):
        print("\nNothing was recorded, since kvtide would refuse these features on this release.")
        return 1
    snapshot.save(release)
    return 0


def _report(version: str, vllm: Source) -> int:
    release = release_of(version)
    if release not in RELEASES:
        release = nearest_release(vllm)
    print(f"vLLM {version!r}, compared with the supported release {release}:\n")
    return int(_print_differences(vllm, Snapshot.load(release)))


def _print_differences(vllm: Source, expected: Snapshot) -> bool:
    """Prints a line for each feature, and returns whether any differs."""
    has_differed = False
    for feature in FEATURES:
        found = list(checks.in_source(vllm, feature, expected))
        print(f"{'DIFFERS' if found else 'same':<9}{feature.title}")
        for mismatch in found:
            print(f"{'':<11}{mismatch.text}")
        has_differed |= bool(found)
    return has_differed


if __name__ == "__main__":
    sys.exit(main())
