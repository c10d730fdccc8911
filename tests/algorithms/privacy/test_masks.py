"""The maths of secure aggregation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from decentralized.algorithms.flat import Segment
from decentralized.algorithms.privacy.masks import Field, Masks, add_up, pack
from decentralized.algorithms.subspace import Subspace
from decentralized.errors import WireError


def hidden(terms, fields, round=1):
    masks = {3 * at: Masks(3 * at) for at in range(len(terms))}
    group = {node: each.key for node, each in masks.items()}
    pairs = zip(masks.values(), terms, strict=True)
    return [pack(each.hide(term, group, round, b"label"), fields) for each, term in pairs]


@given(st.integers(3, 6), st.lists(st.tuples(st.integers(0, 20), st.integers(1, 64)), min_size=1, max_size=3))
def test_masks_cancel_in_the_sum_of_the_group(nodes, shapes):
    fields = [Field(*shape) for shape in shapes]
    terms = np.random.default_rng(nodes).integers(2**64, size=(nodes, sum(n for n, _ in shapes)), dtype="u8")
    bits = [field.bits for field in fields for _ in range(field.length)]
    expected = [sum(map(int, column)) % 2**width for column, width in zip(terms.T, bits, strict=True)]
    assert np.concatenate(add_up(hidden(terms, fields), fields)).tolist() == expected


@pytest.mark.parametrize("some", [[0], [3], [0, 1], [0, 1, 2], [1, 2, 3]], ids=str)
def test_any_smaller_sum_is_uniform(some):
    fields = [Field(20_000, 5)]
    packed = hidden(np.zeros((4, 20_000), np.uint64), fields)
    (total,) = add_up([packed[at] for at in some], fields)
    assert chisquare(np.bincount(total.astype(int), minlength=32)).pvalue > 1e-9


def test_no_pad_is_used_twice():
    masks, zeros = Masks(0), np.zeros(8, np.uint64)
    group = {0: masks.key, 1: Masks(1).key, 2: Masks(2).key}
    assert not np.any(masks.hide(zeros, group, 1, b"") == masks.hide(zeros, group, 2, b""))
    with pytest.raises(AssertionError):
        masks.hide(zeros, group, 2, b"")


def test_bad_keys_and_lengths_are_refused():
    assert [Masks(0).accepts(key) for key in (Masks(1).key, bytes(32), b"short", None)] == [1, 0, 0, 0]
    with pytest.raises(WireError):
        add_up([b"\0", b""], [Field(8, 1)])


def projected(subspace, vector):
    subspace.add(subspace.compress(vector), result := torch.zeros_like(vector), 1.0)
    return result


@given(st.integers(7, 12), st.integers(7, 12), st.integers(1, 3))
def test_a_subspace_projects_orthogonally(rows, columns, rank):
    vector = torch.randn(rows * columns + 3, generator=torch.Generator().manual_seed(rows)).double()
    subspace = Subspace([Segment("w", (rows, columns)), Segment("b", (3,))], rank, vector)
    subspace.turn(None, b"seed")
    left, right = (torch.eye(basis.shape[1]) - basis.pinverse() @ basis for basis in subspace.bases[0])
    missed = torch.cat([(left @ vector[:-3].view(rows, columns) @ right).view(-1), torch.zeros(3)])
    torch.testing.assert_close(projected(subspace, vector), vector - missed)
    assert subspace.runs.sum() == rank * (rows + columns) + 3


@pytest.mark.parametrize("shape", [(60, 100), (1, 60, 10, 10), (6000,)], ids=str)
def test_a_subspace_finds_a_steady_change_of_low_rank(shape):
    random, rows = torch.Generator().manual_seed(0), 75 if len(shape) == 1 else 60
    vector = (torch.randn(rows, 2, generator=random) @ torch.randn(2, 6000 // rows, generator=random)).view(
        -1
    )
    assert Subspace.highest_rank([Segment("w", shape)], 400) == 2
    subspace = Subspace([Segment("w", shape)], 2, vector)
    subspace.turn(None, b"seed")
    assert projected(subspace, vector).norm() < 0.5 * vector.norm()
    subspace.turn(subspace.compress(vector), b"next")
    assert (projected(subspace, vector) - vector).norm() < 0.01 * vector.norm()
