"""Ray's fake node provider, as the autoscaler's process loads it."""

import uuid

from ray._private import ray_constants
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException


class Provider(FakeMultiNodeProvider):
    def _create_node_with_resources_and_labels(self, *arguments):
        """Nodes on one machine would otherwise unpack a job's code over one another's."""
        ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME = f"code-{uuid.uuid4().hex}"
        super()._create_node_with_resources_and_labels(*arguments)


class SoldOut(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *_):
        raise NodeLaunchException("InsufficientInstanceCapacity", "There is no capacity", None)
