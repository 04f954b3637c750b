"""Small data sets written from a description, and what the readers make of them."""

import io
import json
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import encoded, glyphs
from workloads.base import Data
from workloads.classification.data.sources import read_split
from workloads.classification.workload import Classification
from workloads.errors import ExpertGateError
from workloads.spelling import command_line_spelling

PNG = encoded(glyphs("0", 1)[0][0])
PETS = {f"{number}.png": "cat" if number < 6 else "dog" for number in range(12)}
"""Each image's label, in a task that is just large enough to be learned."""
BY_NAME = sorted(PETS.items())


def write(root, *files):
    """Each is a path, a list of paths or {path: content}. A bare path is an image's."""
    for each in files:
        each = [each] if isinstance(each, str) else each
        for name, content in (each if isinstance(each, dict) else dict.fromkeys(each, PNG)).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def each(form, pets=PETS):
    """The form filled in for each pet: its {name}, {id} and {label}, and {cat} and {dog} as 0/1."""
    return [
        form.format(name=name, id=name[:-4], label=own, cat=+(own == "cat"), dog=+(own == "dog"))
        for name, own in pets.items()
    ]


def sheet(header, form, pets=PETS):
    return "".join(f"{line}\n" for line in [header, *each(form, pets)] if line)


CLASSES = each("{label}/{name}")
FLAT = each("images/{name}")
LABELS = sheet("file,label", "{name},{label}")


def records(**forms):
    columns = zip(*map(each, forms.values()), strict=True)
    return [dict(zip(forms, cells, strict=True)) for cells in columns]


def json_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def parquet(rows, metadata=None):
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), file := io.BytesIO())
    return file.getvalue()


def read(source, split="train", **options):
    """The name of each image's file and its label, in the order of the names."""
    samples = read_split(Data(source, **options), split)
    return sorted((sample.load().name, sample.truth) for sample in samples)


def surveyed(source, **options):
    return Classification.survey(Data(source, **options), lambda _: None)


def notes(source, **options):
    """The warnings, as the command line words them."""
    with command_line_spelling():
        return "\n".join(surveyed(source, **options).notes)


def refusal(source, pattern, **options):
    """The error's message, as the command line words it."""
    with command_line_spelling(), pytest.raises(ExpertGateError, match=pattern) as caught:
        surveyed(source, **options)
    return str(caught.value)


def offered(message, flag, choice=0):
    """The options that follow a message's advice to give this flag, as `Data` takes them."""
    value = r"(?:'[^']*'|\S+?)(?=[.,;]?(?:\s|$))"
    advice = re.findall(rf"{flag} {value}(?: {flag} {value})*", message)[choice]
    values = shlex.split(advice)[1::2]
    if flag == "--column":
        return {"columns": dict(pair.split("=") for pair in values)}
    return {flag[2:].replace("-", "_"): values}
