import pytest

from streampca.stats.statistic import Statistic


def test_an_incomplete_statistic_is_told_what_it_lacks():
    with pytest.raises(TypeError, match="deserialize_state"):
        type("Incomplete", (Statistic,), {})()
