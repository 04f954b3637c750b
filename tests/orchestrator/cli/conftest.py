import pytest

from orchestrator.cli.main import main


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """The command in this process, giving its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["expertgate", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call
