import io
import json
import random
import shutil

import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from orchestrator import Ensemble, ExpertGateError
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from tests.support import MARKUP, agree, extend_here, json_lines, learn_here, learned_record, run
from workloads.classifier.adapters import Segment
from workloads.text.demo import SMALL_ENCODER, TASKS, UNSEEN, write_texts

PARCEL, LIGHTS = "Where is my parcel?", "dim the hall lights"


def written(classes, each=20, seed=1):
    rng = random.Random(seed)
    return [(text, name) for name, own in classes.items() for text in write_texts(own, each, rng)]


def labels(records):
    return [record.get("label", record.get("code")) for record in records]


def test_texts_are_routed_and_a_strange_one_is_unknown(learned, demo):
    ensemble = Ensemble.open(learned)
    assert [task["depth"] for task in ensemble.tasks()] == [0, 1]
    assert ensemble.evaluate(demo.tasks["shop"], demo.tasks["home"])["accuracy"] > 0.95
    records = ensemble.predict([PARCEL, " ", LIGHTS, "Who painted the Night Watch?", None])
    assert labels(records) == ["delivery", "invalid_input", "lights", None, "invalid_input"]
    assert ensemble.predict(pd.DataFrame({"text": [LIGHTS]}))[0]["task"] == "home"


def test_a_text_is_never_taken_for_a_path(learned, demo, monkeypatch):
    monkeypatch.chdir(demo.example.parent)  # the whole path may have more tokens than are read
    ensemble, path = Ensemble.open(learned), demo.example.name
    assert [each["text"] for each in ensemble.predict([path], text=path)] == [path, path]
    assert "for a text, use `text=" in ensemble.predict(PARCEL * 20)[0]["error"]


def test_a_long_text_is_cut_and_the_answer_says_so(learned):
    long = f"{PARCEL} " + "It is late. " * 100_000
    short, cut = Ensemble.open(learned).predict([PARCEL, long], reject=False)
    assert (short["truncated"], cut["truncated"], cut["label"]) == (False, True, "delivery")
    assert long.startswith(cut["text"])
    assert len(AutoTokenizer.from_pretrained(SMALL_ENCODER)(cut["text"]).input_ids) == 32


def test_features_depend_neither_on_the_batch_nor_on_other_rows_adapters(blank):
    backbone = load_workload(Store(blank)).backbone
    ids = torch.stack([backbone.prepare(text) for text in (LIGHTS, PARCEL * 3, "hi")])
    generator = torch.Generator().manual_seed(0)
    adapter = backbone.place(
        {
            k: w.normal_(0, 0.1, generator=generator)
            for k, w in backbone.trainable(2).adapter.items()
        }
    )
    mixed = backbone.adapted_features([ids], [Segment({}, 2), Segment(adapter, 1)])
    alone = [backbone.features(ids[n, None], own) for n, own in enumerate([{}, {}, adapter])]
    assert (mixed - torch.cat(alone)).square().mean() < 0.005
    assert (mixed[2] - backbone.features(ids)[2]).square().mean() > 0.05


def test_a_task_is_extended_corrected_and_relabelled_without_its_old_texts(learned_copy, demo):
    old = pd.read_csv(demo.tasks["shop"]).text[0]
    more = [*written({"discount": UNSEEN["discount"]}), (old, "refund")]
    change = extend_here(learned_copy, "shop", more, confirm=agree)["extension"]
    assert (change["added"], change["corrected"], change["new_classes"]) == (20, 1, ["discount"])
    (ensemble := Ensemble.open(learned_copy)).classes.rename("shop", "delivery", "shipping")
    assert labels(ensemble.predict([PARCEL, "my voucher has expired"])) == ["shipping", "discount"]
    assert not any(old.encode() in path.read_bytes() for path in learned_copy.rglob("*.*"))


