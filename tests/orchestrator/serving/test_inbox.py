"""What a server keeps, what a reviewer can do with it, and what `learn` then takes."""

import os
import random
import threading

import pytest
from PIL import Image

from orchestrator import Ensemble, ExpertGateError
from orchestrator.context import Context
from orchestrator.discovery.inbox import Decision, Inbox, Part, input_id, prepare_inbox
from orchestrator.learning.backends import local_backend
from orchestrator.learning.confirmation import decline
from orchestrator.learning.from_inbox import learn_inbox
from orchestrator.learning.options import LearnOptions
from orchestrator.learning.pipeline import ignore
from orchestrator.progress import silent
from orchestrator.serving import inbox_writer
from orchestrator.serving.review import decide
from orchestrator.store.store import Store
from tests.orchestrator.serving.in_process import server_of
from tests.support import KEY, encoded, files_of, scrape, shapes, stars, waves

STARS, RED, BLUE = files_of(stars(16)), *(files_of(waves([c], 10)) for c in ("red", "blue"))


def noise(seed, side=48):
    return encoded(Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side**2)))


def ids(files):
    return [input_id(file) for file in files]


@pytest.fixture
def place(tmp_path):
    return tmp_path / "inbox"


@pytest.fixture
def server(learned_copy, place):
    with server_of(learned_copy, inbox=str(place)) as server:
        yield server


def listing(server):
    return server.call("GET", "/inbox").json()


def kept(server):
    return {each["id"]: each for each in listing(server)["inputs"]}


def review(server, files, **said):
    return server.call("POST", "/inbox/reviews", json={"inputs": ids(files), **said})


def learn(root, place, progress=silent, namespace="default"):
    context = Context(root, progress=progress, namespace=namespace)
    return list(learn_inbox(context, place, LearnOptions(depth=0), decline, ignore, local_backend))


def test_without_an_inbox_nothing_is_kept(learned_copy, tmp_path):
    before = set(tmp_path.rglob("*"))
    with server_of(learned_copy) as server:
        server.send(RED)
        assert server.call("POST", "/inbox", data=RED[0]).status_code == 404
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("where", ["folder", "bucket"])
def test_unknown_and_doubtful_inputs_are_kept_once(learned_copy, place, where, request):
    place = str(place) if where == "folder" else request.getfixturevalue("prefix")
    files = RED + files_of(shapes(20, seed=7))
    with server_of(learned_copy, inbox=place) as server:
        records = [reply.json() for reply in server.send(files + RED)]
        found = kept(server)
        assert scrape(server.url)["inbox_inputs_total"][("duplicate",)] == len(RED)
    expected = {
        input_id(file): "novel" if record["known"] else "unknown"
        for file, record in zip(files, records, strict=False)
        if not record["known"] or record["novelty"] >= 0.9
    }
    assert len(RED) <= len(expected) < len(files) / 2
    assert {key: each["reason"] for key, each in found.items()} == expected


def test_the_oldest_unreviewed_inputs_make_room(learned_copy, place):
    files = [noise(seed, 300) for seed in range(6)]  # three fit
    with server_of(learned_copy, inbox=str(place), inbox_mb=1) as server:
        server.send(files[:3])
        review(server, files[:1], task="noise", label="first")
        server.send([*files[3:], noise(0, 700)])
        assert kept(server).keys() == set(ids([files[0], *files[-2:]]))
    assert sum(path.stat().st_size for path in place.glob("*/*")) <= 1 << 20


def test_the_number_of_inputs_is_bounded_too(server, monkeypatch):
    monkeypatch.setattr(inbox_writer, "MAX_INPUTS", 4)
    server.send(RED)
    assert kept(server).keys() == set(ids(RED[-4:]))


def test_old_inputs_expire_in_a_namespace_that_gets_no_more(server, place):
    server.send(RED[:2])
    review(server, RED[:1], task="waves", label="red")
    for path in place.glob("default/*"):
        if path.suffix != ".decision":
            os.utime(path, (0, 0))
    server.service.inbox.enforce_bounds()
    assert {path.stem for path in place.glob("default/*")} == set(ids(RED[:1]))


