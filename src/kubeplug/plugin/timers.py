"""How long the plugin waits for things, and how often it looks at them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Timers:
    """In seconds. Delays between retries are not here: each loop doubles its own, with `Backoff`."""

    # Drivers.
    rescan: float = 10.0
    rescan_with_changes: float = 60.0
    """For a driver whose `changes` hook is running."""
    prefer: float = 2.0
    hooks_at_exit: float = 10.0
    """What running hooks get when the driver stops: hardware may be half flashed."""
    clean_up: float = 5.0
    successor: float = 2.0
    """How long a reload keeps a removed driver for the first discovery of one that may take its resources."""
    listing: float = 0.0001
    """For each ID on offer: the head start that the kubelet's lists get over Events and notes."""
    label_write: float = 2.0
    """Between writes of the labels, once a burst is used up."""

    # PodResources.
    pod_resources_call: float = 2.0
    pod_resources_first_answer: float = 0.25
    """How long the first device lists wait for it."""
    pod_resources_poll: float = 10.0
    pod_resources_hurry: float = 1.0
    """The same while a device is withheld, or a DRA driver has lost the kubelet."""
    grant: float = 0.5
    """From our reply to an Allocate or an unprepare until PodResources is sure to agree with it."""
    kubelet_checkpoint: float = 5.0
    """How long the kubelet's checkpoint alone vouches for an orphan after it was last written."""
    deregistration: float = 3.0
    """How long the kubelet may take to forget a DRA driver whose socket has gone. It looks once a second."""
    retired_slices: float = 5.0
    """How long the slices of a driver that nobody serves stay, in case another kubeplug is only restarting."""
    forgotten_claims: float = 60.0
    """Between looks for claims that are in the way, and that the kubelet will never unprepare."""
    kubelet_warm_up: float = 30.0

    # The device plugin API.
    register: float = 12.0
    """The kubelet takes up to 10 s to dial back."""
    stream: float = 5.0
    """From a registration until the kubelet must have opened ListAndWatch."""
    audit: float = 60.0

    # DRA.
    claim: float = 40.0
    """For a claim's hooks. The kubelet waits 45 s; an earlier answer names the slow claim, and saves the others."""
    merge: float = 4.0
    """For what follows them: reading the pod, and joining the variables of its claims."""
    slow_claim: float = 0.25
    """After which a claim no longer keeps others waiting."""
    api_outage: float = 15.0
    """How long a prepare waits for the API server, since the kubelet repeats a failed one only after a minute."""
    drain: float = 5.0
    """What calls in flight get when the socket closes."""
    slice_write: float = 1.0
    """Between updates of the slices, once a burst is used up."""
    slice_wipe: float = 0.1
    """A wipe counts as over once no slice has been deleted for this long."""
    reconnect_spread: float = 10.0
    """Every node loses an API server at once. Those with nothing to write return at a random moment within this."""
    event: float = 60.0
    """Between Events, once a burst is used up."""
