"""The hosts are as separate as the other tests assume."""

from support.running import ROOT


def test_cluster_sees_neither_the_laptops_files_nor_tuneyard(team):
    team.laptop.run("touch", "/tmp/work/mine", "/tmp/home/mine")
    for host in team.cluster:
        for path in ("/tmp/work/mine", "/tmp/home/mine", team.laptop.work, ROOT / "tuneyard"):
            host.run("test", "-e", path, expect=1)
        assert "No module named" in host.run("python", "-c", "import tuneyard", expect=1).stderr


def test_no_host_has_a_route_out(team):
    for host in [*team.cluster, team.service, team.laptop]:
        (route,) = host.run("ip", "route").stdout.splitlines()
        assert route.startswith("10.77.0.0/24 ")
