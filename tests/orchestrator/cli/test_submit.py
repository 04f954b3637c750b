import pytest

from tests.support import run

NOWHERE = ["--address", "http://127.0.0.1:9"]


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("learn s3://b/birds", 1, "cannot see the relative path 'ensemble'"),
        ("learn a=s3://b/birds b=photos --store s3://b/store", 1, "relative path 'photos'"),
        ("predict /photos --store /store --output out.csv", 1, "relative path 'out.csv'"),
        ("learn /photos --wrokers 2", 2, "No such option"),
        ("tasks --store /store", 1, "Cannot submit to http://127.0.0.1:9"),
    ],
)
def test_a_job_that_cannot_work_is_not_sent(command, status, message, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")  # this machine may never have started Ray
    result = run("submit", *NOWHERE, "--", *command.split())
    assert (result.returncode, result.stdout) == (status, "")
    assert message in " ".join(result.stderr.split())
