import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decentralized.algorithms.sharing.masked import Layers, active_counts


def floats(*values):
    return np.array(values, np.float32)


def test_density_goes_with_the_sum_of_the_sides_and_small_tensors_stay_whole():
    # 1,110 weights, of which 310 stay. The vectors take their 110, and c = 200 / (100 + 25) = 1.6.
    assert active_counts([(10, 90), (10,), (5, 20), (100,)], 1 - 310 / 1110) == [160, 10, 40, 100]
    assert active_counts([(10, 90), (10,)], 0) == [900, 10]
    assert active_counts([(100,)], 0.8) == [20]


@given(st.lists(st.lists(st.integers(0, 30), max_size=4).map(tuple), max_size=8), st.floats(0, 0.999))
def test_the_counts_give_the_sparsity_and_leave_no_tensor_empty(shapes, sparsity):
    sizes, counts = [math.prod(shape) for shape in shapes], active_counts(shapes, sparsity)
    assert all(min(1, size) <= count <= size for count, size in zip(counts, sizes, strict=True))
    assert abs(sum(counts) - (1 - sparsity) * sum(sizes)) <= len(shapes)


def test_pruning_keeps_the_strongest_and_the_norm_and_changes_nothing_a_second_time():
    layers, x = Layers([(2, 2)], 0.5, seed=0), floats(3, -6, 4, 8)
    layers.prune(x)
    assert x == pytest.approx(floats(0, -6, 0, 8) * math.sqrt(125) / 10)
    again = x.copy()
    layers.prune(again)
    assert again.tobytes() == x.tobytes()


def test_a_layer_of_zeros_gets_a_scattered_mask_that_all_nodes_share():
    first, second = (Layers([(20, 50)], 0.8, seed=1).strongest(np.zeros(1000, np.float32)) for _ in range(2))
    assert np.array_equal(first, second) and first.sum() == 200
    assert first.reshape(20, 50).any(axis=1).all()


def test_the_weakest_give_way_to_the_steepest_within_each_tensor():
    mask = floats(1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1)
    x = floats(5, -1, 2, -7, 0, 0, 0, 0, 0, 0, 0, 0, 30, 40, -10, 20)
    gradient = floats(99, 99, 99, 99, 1, -4, 2, 3, 0.4, 0.1, 0.2, -0.3, 99, 99, 99, 99)
    Layers([(2, 4), (4, 2)], 0.5, seed=0).rewire(mask, x, gradient, share=0.5)
    assert mask.tolist() == [1, 0, 0, 1, 0, 1, 0, 1, 1, 0, 0, 1, 1, 1, 0, 0]


def test_a_weight_that_has_just_grown_does_not_give_way_to_one_that_nobody_holds():
    mask = floats(0, 0, 1, 0, 1, 1)
    Layers([(2, 3)], 0.5, seed=0).agree(mask, floats(0, 2, 0, 0, 0, 3))
    assert mask.tolist() == [0, 1, 1, 0, 0, 1]


def test_nothing_is_dropped_for_a_weight_with_no_gradient():
    mask, layers = floats(1, 1, 1, 0, 0, 0), Layers([(2, 3)], 0.5, seed=0)
    layers.rewire(mask, floats(3, 1, 2, 0, 0, 0), floats(1, 1, 1, 0, 5, 0), share=1)
    assert mask.tolist() == [1, 0, 1, 0, 1, 0]
