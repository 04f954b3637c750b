from pathlib import Path
from pkgutil import resolve_name
from typing import get_type_hints

import yaml
from ray.serve.schema import ServeDeploySchema

CONFIG = Path(__file__).parents[2] / "cluster" / "serve.yaml"


def test_the_config_names_a_builder_that_takes_its_arguments():
    """Serve's schema accepts misspelt keys, and import paths that lead nowhere."""
    written = yaml.safe_load(CONFIG.read_text())
    config = ServeDeploySchema.model_validate(written)
    [application] = config.applications
    assert written.keys() <= ServeDeploySchema.model_fields.keys()
    assert written["applications"][0].keys() <= type(application).model_fields.keys()
    settings = get_type_hints(resolve_name(application.import_path))["settings"]
    assert settings.model_validate(application.args).store.is_absolute()
    assert config.http_options.host == "127.0.0.1"
