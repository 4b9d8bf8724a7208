import pytest

from benchmarks import audit


@pytest.mark.services
@pytest.mark.timeout(900)
@pytest.mark.long
def test_nine_in_ten_flawed_graders_are_caught_and_one_in_twenty_sound_ones_accused_at_most(tmp_path):
    missed, accused = zip(*(audit.measure(corpus, 0, tmp_path) for corpus in audit.CORPORA), strict=True)
    flawed, sound = (sum(map(len, each)) for each in zip(*audit.CORPORA.values(), strict=True))
    assert sum(map(len, missed)) <= 0.1 * flawed, missed
    assert sum(map(len, accused)) <= 0.05 * sound, accused