def test_look_alike_tasks_form_a_family_and_namespaces_stay_apart(blank):
    def task(*patterns):
        things = "{parcel|order|package|box|letter|lamp|jacket|book}"
        return written({each: [f"{each} {things}"] for each in patterns})

    learn_here(blank, "a", task("where is my", "cancel my"), depth=0)
    twin = learned_record(blank, "b", task("where is the", "pay for my"), agree)
    assert twin["family"]
    answers = Ensemble.open(blank).predict(["where is my box", "where is the box"], reject=False)
    assert [answer["task"] for answer in answers] == ["a", "b"]
    learn_here(blank, "a", written(TASKS["travel"]), namespace="other", depth=0)
    assert labels(Ensemble.open(blank, namespace="other").predict(["where is my box"])) == [None]


def test_discover_writes_groups_that_can_be_learned(learned_copy, tmp_path):
    pairs = written(UNSEEN, 20) + written(TASKS["home"], 5)
    groups = Ensemble.open(learned_copy).discover([t for t, _ in pairs], output=tmp_path / "out")
    found = [{pairs[int(name[1:])][1] for name in group["inputs"]} for group in groups]
    assert set(map(frozenset, found)) == {frozenset([name]) for name in UNSEEN}
    assert len(learned_record(learned_copy, "new", tmp_path / "out", depth=0)["classes"]) == len(
        groups
    )


def test_the_report_quotes_mistaken_texts_as_text(learned, tmp_path):
    data = {"shop": [(f"{PARCEL} {MARKUP}", "refund")]}
    page = Ensemble.open(learned).report(data, output=tmp_path / "r.html").read_text()
    assert (f"<blockquote>{PARCEL} &lt;img" in page, MARKUP in page) == (True, False)


def test_the_store_keeps_an_encoder_that_came_from_a_folder(tmp_path):
    AutoModel.from_pretrained(SMALL_ENCODER, num_hidden_layers=2).save_pretrained(tmp_path / "e")
    with pytest.raises(ExpertGateError, match="tokenizer"):
        Ensemble.create(tmp_path / "store", workload="text", backbone=tmp_path / "e")
    AutoTokenizer.from_pretrained(SMALL_ENCODER).save_pretrained(tmp_path / "e")
    with pytest.raises(ExpertGateError, match="takes up to 512 tokens"):
        Ensemble.create(
            tmp_path / "store", workload="text", backbone=tmp_path / "e", max_tokens=600
        )
    ensemble = Ensemble.create(tmp_path / "store", workload="text", backbone=tmp_path / "e")
    shutil.rmtree(tmp_path / "e")
    learn_here(ensemble.path, "home", written(TASKS["home"]), depth=0)
    assert labels(ensemble.predict(text=LIGHTS, reject=False)) == ["lights"]


def test_the_command_reads_options_and_standard_input(cli, learned, monkeypatch):
    status, output, _ = cli("predict", "--text", PARCEL, "--store", learned)
    assert (status, output.split("  ")[1:4]) == (0, [PARCEL, "shop", "delivery"])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{PARCEL}\n\n{LIGHTS}".encode())))
    status, output, _ = cli("predict", "--json", "--store", learned)
    records = map(json.loads, output.splitlines())
    assert (status, labels(records)) == (1, ["delivery", "invalid_input", "lights"])
    assert "draws no pictures" in cli("predict", "x", "--pictures", "out", "--store", learned)[2]
    assert "Only image" in cli("export", "shop", "--output", "x.onnx", "--store", learned)[2]


@pytest.mark.ray
@pytest.mark.system
def test_the_demo_closes_the_loop_on_ray(tmp_path):
    stages = json_lines(run("demo", "--workload", "text", "--json", cwd=tmp_path))
    stages = {name: result for stage in stages for name, result in stage.items()}
    assert stages["evaluation"]["accuracy"] > 0.95
    assert labels([stages["answer"], stages["new_answer"]]) == ["delivery", "discount"]
