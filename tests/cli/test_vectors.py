import math

import pytest
from answers import assert_moments


@pytest.mark.parametrize("marginalise", ["true", "false"])
def test_missing_mvnormal_elements_match_closed_form(write_spec, pgm, marginalise):
    spec = f"""
        data: {{rows: rows.csv}}
        plates: {{p: [a, b]}}
        nodes:
          mu: flat()
          y:
            dist: mvnormal(mu, [[1, 0.5], [0.5, 1]], over=p)
            observed: columns(p)
            marginalise: {marginalise}
    """
    pgm("run", write_spec(spec, rows="a,b\n1,3\nNA,9\nNA,NA\n"), "--out", "out", "--no-plots")
    mean, variance = (2 * 4 / 3 + 9) * 3 / 7, 3 / 7
    conditional_moments, marginal_moments = (
        ((mean + 9) / 2, math.sqrt(0.75 + variance / 4)),
        (mean, math.sqrt(1 + variance)),
    )
    assert_moments(
        "out", mu=(mean, math.sqrt(variance)), **{"y[2,a]": conditional_moments, "y[3,b]": marginal_moments}
    )


def test_sampled_lkj_and_dirichlet_matrices_match_closed_form(write_spec, pgm):
    spec = """
        plates: {p: [a, b, c]}
        nodes:
          corr: {plate: [p, p], dist: "lkj(2, over=p)", marginalise: false}
          T: {plate: [p, p], dist: "dirichlet([1, 2, 3], over=p)", marginalise: false}
          moves:
            plate: [p, p]
            dist: multinomial(4, T, over=p)
            observed: [[0, 4, 0], [1, 1, 2], [0, 0, 4]]
    """
    pgm("run", write_spec(spec), "--out", "out", "--no-plots")
    lkj_moments = 0, math.sqrt(1 / 6)
    assert_moments(
        "out", **{"corr[a,b]": lkj_moments, "corr[c,b]": lkj_moments, "T[a,b]": (0.6, math.sqrt(0.24 / 11))}
    )
