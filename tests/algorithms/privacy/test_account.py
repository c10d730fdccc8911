import pytest

from decentralized.errors import InputError, NodeError
from decentralized.peer.account_file import AccountFile
from decentralized.peer.settings import PeerSettings
from decentralized.records.folder import NodeFolder
from decentralized.runner.experiment import Experiment

pytest.importorskip("opacus")

from decentralized.algorithms.privacy.account import Account, noise_for
from tests.algorithms.privacy.test_noise import renyi_epsilon


@pytest.mark.parametrize(
    ("count_noise", "series"),
    [(20, [(0.064, 1.5, 160)]), (1e6, [(0.004, 1.1, 2000)]), (5, [(1.0, 30.0, 20), (0.1, 4.0, 100)])],
)
def test_epsilon_agrees_with_a_second_accountant(count_noise, series):
    dp = pytest.importorskip("dp_accounting")
    account, events = Account(1e-5, None), [dp.GaussianDpEvent(count_noise)]
    account.spend(count_noise)
    for rate, noise, steps in series:
        events += [dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)]
        for _ in range(steps):
            account.spend_step(rate, noise)
    renyi, tight = (
        accountant.compose(dp.ComposedDpEvent(events)).get_epsilon(1e-5)
        for accountant in (dp.rdp.RdpAccountant(), dp.pld.PLDAccountant(value_discretization_interval=1e-3))
    )
    assert account.epsilon() == pytest.approx(renyi, rel=0.01) and tight < account.epsilon()


@pytest.mark.parametrize(("epsilon", "rate", "steps"), [(0.004, 0.01, 10), (3, 0.5, 40), (1e6, 1.0, 1)])
def test_the_noise_for_a_target_spends_it_and_no_more(epsilon, rate, steps):
    account, noise = Account(1e-5, None), noise_for(epsilon, 1e-5, 0.0, rate, steps)
    for _ in range(steps):
        account.spend_step(rate, noise)
    assert 0.999 * epsilon < account.epsilon() <= epsilon


@pytest.mark.parametrize("unit", ["node", "example"])
def test_a_target_that_no_noise_reaches_is_refused_with_one_that_it_does(unit):
    def settings(epsilon):
        privacy = {"unit": unit, "clip": 1, "epsilon": epsilon, "delta": 1e-10}
        return Experiment.read(None, {"privacy": privacy}).peer_settings()

    with pytest.raises(
        InputError, match=r"no noise reaches 0\.01 at delta = 1e-10\. Raise epsilon to 0\.017"
    ):
        settings(0.01)
    assert settings(0.017).privacy.noisy


def test_what_the_first_release_stored_keeps_its_meaning(tmp_path):
    (tmp_path / "privacy.json").write_text('{"format": 1, "load": 0.25}')
    account = Account(1e-5, AccountFile(NodeFolder(tmp_path)))
    account.load_state_dict({"load": 0.125})
    assert account.epsilon() == pytest.approx(renyi_epsilon([4], 1e-5), rel=2e-3)

    stored = {"clip": 1.0, "noise": 2.0, "delta": 1e-5, "audit": False, "gate_window": 50}
    for table in (stored, stored | {"unit": "node"}):
        settings = PeerSettings.parse(privacy=table)
        assert (
            settings.describe()["privacy"] == stored and settings.describe()["sharing"]["method"] == "delta"
        )


@pytest.mark.parametrize("rest", ['"load": -1', '"steps": []', '"load": 0, "steps": [[0.1, 1, -5]]'])
def test_a_damaged_account_stops_the_node(tmp_path, rest):
    (tmp_path / "privacy.json").write_text(f'{{"format": 1, {rest}}}')
    with pytest.raises(NodeError, match="privacy spent so far is unknown"):
        Account(1e-5, AccountFile(NodeFolder(tmp_path)))
