"""The short form of the campaign that `./dev corpus` runs in full."""

from campaign.trials import run


def test_the_campaign_has_no_complaint():
    tally = run(150)
    assert [(what, title) for what, title, _ in tally.complaints] == []
    assert tally.undecided <= tally.cases / 100
    for kind, verdict in (("honest", "rounding"), ("lossy", "lossy"), ("faulty", "wrong")):
        assert tally.counts[kind, verdict] >= 10
