import pytest

from orchestrator import Ensemble
from tests.support import learn_here


@pytest.fixture(scope="session")
def learn_ensemble(tmp_path_factory):
    """A new ensemble of a workload, with these tasks learned in this process."""

    def learn_ensemble(workload, tasks, transfer="auto", **options):
        ensemble = Ensemble.create(tmp_path_factory.mktemp(workload) / "store", workload=workload)
        for number, (name, data) in enumerate(tasks.items()):
            how = transfer if number else "auto"
            learn_here(ensemble.path, name, data, transfer=how, options=options)
        return ensemble

    return learn_ensemble
