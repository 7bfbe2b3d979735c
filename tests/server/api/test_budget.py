"""Who may use the part of a budget that is kept for small claims."""

from tokometer.api.budget import Budget, Claim

KIB, MIB = 1 << 10, 1 << 20


def admits(budget, size, began_small):
    claim = Claim(budget)
    claim.began_small = began_small
    if fits := claim.has_room(size):
        claim.add(size)
    return fits


def test_small_bodies_that_grow_may_use_the_reserve_but_cannot_drain_it():
    budget = Budget(256 * MIB, 64 * KIB, 1, lambda _: None)
    assert admits(budget, 224 * MIB, began_small=False)
    assert not admits(budget, 100 * KIB, began_small=False)
    for size in (8 * MIB, MIB, 256 * KIB):
        while admits(budget, size, began_small=True):
            pass
    assert admits(budget, 100 * KIB, began_small=True)
