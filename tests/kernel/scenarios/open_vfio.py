"""Takes the PCI function in the argument as DPDK would, through the one group in /dev/vfio, and prints its IDs."""

import os
import struct
import sys
from fcntl import ioctl

SET_IOMMU, SET_CONTAINER, GET_DEVICE_FD, GET_REGION_INFO = 0x3B66, 0x3B68, 0x3B6A, 0x3B6C
TYPE1_IOMMU, CONFIG_REGION = 1, 7

(name,) = set(os.listdir("/dev/vfio")) - {"vfio"}
container, group = (os.open(f"/dev/vfio/{node}", os.O_RDWR) for node in ("vfio", name))
ioctl(group, SET_CONTAINER, struct.pack("i", container))
ioctl(container, SET_IOMMU, TYPE1_IOMMU)
device = ioctl(group, GET_DEVICE_FD, bytearray(f"{sys.argv[1]}\0".encode()))
*_, offset = struct.unpack("4I2Q", ioctl(device, GET_REGION_INFO, struct.pack("4I2Q", 32, 0, CONFIG_REGION, 0, 0, 0)))
print("{:04x}:{:04x}".format(*struct.unpack("2H", os.pread(device, 4, offset))))
