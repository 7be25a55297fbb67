"""Finds the class of each driver that the settings ask for, and makes its instance."""

import importlib
import importlib.util
import logging
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from kubeplug.config.convert import convert
from kubeplug.config.document import from_stored, to_stored
from kubeplug.config.limits import check_host_lists, check_totals
from kubeplug.config.settings import HOST_DRIVER, DriverEntry, Settings
from kubeplug.driver import Api, Driver, api_problem, has_hook
from kubeplug.errors import ConfigError, KubeplugError, describe, origin
from kubeplug.model.limits import LONGEST_DRIVER_NAME
from kubeplug.model.names import domain_problem
from kubeplug.system.threads import Overdue, call_within

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "kubeplug.drivers"
LOAD_TIMEOUT = 30.0
_RECIPE = "_kubeplug_recipe"

# These are entry points too, but reading the installed packages' metadata would slow every start.
BUILT_IN = {
    "host": "kubeplug.drivers.host:Host",
    "nvidia": "kubeplug.drivers.nvidia:Nvidia",
    "intel": "kubeplug.drivers.intel:Intel",
    "intel-npu": "kubeplug.drivers.intel:IntelNpu",
    "amd": "kubeplug.drivers.amd:Amd",
    "sriov": "kubeplug.drivers.sriov:Sriov",
    "rdma": "kubeplug.drivers.rdma:Rdma",
    "simulated": "kubeplug.drivers.simulated:Simulated",
}

# By the module of a driver's class: the binding of its vendor's library, the package that has it, and our extra.
_HARDWARE_LIBRARIES = {"kubeplug.drivers.nvidia.driver": ("pynvml", "nvidia-ml-py", "nvidia")}


class DriverLoadError(KubeplugError):
    """One driver's code cannot be used. The other drivers can."""


@dataclass
class LoadedDrivers:
    drivers: list[tuple[Driver, Api]] = field(default_factory=list)
    entries: list[DriverEntry] = field(default_factory=list)
    """What each of `drivers` was made from."""
    failures: list[str] = field(default_factory=list)


def load_drivers(
    settings: Settings, reuse: LoadedDrivers | None = None, *, hardware_libraries: bool = True
) -> LoadedDrivers:
    """Makes the drivers, and keeps the instance of each that `reuse` has with the same entry.

    Raises `ConfigError` for bad options, and when no driver is left. Without `hardware_libraries`, a driver loads
    although this machine could not set it up.
    """
    check_host_lists(entry.options for entry in settings.drivers if entry.use == HOST_DRIVER)
    loaded = LoadedDrivers()
    spare = list(zip(reuse.entries, reuse.drivers, strict=True)) if reuse else []
    for entry in settings.drivers:
        try:
            same = next((index for index, (old, _) in enumerate(spare) if old == entry), None)
            if same is not None:
                driver = spare.pop(same)[1][0]
            else:
                make = partial(_instantiate, entry, settings.host_root, hardware_libraries)
                driver = make() if entry.use in BUILT_IN else _in_time(make)
            loaded.drivers.append((driver, entry.api))
            loaded.entries.append(entry)
        except DriverLoadError as error:
            log.debug("loading %s failed", entry.use, exc_info=error)
            loaded.failures.append(f"cannot load the driver {entry.use}: {error}")
    if not loaded.drivers:
        raise ConfigError("\n".join(loaded.failures) or _nothing_to_serve(settings.config))
    pairs = zip(loaded.drivers, loaded.entries, strict=True)
    check_totals((driver.options, entry.options, entry.options_path) for (driver, _), entry in pairs)
    return loaded


def _in_time(make: Callable[[], Driver]) -> Driver:
    try:
        return call_within(LOAD_TIMEOUT, make)
    except Overdue:
        raise DriverLoadError(
            f"importing it and making its instance took over {LOAD_TIMEOUT:g} s; move what may wait into its set-up"
        ) from None


def _nothing_to_serve(config: Path | None) -> str:
    if config:
        fix = "add an entry to either, or write `version: v1` for NVIDIA's GPUs with their defaults"
        return f"{config}: nothing to serve, as it lists no `devices` and no `drivers`; {fix}"
    return "nothing to serve; list `devices` or `drivers` in a --config file, or pass --device or --driver"


