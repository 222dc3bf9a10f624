"""The short form of the campaign that `./dev corpus` runs in full."""

import pytest
from campaign.trials import LAYERS, Tally, run, try_layer_seed


def test_the_campaign_has_no_complaint():
    tally = run(150)
    assert [(what, title) for what, title, _ in tally.complaints] == []
    assert tally.undecided <= tally.cases / 100
    for kind, verdict in (("honest", "rounding"), ("lossy", "lossy"), ("faulty", "wrong")):
        assert tally.counts[kind, verdict] >= 10


def test_the_campaign_of_whole_operations_has_no_complaint():
    tally = run(180, of_layers=True)
    assert [(what, title) for what, title, _ in tally.complaints] == []
    assert tally.undecided <= tally.cases / 100
    for name in LAYERS:
        assert tally.counts[f"{name}, faulty", "wrong"] >= 5


@pytest.mark.parametrize("seed", [11009, 14163, 19090, 23171, 100157, 102039])
def test_layers_where_one_choice_can_stand_in_for_another(seed):
    tally = Tally()
    try_layer_seed(seed, tally)
    assert (tally.cases, tally.complaints) == (2, [])
