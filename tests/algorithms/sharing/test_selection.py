import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decentralized.algorithms.selection import count, drawn, largest


def by_sorting(scores, k):
    return np.sort(np.argsort(-np.abs(scores), kind="stable")[:k])


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=40), st.floats(0, 1))
def test_ties_go_to_the_lower_index(numbers, alpha):
    scores, k = np.array(numbers, np.float32), count(alpha, len(numbers))
    assert np.array_equal(largest(scores, k), by_sorting(scores, k))


@pytest.mark.parametrize("alpha", [1e-4, 0.1, 0.99])
@pytest.mark.parametrize("kind", ["normal", "zeros", "few levels", "periodic", "sorted"])
def test_the_sampled_threshold_changes_nothing(kind, alpha):
    normal = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    scores = {
        "normal": normal,
        "zeros": 0 * normal,
        "few levels": normal.round(),
        "periodic": normal * np.where(np.arange(len(normal)) % 29, 1, 100).astype(np.float32),
        "sorted": np.sort(normal),
    }[kind]
    k = count(alpha, len(scores))
    assert np.array_equal(largest(scores, k), by_sorting(scores, k))


def test_a_drawn_subset_gives_every_coordinate_the_same_chance():
    subsets = [drawn(seed, 3, 10) for seed in range(3000)]
    assert all(len(subset) == 3 and (np.diff(subset) > 0).all() for subset in subsets)
    assert np.allclose(np.bincount(np.concatenate(subsets), minlength=10) / 3000, 0.3, atol=0.03)


def test_a_sample_that_misses_the_large_scores_changes_nothing():
    scores = np.random.default_rng(0).uniform(1, 2, 100_000).astype(np.float32)
    scores[::29] /= 10  # the sample's stride, so far too many scores pass its threshold
    assert np.array_equal(largest(scores, 1000), by_sorting(scores, 1000))


def test_scores_may_be_strided_or_of_another_type():
    scores = np.random.default_rng(0).permutation(60_000).astype(np.float64)[::2]
    assert np.array_equal(largest(scores, 50), by_sorting(scores, 50))


def test_a_score_that_is_no_number_is_never_chosen():
    chosen = largest(np.array([1, np.nan, 2, 9, 3, np.nan, 8, 7, 0, 0], np.float32), 4).tolist()
    assert chosen == sorted(set(chosen)) and {3, 6} <= set(chosen) and not {1, 5} & set(chosen)
