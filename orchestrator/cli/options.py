"""Options that several commands share."""

from typing import Annotated

from typer import Argument, BadParameter, Option

DEFAULT_STORE = "ensemble"

StorePath = Annotated[
    str,
    Option(
        "--store", envvar="EXPERTGATE_STORE", metavar="PATH", help="A folder, s3://... or gs://..."
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Address = Annotated[
    str | None,
    Option(
        envvar="RAY_ADDRESS",
        metavar="HOST:PORT",
        help="The Ray cluster to join; 'local' starts a private one.",
    ),
]
GateActors = Annotated[
    int | None,
    Option(min=1, max=256, metavar="N", help="Actors that hold the gates. Default: one a node."),
]
Gpu = Annotated[
    bool | None, Option(help="Give each worker a GPU. Default: if the cluster has any.")
]
At = Annotated[int | None, Option(min=0, metavar="N", help="Use this version of the store.")]
Yes = Annotated[bool, Option("--yes", help="Do not ask before anything is lost.")]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="ROLE=NAME", help="A table's column, as in label=species."),
]
Data = Annotated[
    list[str], Argument(help="For each task, a path whose last part names it, or NAME=PATH.")
]


def roles(columns: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in columns or ()]
    if not all(map(all, pairs)):
        raise BadParameter("Write ROLE=NAME, such as label=species.", param_hint="--column")
    return {role.strip().lower(): name for role, _, name in pairs}
