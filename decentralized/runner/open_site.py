"""A launcher's site in an open network."""

from contextlib import ExitStack
from typing import Any

from decentralized.errors import InputError
from decentralized.peer.admission import Admission, Wish
from decentralized.peer.charter import Charter, is_unused
from decentralized.protocol.roster import Enrolment
from decentralized.records.folder import RunFolder
from decentralized.runner import limits
from decentralized.runner.experiment import Experiment
from decentralized.runner.options import Options
from decentralized.runner.site import Site
from decentralized.topology.open import MOST_MEMBERS


class OpenSite(Site):
    def __init__(self, experiment: Experiment, options: Options, stack: ExitStack) -> None:
        folder, run = RunFolder(options.out.absolute()), experiment.run
        count, listen = run.graph.nodes or 1, options.listen
        if (options.resume or is_unused(folder)) and Charter.file(folder).exists():
            charter = Charter.load(folder)
            count, listen = len(charter.nodes), listen or charter.listen
        elif folder.experiment.exists() or Charter.file(folder).exists():
            raise InputError(f"{options.out} holds a run. Choose another --out, or go on with --resume.")
        limits.allow_files(count, neighbours=8, wanted=2 * MOST_MEMBERS * bool(listen))
        wish = Wish(options.listen, options.invite, options.join, options.wait_for, options.expires)
        self._admission = admitted = Admission(wish, folder, count, run.network.time_to_start, stack)
        super().__init__(admitted.nodes, admitted.addresses, dict.fromkeys(admitted.nodes), admitted.sockets)

    def run_id(self, settings: object) -> str:
        return self._admission.charter.run_id

    def settle(self, tables: dict[str, Any]) -> None:
        self._admission.settle(tables)

    def enrolment(self, node: int) -> Enrolment:
        return self._admission.enrolment(node)

    def refresh(self) -> None:
        self._admission.refresh()
