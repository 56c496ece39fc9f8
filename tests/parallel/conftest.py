import os

# These are slow, and torch's rendezvous between hosts listens on every interface. So they run only
# under run.sh.
collect_ignore_glob = [] if os.environ.get("KVTIDE_TEST_OWN_NETWORK") else ["test_*.py"]
