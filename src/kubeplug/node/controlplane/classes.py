"""The DeviceClasses that drivers declare, and those of manifests. No I/O."""

from dataclasses import replace

from kubeplug.scheduling.claims import Request, Unschedulable


class Classes:
    def __init__(self) -> None:
        self.by_extended_resource: dict[str, str] = {}
        self._selectors: dict[str, Request | str] = {}

    def add(self, name: str, selector: Request | str, extended_resource: str | None) -> None:
        """Text in place of a selector says why the class cannot be used here. Only its claims then fail."""
        self.remove(name)
        self._selectors[name] = selector
        if extended_resource:
            self.by_extended_resource[extended_resource] = name

    def remove(self, name: str) -> None:
        self._selectors.pop(name, None)
        self.by_extended_resource = {key: own for key, own in self.by_extended_resource.items() if own != name}

    def selector(self, name: str) -> Request | None:
        if isinstance(found := self._selectors.get(name), str):
            raise Unschedulable(found)
        return found


def narrowed(request: Request, name: str, of_class: Request) -> Request:
    """Adds the conditions and the parameters of the class `name` to a request."""
    pairs: list[tuple[object, object]] = [(request.driver, of_class.driver), (request.resource, of_class.resource)]
    pairs += [(request.attributes.get(key), value) for key, value in of_class.attributes.items()]
    for own, theirs in pairs:
        if own is not None and theirs is not None and own != theirs:
            raise Unschedulable(f"request {request.name!r} asks for {own!r}, and its class {name} for {theirs!r}")
    return replace(
        request,
        device_class=name,
        driver=request.driver or of_class.driver,
        resource=request.resource or of_class.resource,
        attributes={**request.attributes, **of_class.attributes},
        class_selectors=tuple(dict.fromkeys((*of_class.class_selectors, *request.class_selectors))),
        class_config=request.class_config or of_class.class_config,
        class_parameters=of_class.class_parameters if request.class_parameters is None else request.class_parameters,
    )
