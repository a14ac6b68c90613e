import pytest
from scipy import stats

from analysis.student_t import compute_critical_value


@pytest.mark.parametrize("degrees_of_freedom", [*range(1, 12), 30, 999])
def test_critical_value_matches_scipy(degrees_of_freedom):
    assert compute_critical_value(degrees_of_freedom) == pytest.approx(
        stats.t.ppf(0.975, degrees_of_freedom), rel=1e-10
    )