def _instantiate(entry: DriverEntry, host_root: Path, hardware_libraries: bool = True) -> Driver:
    try:
        cls = find_driver_class(entry.use, entry.directory)
        for base in cls.__mro__ if hardware_libraries else ():
            module, package, extra = _HARDWARE_LIBRARIES.get(base.__module__, ("", "", ""))
            if module and not importlib.util.find_spec(module):  # Only a node with the hardware imports it.
                raise DriverLoadError(f"the package {package} is missing; install kubeplug with its extra `{extra}`")
        driver = cls.configured(convert(entry.options, cls.Options, entry.options_path), host_root)
    except (ConfigError, DriverLoadError):
        raise
    except (Exception, SystemExit) as error:
        raise DriverLoadError(_explain(error)) from error
    if problem := _definition_problem(driver) or api_problem(driver, entry.api):
        raise DriverLoadError(problem)
    options = to_stored(entry.options)
    recipe = {
        "use": entry.use,
        "directory": str(entry.directory.absolute()),
        "hostRoot": str(host_root),
        "options": options,
    }
    setattr(driver, _RECIPE, recipe)
    return driver


def named_resources(driver: Driver) -> list[str] | None:
    """Returns the resources that a built-in driver's options name, or None if only the hardware tells them."""
    is_built_in = any(cls.__module__.startswith("kubeplug.drivers.") for cls in type(driver).__mro__)
    return list(driver.resources) if is_built_in and hasattr(driver, "resources") else None


def recipe_of(driver: Driver) -> object:
    """Returns JSON data from which `driver_from_recipe` makes the driver again, or None if no config made it."""
    return getattr(driver, _RECIPE, None)


def driver_from_recipe(recipe: Any, source: str) -> Driver:
    """Makes a DRA driver from `recipe_of`. Raises `KubeplugError`."""
    try:
        options = from_stored(recipe["options"], source)
        entry = DriverEntry(use=recipe["use"], api=Api.DRA, options=options, directory=Path(recipe["directory"]))
        host_root = Path(recipe["hostRoot"])
    except (LookupError, TypeError, AttributeError) as error:
        raise ConfigError(f"{source} is damaged: {describe(error)}") from error
    return _instantiate(entry, host_root)


def _explain(error: BaseException) -> str:
    if isinstance(error, KubeplugError):
        return str(error)
    place = origin(error)
    if isinstance(error, ModuleNotFoundError):
        return f"{error}{place}; install it for {sys.executable}, or add its directory to PYTHONPATH"
    return f"{describe(error)}{place}; fix the driver's code (--log-level debug shows the traceback)"


def _definition_problem(driver: Driver) -> str | None:
    if not isinstance(driver.name, str) or not driver.name:
        return "the class has no name; add one, as in name = 'fpga.example.com'"
    if problem := domain_problem(driver.name, LONGEST_DRIVER_NAME):
        return f"bad driver name: {problem}"
    if not has_hook(driver, "discover"):
        return "the class has no discover() method; add one that yields Device objects"
    for setting in "rescan_interval", "discovery_grace", "hook_timeout":
        seconds = getattr(driver, setting)
        if seconds is not getattr(Driver, setting) and not (isinstance(seconds, int | float) and seconds > 0):
            return f"{setting} must be a number of seconds above 0, not {seconds!r}"
    return None


def find_driver_class(use: str, directory: Path = Path()) -> type[Driver]:
    """Imports the class that `use` names: an entry point's name, `module:Class` or `file.py:Class`."""
    if ":" not in use and not use.endswith(".py"):
        use = BUILT_IN.get(use) or _entry_point(use)
    location, _, name = use.rpartition(":") if ":" in use else (use, "", "")
    module = _import_file(directory / location) if location.endswith(".py") else importlib.import_module(location)
    cls = getattr(module, name, None)
    if _is_driver(cls):
        return cls  # type: ignore[return-value]
    choices = [f"{location}:{key}" for key, value in vars(module).items() if _is_driver(value)]
    advice = f"use {' or '.join(choices)}" if choices else "define one there"
    raise DriverLoadError(f"it names no subclass of kubeplug.Driver in {location}; {advice}")


def _is_driver(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Driver) and value is not Driver


def _entry_point(name: str) -> str:
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name in installed.names:
        return f"{installed[name].module}:{installed[name].attr}"
    raise DriverLoadError(
        f"no driver of that name is installed; use one of {', '.join(sorted({*installed.names, *BUILT_IN}))}, "
        "or module:Class, or file.py:Class"
    )


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise DriverLoadError(f"there is no file {path}; a relative path in a config file starts beside that file")
    # A name of its own keeps a file such as serial.py from replacing the library that it imports.
    name = f"kubeplug_driver_{zlib.crc32(bytes(path)):08x}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
