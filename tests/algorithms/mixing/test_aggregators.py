"""The rules of `broadcast`, against their formulas."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from decentralized import Context, Heard, View
from decentralized.algorithms.mixing import REGISTRY
from decentralized.algorithms.mixing.measures import survey

SHAPES = given(st.integers(1, 9), st.sampled_from([1, 7, 512, 1100]), st.integers(0, 99))
QUICK = settings(max_examples=15, deadline=None, derandomize=True)


def heard_of(sums, total, round=1, notes=None):
    updates = [View(row[::2].clone(), torch.arange(len(row))[::2]) for row in sums]
    notes = torch.zeros(len(sums), 4) if notes is None else notes
    return Heard(list(range(len(sums))), updates, sums, total, notes, round)


def drawn(nodes, length, seed):
    generator = torch.Generator().manual_seed(seed)
    sums = torch.randn(nodes + 1, length, generator=generator)
    sums *= torch.rand(sums.shape, generator=generator) < 0.7
    return heard_of(sums[1:], sums[0])


def rule(name, **keys):
    chosen = REGISTRY.parse(keys, {"rule": name})
    return chosen.part(chosen, Context(0, (), 0, []), torch.zeros(1))


def step(aggregator, heard):
    return aggregator.combine(heard, aggregator.trust(heard)).numpy()


@QUICK
@SHAPES
def test_median_and_trimmed_move_the_sum_to_the_middle(nodes, length, seed):
    heard = drawn(nodes, length, seed)
    sums, total, trim = heard.sums.numpy(), heard.total.numpy(), min(2, (nodes - 1) // 2)
    assert np.allclose(total + step(rule("median"), heard), np.median(sums, 0), atol=1e-5)
    trimmed = np.sort(sums, 0)[trim : nodes - trim].mean(0)
    assert np.allclose(total + step(rule("trimmed", trim=2), heard), trimmed, atol=1e-5)


@QUICK
@SHAPES
def test_the_survey_is_its_formulas(nodes, length, seed):
    heard = drawn(nodes, length, seed)
    sums, total = heard.sums.double().numpy(), heard.total.double().numpy()
    votes = np.sign(sums).sum(0)
    votes[np.abs(votes) < 2] = 0
    found = survey(heard, 2)
    assert np.allclose(found.distance, np.linalg.norm(sums - total, axis=1), atol=1e-4)
    assert np.allclose(found.ahead * np.linalg.norm(total), (sums - total) @ total, atol=1e-3)
    assert np.allclose(found.agreement * (np.abs(np.sign(sums)) @ np.abs(votes)), np.sign(sums) @ votes)


def test_clipped_averages_in_buckets_before_it_clips():
    heard = heard_of(10 * torch.eye(8), torch.zeros(8))
    assert np.allclose(step(rule("clipped", radius=1, bucket=1), heard), 1 / 8)
    assert np.allclose(step(rule("clipped", radius=1), heard), 0.5**0.5 / 4)
    heard.sums[3] *= 1e6
    partners = {
        tuple(np.flatnonzero(step(rule("clipped", cutoff=2), heard._replace(round=r)) == 0)) for r in range(9)
    }
    assert len(partners) > 1 and all(len(pair) == 2 and 3 in pair for pair in partners)


@pytest.mark.parametrize("nodes", [1, 2, 3, 8])
def test_screened_never_leaves_out_half(nodes):
    notes = torch.zeros(nodes, 4)
    for round in range(1, 40):
        trust = rule("screened").trust(drawn(nodes, 200, round)._replace(round=round, notes=notes))
        assert 2 * notes[:, 0].sum() < nodes and max(trust) > 0
