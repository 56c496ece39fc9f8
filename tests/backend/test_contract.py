"""The installed vLLM against what each feature relies on, with a test for each feature."""

import pytest

from kvtide.vllm import _compat
from kvtide.vllm._compat.checks import Snapshot
from kvtide.vllm._compat.features import FEATURES


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.title)
def test_the_installed_vllm_can_run(feature):
    assert [mismatch.text for mismatch in _compat.mismatches(feature)] == []


def test_the_snapshot_has_been_recorded_since_the_features_last_changed():
    release = _compat.release_of(_compat.installed_version())
    assert Snapshot.load(release) == Snapshot.take(_compat.installed_source(), FEATURES)


def test_no_listed_name_is_absent_from_every_release():
    """A misspelt name would be recorded as absent, and then never be missed."""
    absent = [set(Snapshot.load(release).absent) for release in _compat.RELEASES]
    assert set.intersection(*absent) == set()


def test_every_module_that_imports_vllm_belongs_to_a_feature():
    adapter = _compat.SNAPSHOTS.parent.parent
    listed = {file for feature in FEATURES for file in feature.files()}
    # The CPU platform and `kvtide doctor` serve no request of a GPU's, and fail loudly.
    unchecked = {*adapter.glob("_cpu/*.py"), *adapter.glob("_compat/*.py")}
    unchecked.add(adapter / "_diagnosis.py")
    # What `_install` imports are the owners of its hooks, which each feature lists by name.
    unchecked.add(adapter / "_install.py")
    importers = {file for file in adapter.rglob("*.py") if "from vllm" in file.read_text()}
    assert importers - listed - unchecked == set()
