import pytest

from tuneyard.decisions.shares import TURN, Claim, shares

CLUSTER = {"CPU": 32, "GPU": 8}
CARD, CORE, HALF, ALL = {"CPU": 1, "GPU": 1}, {"CPU": 1}, {"GPU": 0.5}, {"CPU": 1, "GPU": 8}


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ([(CARD, 99)], [8]),
        ([(CARD, 99), (CARD, 99)], [4, 4]),
        ([(CARD, 99), (CARD, 99), (CARD, 99)], [3, 3, 2]),
        ([(CARD, 1), (CARD, 99)], [1, 7]),
        ([(CARD, 99), (HALF, 99)], [4, 8]),
        ([(CARD, 99), (CORE, 99)], [7, 25]),
        ([({"TPU": 1}, 99), (CARD, 99)], [1, 8]),
    ],
)
def test_searches_get_equal_shares_of_what_they_need_most(asked, given):
    claims = [Claim(search=str(n), need=need, wants=wants) for n, (need, wants) in enumerate(asked)]
    assert [*shares(CLUSTER, claims).values()] == given


@pytest.mark.parametrize("need", [CARD, ALL])
def test_searches_that_cannot_run_together_take_turns(need):
    def chosen(seconds):
        running = Claim(search="running", need=need, wants=9, trials=1, since=0, at=seconds)
        waiting = [Claim(search=str(at), need=ALL, wants=9, since=at, at=seconds) for at in (2, 1)]
        return [name for name, count in shares(CLUSTER, [running, *waiting]).items() if count]

    assert chosen(TURN - 1) == ["running"] and chosen(TURN) == ["1"]


def test_search_gives_up_more_than_its_share_while_another_cannot_use_its_own():
    def given(waited, held):
        small = Claim(search="small", need=CARD, wants=99, trials=held, since=0, at=99)
        large = Claim(search="large", need={"GPU": 4}, wants=99, since=99 - waited, at=99)
        return shares(CLUSTER, [small, large])["small"]

    assert [given(1, 4), given(20, 8), given(20, 4), given(20, 3)] == [4, 4, 3, 2]
