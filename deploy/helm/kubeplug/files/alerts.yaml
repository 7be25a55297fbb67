# A Prometheus rule file. It expects kubeplug's targets to have the labels job="kubeplug" and node.
groups:
  - name: kubeplug
    rules:
      - alert: KubeplugDown
        expr: max by (namespace, node) (up{job="kubeplug"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: kubeplug on {{ $labels.node }} does not answer.
          description: Running pods keep their devices, and new ones get none. See why its pod has ended with kubectl describe.
      - alert: KubeplugNotRegistered
        expr: kubeplug_plugin_state{state="waiting"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.plugin }} is not available to pods on {{ $labels.node }}."
          description: The pod's /readyz and its log say what it is waiting for.
      - alert: KubeplugDiscoveryFailing
        expr: kubeplug_discovery_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The driver {{ $labels.driver }} cannot look for devices on {{ $labels.node }}.
          description: The pod's log has the error. The devices return by themselves once it is mended.
      - alert: KubeplugDriverNotLoaded
        expr: kubeplug_drivers_not_loaded > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A driver's code did not load on {{ $labels.node }}.
          description: The start of the pod's log has the error.
      - alert: KubeplugDeviceUnhealthy
        expr: max by (namespace, node, resource, device) (kubeplug_unhealthy_device) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} {{ $labels.device }} on {{ $labels.node }} is not healthy."
          description: New pods avoid it, and a pod that holds it is not evicted. The pod's log gives the reason.
      - alert: KubeplugDeviceWithheld
        expr: max by (namespace, node, resource, device, holder) (kubeplug_withheld_device) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} {{ $labels.device }} on {{ $labels.node }} waits for {{ $labels.holder }}."
          description: That pod got the same hardware before the config or the hardware changed. End it to free the device.
      - alert: KubeplugDevicesLeftOut
        expr: kubeplug_devices_left_out > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Devices of {{ $labels.resource }} on {{ $labels.node }} cannot be served through the API in use.
          description: They were found, and no pod can get them. The pod's log says why.
      - alert: KubeplugHoldingsNotSaved
        expr: kubeplug_holdings_saved == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: kubeplug on {{ $labels.node }} cannot write down who holds which device.
          description: Its log has the error, such as a full disk. Mend that before kubeplug restarts.
      # A series starts at its first failure, which increase() would miss; `unless` counts a new series too.
      - alert: KubeplugGrantsFailing
        expr: |
          count by (namespace, node) (
            (
              kubeplug_calls_total{method=~"Allocate|PreStartContainer|Node.*Resources", code!="OK"} > 0
              unless kubeplug_calls_total <= kubeplug_calls_total offset 15m
            ) or (
              kubeplug_claim_failures_total > 0
              unless kubeplug_claim_failures_total <= kubeplug_claim_failures_total offset 15m
            )
          )
        labels: {severity: warning}
        annotations:
          summary: Pods on {{ $labels.node }} are refused their devices, or cannot give them back.
          description: Those pods' events and kubeplug's log have the error.
      - alert: KubeplugConfigRefused
        expr: kubeplug_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: kubeplug on {{ $labels.node }} has refused its changed config.
          description: It serves the last good one. Its log names the fault.
