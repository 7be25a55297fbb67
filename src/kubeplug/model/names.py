"""Kubernetes' rules for names. Each `*_problem` returns what is wrong and how to fix it, or None."""

import re

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DNS_LABEL = re.compile(rf"(?=.{{1,63}}\Z){_LABEL}")
DNS_SUBDOMAIN = re.compile(rf"(?=.{{1,253}}\Z){_LABEL}(\.{_LABEL})*")
QUALIFIED_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
"""What follows the slash in the name of a label, a taint or a resource. Match all three with `fullmatch`."""

NO_DOMAIN = "it has no domain; write it as 'example.com/name'"
BAD_QUALIFIED_NAME = (
    "after the slash, use 1 to 63 letters, digits, '-', '_' or '.', with a letter or digit first and last"
)

RESOURCES_ANNOTATION = "kubeplug/resources"
"""On our Events: the resources of the devices that one tells of, with spaces between."""

_CDI_PART = r"[A-Za-z]([-\w.]*[A-Za-z0-9])?"
_CDI_NAME = re.compile(rf"{_CDI_PART}/{_CDI_PART}=[A-Za-z0-9]([-\w.:]*[A-Za-z0-9])?", re.ASCII)

# The resource's quota name, "requests.<resource>", must still be a valid name.
_LONGEST_RESOURCE_DOMAIN = 253 - len("requests.")


def is_label_key(key: str) -> bool:
    """The rule for the keys of labels and of taints."""
    domain, slash, name = key.rpartition("/")
    return bool(QUALIFIED_NAME.fullmatch(name) and (not slash or DNS_SUBDOMAIN.fullmatch(domain)))


def domain_problem(domain: str, longest: int = _LONGEST_RESOURCE_DOMAIN) -> str | None:
    """Checks the part of a resource name before the slash, or a driver's name."""
    if len(domain) > longest:
        return f"the domain has {len(domain)} characters; use at most {longest}"
    if not DNS_SUBDOMAIN.fullmatch(domain):
        return f"{domain!r} is not a DNS name; use lower-case letters, digits, '-' and '.', as in 'example.com'"
    if domain.endswith("kubernetes.io") or domain.startswith("requests."):
        return f"Kubernetes reserves {domain!r}; use a domain of your own, as in 'example.com'"
    return None


def resource_name_problem(resource: str) -> str | None:
    """Checks an extended resource name, such as `example.com/fpga`."""
    domain, slash, name = resource.partition("/")
    if not slash:
        problem: str | None = NO_DOMAIN
    elif not QUALIFIED_NAME.fullmatch(name):
        problem = BAD_QUALIFIED_NAME
    else:
        problem = domain_problem(domain)
    return problem and f"{resource!r} is not a valid resource name: {problem}"


def cdi_name_problem(name: str) -> str | None:
    if _CDI_NAME.fullmatch(name):
        return None
    return f"{name!r} is not a CDI device name; write it as 'vendor.com/class=name'"
