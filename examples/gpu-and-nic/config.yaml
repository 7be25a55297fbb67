# Both drivers publish the PCIe root of each of their devices.
api: dra
drivers:
  - use: nvidia
  - use: sriov
    options:
      resourcePrefix: example.com
      resourceList:
        - resourceName: vf
          selectors: {vendors: [15b3], devices: [101e], isRdma: true}
