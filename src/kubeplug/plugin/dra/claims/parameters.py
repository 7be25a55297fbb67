"""Types a claim's opaque configuration as the driver's `ClaimParameters`."""

import json
from typing import Any

from msgspec import inspect

from kubeplug.config.convert import convert_data
from kubeplug.driver import Driver
from kubeplug.errors import ConfigError
from kubeplug.plugin.dra.claims.records import Request

_TYPE_KEYS = ("apiVersion", "kind")


def read_parameters(driver: Driver, request: Request) -> Any:
    """Raises `ConfigError`, naming the field. With no configuration, the type's defaults apply."""
    source = f"the {request.parameters_source}'s config for the request {request.name!r}"
    schema, parameters = driver.ClaimParameters, request.parameters
    if isinstance(parameters, dict):
        # Parameters usually start like a Kubernetes object, which a driver need not care about.
        fields = getattr(inspect.type_info(schema), "fields", ()) if schema else ()
        declared = {field.encode_name.replace("_", "").lower() for field in fields}
        parameters = {key: item for key, item in parameters.items() if key not in _TYPE_KEYS or key.lower() in declared}
    if schema is not None:
        return convert_data(parameters, schema, source, "parameters")
    if parameters:
        raise ConfigError(f"{source}: {driver.name} takes no parameters; remove {json.dumps(parameters):.200}")
    return None
