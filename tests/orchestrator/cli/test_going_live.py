"""The documented recipe: pin, extend, compare, and then unpin or roll back."""

import json

import pytest

from tests.support import glyphs, write_folders


@pytest.mark.ray
@pytest.mark.system
def test_pin_extend_compare_and_roll_back(cli, learned_copy, data, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("EXPERTGATE_STORE", str(learned_copy))
    assert cli("pin", 3)[1] == "Version 4: pin to version 3.\nTo undo it: expertgate unpin\n"
    twins = [(image, "twin") for image, _ in glyphs("0", 40, seed=5)]
    folder = write_folders(tmp_path / "new", twins + glyphs("K", 10))
    status, output, errors = cli("learn", f"digits={folder}", "--extend", "--address", cluster)
    assert (status, output.splitlines()[0]) == (0, "Extended digits to 140 samples.")
    assert "New classes: K, twin" in output
    assert "Servers stay at version 3" in errors
    assert cli("learn", f"digits={folder}", "--extend")[1].startswith("Skipped digits")

    status, output, errors = cli("evaluate", data / "digits", "--against", 3, "--max-drop", 0.01)
    assert (status, "recall of 0" in output, "in: digits." in errors) == (1, True, True)
    cli("rollback", 3)
    assert cli("evaluate", data / "digits", "--against", 3, "--max-drop", 0)[0] == 0
    assert cli("unpin")[1:] == ("Version 7: unpin.\n", "")


def test_classes_are_edited_and_history_says_how(cli, learned_copy, data, monkeypatch):
    monkeypatch.setenv("EXPERTGATE_STORE", str(learned_copy))
    assert cli("classes", "rename", "digits", "0", "zero")[0] == 0
    status, _, errors = cli("classes", "drop", "digits", "7")
    assert (status, "--yes" in errors) == (1, True)
    assert json.loads(cli("classes", "drop", "digits", "7", "--yes", "--json")[1])["version"] == 5
    assert "rename digits: '0' to 'zero'" in cli("history")[1]
    image = next((data / "digits" / "test" / "0").iterdir())
    first, second = cli("predict", image, "--top-k", 2, "--reject-rate", 0)[1].splitlines()
    assert ("digits  zero" in first, second.startswith("  or  digits  1")) == (True, True)