def test_a_disk_that_is_full_or_stalled_costs_no_request(server, monkeypatch):
    go = threading.Event()

    def full(*_):
        go.wait(60)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(inbox_writer, "MAX_WAITING", 3)
    with monkeypatch.context() as patch:
        patch.setattr(Inbox, "write", full)
        assert all(server.call("POST", "/predict", data=file).ok for file in RED)
        go.set()
        server.send([])
    server.send(RED[:1])
    assert scrape(server.url)["inbox_inputs_total"] == {
        ("dropped",): 7,
        ("failed",): 3,
        ("kept",): 1,
    }


def test_decisions_outlast_the_server(learned_copy, place):
    with server_of(learned_copy, inbox=str(place)) as server:
        server.send(RED + BLUE)
        red, blue = sorted(
            listing(server)["groups"], key=lambda own: ids(RED)[0] not in own["inputs"]
        )
        assert (set(red["inputs"]), set(blue["inputs"])) == (set(ids(RED)), set(ids(BLUE)))
        review(server, RED[:1], beside=blue["inputs"])
        review(server, [], inputs=[gone := blue["group"]], discard=True)
        review(server, RED[1:2], beside=[])
        review(server, RED[2:3], discard=True)
        assert review(server, RED[2:4], task=" waves ", label="a/b").json() == {"changed": 1}
    with server_of(learned_copy, inbox=str(place)) as server:
        server.send(RED)
        found, groups = kept(server), listing(server)["groups"]
    assert sorted((set(own["inputs"]) for own in groups), key=len, reverse=True) == [
        set(ids(BLUE + RED[:1])) - {gone},
        set(ids(RED[3:])),
    ]
    assert found.keys() == set(ids(RED + BLUE)) - {gone, *ids(RED[2:3])}
    assert [(own["task"], own["label"]) for own in found.values() if own["task"]] == [
        ("waves", "a/b")
    ]
    assert not any(path.read_bytes() == RED[2] for path in place.glob("*/*"))


@pytest.mark.parametrize(
    "said",
    [
        {"task": "t"},
        {"task": "t", "label": " "},
        {"task": "t", "label": "a\nb"},
        {"task": "t" * 101, "label": "a"},
        {"task": "t", "label": "a", "discard": True},
        {"inputs": ["../../store/log/00000001"], "discard": True},
    ],
)
def test_a_review_that_is_unfit_is_refused(server, said):
    assert review(server, RED, **said).json()["code"] == "invalid_input"


def test_a_wrong_answer_can_be_reported_and_is_shown_as_a_png(server):
    jpeg = encoded(shapes(1)[0][0], "JPEG") + b"<script>alert(1)</script>"
    key = server.call("POST", "/inbox", files={"file": ("mine.jpg", jpeg)}).json()["id"]
    own = kept(server)[key]
    assert (own["name"], own["reason"], own["suggested"]["label"]) == (
        "mine.jpg",
        "reported",
        "triangle",
    )
    picture = server.call("GET", f"/inbox/{key}/picture").content
    assert (picture[1:4], b"script" in picture) == (b"PNG", False)
    assert server.call("POST", "/inbox", data=b"junk").status_code == 400


