"""All that a snapshot reads of /sys: for each pattern of directories, the patterns of files and links in them.

What is missing is so on purpose. `config`, `vpd`, `rom` and `resource*` talk to the hardware or map it, counters tell
of the workload, and `node_desc`, `ifalias` and an input device's `name` are whatever their owner wrote.
"""

_DEVICE = "uevent dev subsystem device driver"
_CLASSES_OF_NODES = (
    "tty video4linux input hidraw sound block drm accel kfd mei misc uio vfio vfio-dev vhost-vdpa "
    "infiniband_verbs infiniband_mad infiniband_cm"
)

WANTED = {
    **{f"/sys/class/{name}/*": _DEVICE for name in _CLASSES_OF_NODES.split()},
    "/sys/dev/*/*": _DEVICE,
    "/sys/bus/pci/devices/*": f"""
        {_DEVICE} vendor class revision subsystem_vendor subsystem_device modalias numa_node local_cpulist enable
        boot_vga acpi_index power_state iommu_group physfn virtfn[0-9]* sriov_numvfs sriov_totalvfs sriov_vf_device
        aer_dev_fatal aer_dev_nonfatal net/ drm/controlD* vfio-dev/*/ infiniband/ uio/*/ virtio[0-9]*/driver
        product_name mem_info_vram_total current_compute_partition current_memory_partition
        available_compute_partition available_memory_partition unique_id
        ras/*_err_count ras/aca_* fw_version/*_fw_version ip_discovery/die/0/GC/0/revision power/runtime_status
        survivability_mode tile[0-9]*/physical_vram_size_bytes
    """,
    "/sys/bus/pci/drivers/*": "*:*:*.[0-7] module",
    "/sys/kernel/iommu_groups/*": "type devices/*",
    "/sys/bus/usb/devices/*": f"""
        {_DEVICE} idVendor idProduct bcdDevice serial manufacturer product busnum devnum devpath speed authorized
        bDeviceClass bInterfaceClass bInterfaceNumber port/peer/
    """,
    "/sys/bus/auxiliary/devices/*": f"{_DEVICE} sfnum net/",
    "/sys/bus/vdpa/devices/*": f"{_DEVICE} vhost-vdpa-*/dev vhost-vdpa-*/uevent virtio[0-9]*/driver",
    "/sys/bus/platform/devices/amdgpu_xcp*": f"{_DEVICE} modalias",
    "/sys/class/drm/card*": "lmem_total_bytes",
    "/sys/class/drm/card*/device/hwmon/*": "name temp*_label temp*_input temp*_crit",
    "/sys/class/kfd/kfd/topology": "generation_id",
    "/sys/class/kfd/kfd/topology/nodes/*": """
        gpu_id name properties mem_banks/*/properties io_links/*/properties p2p_links/*/properties
    """,
    "/sys/class/net/*": f"""
        {_DEVICE} type address carrier operstate flags speed mtu ifindex iflink dev_port master lower_* upper_*
        phys_port_name phys_switch_id pkey
    """,
    "/sys/class/infiniband/*": f"{_DEVICE} node_type node_guid sys_image_guid fw_ver hca_type parent",
    "/sys/class/infiniband/*/ports/*": "state phys_state link_layer rate pkeys/0 gids/0 gid_attrs/*/0",
    "/sys/class/infiniband_*/*": "ibdev port abi_version",
    **{
        f"/sys/module/{name}": "./ initstate version srcversion drivers/*"
        for name in ("amdgpu", "i915", "xe", "intel_vpu", "nvidia", "vfio_pci")
    },
    "/sys/module/ib_core/parameters": "netns_mode",
    "/sys/module/vfio/parameters": "enable_unsafe_noiommu_mode",
    "/sys/devices/system/node": "online node[0-9]*/cpulist node[0-9]*/distance",
}
"""A pattern that ends in a slash keeps a directory, even if it is empty."""

UEVENT_KEYS = frozenset(
    "MAJOR MINOR DEVNAME DEVTYPE DEVMODE DRIVER INTERFACE IFINDEX PRODUCT TYPE BUSNUM DEVNUM "  # noqa: SIM905
    "PCI_CLASS PCI_ID PCI_SUBSYS_ID PCI_SLOT_NAME".split()
)
"""The others have serials (`HID_UNIQ`), addresses (`PHYS`) and names that people chose (`PARTNAME`)."""

ROUTE_TABLES = "/proc/net/route", "/proc/net/ipv6_route", "/proc/1/net/route", "/proc/1/net/ipv6_route"

SKIPPED_IN_DEV = frozenset(f"/dev/{name}" for name in ("shm", "pts", "mqueue", "hugepages", ".udev", ".lxc"))
"""Programs keep their own files there."""
