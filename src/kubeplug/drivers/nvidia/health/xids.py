"""What each Xid calls for, after the column "Resolution Bucket (Immediate Action)" of NVIDIA's catalogue.

The catalogue is at https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html. This follows that of
2025-10-29, as leptonai/gpud has it in components/accelerator/nvidia/xid/catalog_generated.go.
"""

_IGNORED_BY_NVIDIAS_PLUGIN = {13, 31, 43, 45, 68, 109}
_BUCKET_IGNORE = {37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161}
_BLAMED_ON_THE_APPLICATION = {11, 25, 32, 69, 80}  # To be restarted, and then checked.

HARMLESS = frozenset(_IGNORED_BY_NVIDIAS_PLUGIN | _BUCKET_IGNORE | _BLAMED_ON_THE_APPLICATION)

BY_SUBCODE = range(144, 151)
"""NVLink 5's, which need a reset or nothing at all. NVML's event lacks the subcode that tells which."""

MEMORY_RETIRED = 63
"""It does no harm itself, but leaves something for a probe to find."""

NEEDING_A_RESET = dict.fromkeys(BY_SUBCODE, "NVLink error") | {
    46: "stopped working",
    48: "double-bit ECC error",
    62: "microcontroller halted",
    64: "bad memory could not be taken out of use",
    74: "NVLink error",
    79: "fell off the bus",
    95: "uncontained memory error",
    109: "timeout in a context switch",
    110: "security fault",
    119: "GSP timeout",
    120: "GSP error",
    136: "a link could not be trained",
    140: "unrecovered ECC error",
    143: "initialisation error",
    151: "keys could not be rotated",
    154: "recovery action changed",
    155: "NVLink error",
    156: "a part is being taken out of use",
    158: "fatal timeout",
}

_MEANINGS = NEEDING_A_RESET | {
    54: "its power cable is not connected",
    63: "bad memory is being taken out of use",
    78: "a vGPU could not start",
    92: "many single-bit ECC errors",
    94: "contained memory error",
}


def name(code: int) -> str:
    return f"Xid {code} ({_MEANINGS[code]})" if code in _MEANINGS else f"Xid {code}"