@pytest.mark.parametrize("key", [None, KEY])
def test_another_web_site_cannot_post(learned_copy, place, key):
    foreign = [
        {"Origin": "https://evil.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ]
    with server_of(learned_copy, key=key, inbox=str(place)) as server:
        for route in ["/inbox", "/inbox/reviews", *["/predict"] * (not key)]:
            statuses = {
                server.call("POST", route, key, each, data=RED[0]).status_code for each in foreign
            }
            assert statuses == {403}
        assert server.call("POST", "/inbox", key, {"Origin": server.url}, data=RED[0]).ok


def test_learn_takes_new_tasks_and_new_classes_and_clears_only_those(server, learned_copy, place):
    for file in STARS:
        server.call("POST", "/inbox", data=file)
    server.send([*RED, *BLUE, noise(0)])
    review(server, STARS, task="shapes", label="star")
    review(server, RED[:-1], task="waves", label="red")
    review(server, BLUE, task="waves", label="blue")
    extended, new = learn(learned_copy, place)
    assert (extended["extension"]["new_classes"], new["classes"]) == (["star"], ["blue", "red"])
    assert set(Inbox.open(place, "default").having(Part.ENTRY)) == set(ids([RED[-1], noise(0)]))
    assert learn(learned_copy, place) == []
    server.service.watcher.refresh()
    assert (
        server.send(files_of(stars(1, seed=9)), params={"reject": False})[0].json()["label"]
        == "star"
    )


def test_a_task_that_cannot_be_learned_yet_stays_and_holds_up_no_other(server, learned_copy, place):
    server.send(RED + BLUE)
    review(server, RED, task="a lone class", label="red")
    review(server, BLUE, task="stripes", label="blue")
    with pytest.raises(ExpertGateError, match=r"(?s)only one class.*stays in the inbox"):
        learn(learned_copy, place)
    assert "blue" in Store(learned_copy).snapshot().task("stripes").classes
    assert {own["label"] for own in kept(server).values()} == {"red"}


def test_a_label_that_changes_during_learning_is_left_for_the_next_run(server, learned_copy, place):
    server.send(RED + BLUE)
    review(server, RED, task="waves", label="red")
    review(server, BLUE, task="waves", label="blue")
    inbox = Inbox.open(place, "default")
    learn(
        learned_copy,
        place,
        lambda _: decide(inbox, ids(RED[:1]), Decision(task="waves", label="blue")),
    )
    [corrected] = learn(learned_copy, place)
    assert (corrected["extension"]["corrected"], inbox.items()) == (1, {})


def test_a_new_customer_starts_from_an_empty_namespace(learned_copy, place):
    key = Ensemble.open(learned_copy).keys.add("Acme")["key"]
    with server_of(learned_copy, inbox=str(place)) as server:
        server.send(RED + BLUE, key)
        for number, group in enumerate(server.call("GET", "/inbox", key).json()["groups"]):
            said = {"inputs": group["inputs"], "task": "waves", "label": str(number)}
            assert server.call("POST", "/inbox/reviews", key, json=said).ok
        assert server.service.inbox.inbox.namespaces() == ["Acme"]
    assert learn(learned_copy, place, namespace="acme") == []
    [task] = learn(learned_copy, place, namespace="Acme")
    assert (task["classes"], task["samples"]) == (["0", "1"], 20)


def test_discover_reads_an_inbox(server, learned_copy, place, tmp_path):
    server.send(RED + BLUE)
    Ensemble.open(learned_copy).discover(place, output=tmp_path / "groups")
    written = {
        frozenset(f.read_bytes() for f in own.glob("*.png")) for own in tmp_path.glob("groups/*")
    }
    assert written == {frozenset(RED), frozenset(BLUE)}


def test_a_place_that_is_not_this_stores_inbox_is_refused(learned_copy, place, tmp_path):
    prepare_inbox(place, Store(learned_copy))
    assert place.stat().st_mode & 0o077 == 0
    other = Ensemble.create(tmp_path / "other", backbone="resnet18.a1_in1k", image_size=32)
    wrong = {place: "inbox of another store", tmp_path: "not an inbox", other.path / "x": "inside"}
    for given, cause in wrong.items():
        with pytest.raises(ExpertGateError, match=cause):
            other.serve(inbox=given).__enter__()
    with pytest.raises(ExpertGateError, match="no inbox at"):
        other.learn(inbox=tmp_path / "typo")


def test_a_label_that_looks_wrong_is_named_by_its_file(server, learned_copy, place):
    for file in RED + BLUE:
        server.call("POST", "/inbox", files={"file": (f"{(RED + BLUE).index(file)}.png", file)})
    review(server, RED[1:], task="waves", label="red")
    review(server, BLUE + RED[:1], task="waves", label="blue")
    [task] = learn(learned_copy, place)
    assert [each["input"] for each in task["suspects"]] == [f"0.png ({input_id(RED[0])})"]
