"""The command line. A command's module imports what is slow, torch above all, only when it runs."""

import logging
import os
import signal
import sys

import typer

from decentralized.cli import export, graph, inputs, members, models, plot, report, results, run, sweep
from decentralized.errors import InputError, NodeError
from decentralized.usercode import traceback_of

app = typer.Typer(
    help="PyTorch training with no server. Try the demo: decentralized run",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command(context_settings={"allow_interspersed_args": False})(run.launch)
app.command()(run.node)
app.command()(sweep.sweep)
app.command()(inputs.init)
app.command()(inputs.keys)
app.command()(members.status)
app.command()(members.invite)
app.command()(members.withdraw)
app.command()(members.remove)
app.add_typer(graph.app, name="graph")
app.add_typer(models.app, name="models")
app.add_typer(plot.plot, name="plot")
app.command()(report.report)
app.command()(results.metrics)
app.command()(export.export)
app.command()(export.evaluate)
app.command()(inputs.import_config)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or NumPy starts a thread per core in every node
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # idle threads that spin would starve another site here
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings = logging.StreamHandler()
    warnings.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("decentralized").addHandler(warnings)
    try:
        app(prog_name="decentralized")
    except (InputError, NodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception as error:
        print(traceback_of(error), end="", file=sys.stderr)
        sys.exit(1)
