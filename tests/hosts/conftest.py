import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hosts.network import booted_hosts
from hosts.team import Team, environment


@pytest.fixture(scope="session")
def started_team(request):
    missing = [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]
    if missing or os.geteuid() != 0:
        pytest.exit(
            "These tests make network namespaces, so they need Linux, root, iproute2 and "
            f"util-linux. Missing here: {', '.join(missing) or 'root'}.",
            returncode=1,
        )
    # Each host covers /tmp with its own disk, and so cannot see the others' in there.
    folder = Path(tempfile.mkdtemp(prefix="tuneyard-hosts-", dir="/tmp"))
    print(f"The hosts' files and logs are in {folder}. It is kept if a test fails.")
    with booted_hosts(folder, environment(), with_checkout=("laptop", "service")) as hosts:
        team = Team(hosts)
        team.start()
        yield team
        failed = request.session.testsfailed or request.session.exitstatus  # As after Ctrl-C.
        if failed:
            team.ask("save_bucket")
    if not failed:
        shutil.rmtree(folder)


@pytest.fixture
def team(started_team):
    """Five hosts, with an idle cluster and an empty working folder on the laptop."""
    print(f"Logs: {started_team.head.disk.parent}")
    started_team.reset()
    return started_team
