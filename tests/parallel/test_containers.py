"""Engines that have only the ledger's folder in common, as containers do."""

import subprocess
import sys

from kvtide._native import Account, list_engines
from support.elastic_server import eventually

ENGINE = """
import sys
from kvtide._native import Account
account = Account("gpu", "default", "chat", 16)
print(account.charge(12), flush=True)
sys.stdin.read()
"""


def test_a_container_shares_the_budget_until_it_is_killed(ledger, tmp_path):
    host = Account("gpu", "default", "chat", 16)
    (inside := tmp_path / "container" / "ledger").mkdir(parents=True)
    script = 'mount --bind "$1" "$2" && KVTIDE_LEDGER_DIR="$2" exec "$3" -c "$4"'
    command = ["unshare", "--map-root-user", "--mount", "--pid", "--kill-child", "sh", "-c", script]
    command += ["sh", ledger, inside, sys.executable, ENGINE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as container:
        assert container.stdout.readline() == b"True\n"
        assert ("chat-2", 1) in [(it["name"], it["pid"]) for it in list_engines()[0]]
        assert not host.charge(5)
        container.kill()
        eventually(lambda: host.charge(16))
