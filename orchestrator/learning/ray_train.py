"""Trains experts on Ray: Tune picks among the plans, and a Train job runs the winner."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator.learning.cache_transfer import share_cache
from orchestrator.learning.checkpoints import Checkpoint, UncommittedExpert, digest_of
from orchestrator.learning.train_job import Order, TrainJob, train_job
from orchestrator.progress import Progress, begin
from orchestrator.runtime.cluster import is_private
from orchestrator.runtime.reservations import idle_jobs
from orchestrator.runtime.workers import Workers
from orchestrator.store.locations import PathOrUrl
from workloads.base import Plan, Trained
from workloads.errors import ExpertGateError


class RayTrain:
    """The `Train` of a cluster. Close it afterwards."""

    def __init__(self, root: PathOrUrl, workers: Workers) -> None:
        """On a private Ray, which no other program shares, one job serves every task."""
        self._root, self._workers, self._keeps_job = root, workers, is_private()
        self._stack = ExitStack()
        self._job: TrainJob | None = None

    def start(self, progress: Progress) -> TrainJob:
        """Start a job, unless one is running. Its workers start in the background."""
        if not self._job:
            self._job = self._stack.enter_context(train_job(self._root, self._workers, progress))
        return self._job

    def close(self) -> None:
        """End any job."""
        idle_jobs.discard(self.close)
        self._job = None
        self._stack.close()

    @contextmanager
    def __call__(
        self, folder: Path, plans: Sequence[Plan], progress: Progress
    ) -> Iterator[tuple[Plan, Trained]]:
        """Provide the winning plan and its expert for a block, in which the caller commits them."""
        cache_digest = digest_of(folder)
        uncommitted = UncommittedExpert(self._root, cache_digest, plans)
        if found := uncommitted.load():
            begin(progress, "using the expert that an earlier run trained")
        best, trained = found or self._search_and_train(folder, cache_digest, plans, progress)
        try:
            yield plans[best], trained
        except BaseException:
            uncommitted.save(best, trained)
            raise
        uncommitted.discard()
        Checkpoint.of(self._root, cache_digest, plans[best]).discard()

    def _search_and_train(
        self, folder: Path, cache_digest: str, plans: Sequence[Plan], progress: Progress
    ) -> tuple[int, Trained]:
        with share_cache(folder) as cache:
            best = 0
            if plans[1:]:
                from orchestrator.learning.ray_tune import search  # slow to import

                best = search(self._root, cache, plans, self._workers, progress)
            checkpoint = Checkpoint.of(self._root, cache_digest, plans[best])
            outcome = None
            while outcome is None:
                outcome = self._train(Order(cache, plans[best], checkpoint), progress)
        if isinstance(outcome, ExpertGateError):
            checkpoint.discard()
            raise outcome
        return best, outcome

    def _train(self, order: Order, progress: Progress) -> Trained | ExpertGateError | None:
        outcome = None
        try:
            idle_jobs.discard(self.close)
            job = self.start(progress)
            begin(progress, f"waiting for Ray Train to start {self._workers}")
            outcome = job.train(order, progress)
        finally:
            if self._keeps_job and isinstance(outcome, Trained):
                idle_jobs.add(self.close)
            else:
                self.close()
        return outcome
