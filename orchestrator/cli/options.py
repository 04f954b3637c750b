"""Options that several commands share."""

from typing import Annotated

from typer import Argument, BadParameter, Option

from workloads.base import Json
from workloads.registry import workload_names

DEFAULT_STORE = "ensemble"

StorePath = Annotated[
    str,
    Option(
        "--store", envvar="EXPERTGATE_STORE", metavar="PATH", help="A folder, s3://... or gs://..."
    ),
]
Namespace = Annotated[
    str | None,
    Option(
        "--namespace",
        envvar="EXPERTGATE_NAMESPACE",
        metavar="NAME",
        help="Whose tasks to use. Default: default.",
    ),
]
OnlyNamespace = Annotated[
    str | None,
    Option(
        "--namespace",
        envvar="EXPERTGATE_NAMESPACE",
        metavar="NAME",
        help="This namespace alone. Default: all.",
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
    bool | None, Option(help="Use GPUs: one for each worker. Default: if there are any.")
]
At = Annotated[int | None, Option(min=0, metavar="N", help="Use this version of the store.")]
Against = Annotated[
    int | None, Option(min=0, metavar="N", help="Compare with this version of the store.")
]
Yes = Annotated[bool, Option("--yes", help="Go on without asking, though something is lost.")]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="ROLE=NAME", help="A table's column, as in label=species."),
]
Exclude = Annotated[
    list[str] | None, Option(metavar="NAME", help="Leave out this folder or file of the data.")
]
AsClass = Annotated[
    list[str] | None,
    Option(metavar="FOLDER", help="Take this folder as a class, whatever it looks like."),
]
Images = Annotated[
    str | None, Option(metavar="DIR", help="The folder that holds the images that a table names.")
]
WorkloadOptions = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="One of the workload's own options."),
]
WorkloadName = Annotated[
    str, Option(metavar="NAME", help=f"The kind of expert: {', '.join(workload_names())}.")
]
Data = Annotated[
    list[str], Argument(help="For each task, a path whose last part names it, or NAME=PATH.")
]


def read_options(
    columns: Columns, exclude: Exclude, images: Images, as_class: AsClass = None
) -> Json:
    """Convert the options for reading data to the arguments of the Python API."""
    roles = _pairs(columns, "--column", "ROLE=NAME, such as label=species")
    return {"columns": roles, "exclude": exclude, "images": images, "as_class": as_class}


def workload_options(given: list[str] | None) -> dict[str, str]:
    """Parse each `--set KEY=VALUE`."""
    return _pairs(given, "--set", "KEY=VALUE, such as steps=800")


def _pairs(texts: list[str] | None, option: str, form: str) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts or ()]
    if not all(map(all, pairs)):
        raise BadParameter(f"Write {form}.", param_hint=option)
    return {key.strip().lower(): value for key, _, value in pairs}
