"""python -m benchmarks NAME --data DIR [--json]"""

import json
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from benchmarks.accuracy import lifelong, paper, transfer
from benchmarks.tables import Tables, markdown
from orchestrator.cli.status import Status

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Part(StrEnum):
    DOMAINS = "domains"
    COST = "cost"
    CIFAR = "cifar"
    PAPER = "paper"
    TRANSFER = "transfer"
    DEFAULT_SIZE = "default-size"


PARTS = {
    Part.DOMAINS: lifelong.domains,
    Part.COST: lifelong.cost,
    Part.CIFAR: lifelong.cifar,
    Part.PAPER: paper.paper,
    Part.TRANSFER: transfer.transfer,
    Part.DEFAULT_SIZE: lifelong.default_size,
}


@app.callback()
def benchmarks() -> None:
    """Measure Expert Gate."""


@app.command()
def accuracy(
    data: Annotated[Path, Option(exists=True, help="Holds images/TASK and cifar100.")],
    part: Annotated[list[Part] | None, Option(help="Run only these. Default: all.")] = None,
    keep: Annotated[Path | None, Option(help="Leave the stores in this new folder.")] = None,
    as_json: Annotated[bool, Option("--json")] = False,
) -> None:
    """Accuracy, forgetting, rejection and transfer, beside frozen-backbone methods."""
    tables: Tables = {}
    with tempfile.TemporaryDirectory() as scratch, Status() as status:
        for name in part or Part:
            tables |= PARTS[name](data, Path(keep or scratch, name), status)
    print(json.dumps(tables) if as_json else markdown(tables))


app()
