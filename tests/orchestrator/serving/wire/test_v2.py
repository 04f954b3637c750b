import base64
import json

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException

from tests.support import KEY, MARKUP, encoded, glyphs, shapes

pytestmark = pytest.mark.ray

FILES = [encoded(image) for image, _ in shapes(1) + glyphs("W", 1)]
LABELS = ["triangle", "circle", "<b>Wé</b>"]


def authorised():
    """Fresh each time, since the client writes into it."""
    return {"Authorization": f"Bearer {KEY}"}


@pytest.fixture
def triton(url):
    with InferenceServerClient(url.removeprefix("http://")) as client:
        yield client


def tensor(files, binary=True):
    values = files if binary else list(map(base64.b64encode, files))
    given = InferInput("input", [len(files)], "BYTES")
    return given.set_data_from_numpy(np.array(values, dtype=object), binary_data=binary)


def test_health_and_metadata(triton):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    asked = [("ensemble",), ("ensemble", "4"), ("ensemble", "5"), ("other",)]
    assert [triton.is_model_ready(*model) for model in asked] == [True, True, False, False]
    assert triton.get_server_metadata(headers=authorised())["name"] == "expert-gate"
    model = triton.get_model_metadata("ensemble", headers=authorised())
    assert model["versions"] == ["4"]
    assert model["inputs"] == [{"name": "input", "datatype": "BYTES", "shape": [-1]}]


def test_binary_tensors_are_answered_as_predict_answers_and_a_bad_one_fails_alone(triton, served):
    result = triton.infer(
        "ensemble", [tensor([*FILES, b"junk"])], request_id="7", headers=authorised()
    )
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("7", "4")
    assert [label.decode() for label in result.as_numpy("label")] == [*LABELS, ""]
    assert result.as_numpy("known").tolist() == [True, True, True, False]
    assert list(map(bool, result.as_numpy("error"))) == [False, False, False, True]
    expected = [record["confidence"] for record in served.predict(FILES)]
    assert result.as_numpy("confidence") == pytest.approx([*expected, 0], abs=0.03)
    assert json.loads(result.as_numpy("record")[2])["task"] == MARKUP


def test_json_tensors_chosen_outputs_and_parameters(triton):
    outputs = [InferRequestedOutput("label", binary_data=False), InferRequestedOutput("task")]
    inputs = [tensor(FILES, binary=False)]
    result = triton.infer("ensemble", inputs, "4", outputs, headers=authorised())
    assert (result.as_numpy("label").tolist(), result.as_numpy("known")) == (LABELS, None)
    parameters = {"task": "digits", "reject": False}
    named = triton.infer("ensemble", inputs, parameters=parameters, headers=authorised())
    assert set(named.as_numpy("task")) == {b"digits"}


def test_a_wrong_call_is_told_the_right_form(triton):
    pixels = InferInput("input", [1, 3, 48, 48], "FP32")
    for binary in True, False:
        pixels.set_data_from_numpy(np.zeros((1, 3, 48, 48), "float32"), binary)
        with pytest.raises(InferenceServerException, match="Send one BYTES tensor"):
            triton.infer("ensemble", [pixels], headers=authorised())
    with pytest.raises(InferenceServerException, match="no output 'logits'"):
        triton.infer(
            "ensemble", [tensor(FILES)], "", [InferRequestedOutput("logits")], headers=authorised()
        )
    with pytest.raises(InferenceServerException, match="list of tasks is empty"):
        triton.infer("ensemble", [tensor(FILES)], parameters={"task": []}, headers=authorised())
    with pytest.raises(InferenceServerException, match="at most 64"):
        triton.infer("ensemble", [tensor([b"."] * 65)], headers=authorised())
    with pytest.raises(InferenceServerException, match="API key"):
        triton.infer("ensemble", [tensor(FILES)])
