# For `promtool test rules`. In each group, node a has the fault and node b must stay quiet.
rule_files: [../../deploy/helm/kubeplug/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="kubeplug", node="a"}', values: 0x20}
      - {series: 'up{job="kubeplug", node="b", pod="old"}', values: 1x20}
      - {series: 'up{job="kubeplug", node="b", pod="new"}', values: 0x20}
      - {series: 'kubeplug_plugin_state{node="a", plugin="devic.es/fuse", state="waiting"}', values: 1x20}
      - {series: 'kubeplug_plugin_state{node="b", plugin="devic.es/fuse", state="waiting"}', values: 0x11 1x2}
      - {series: 'kubeplug_plugin_state{node="b", plugin="devic.es/tun", state="standby"}', values: 1x20}
      - {series: 'kubeplug_discovery_failing{node="a", driver="gpu.nvidia.com"}', values: 1x20}
      - {series: 'kubeplug_discovery_failing{node="b", driver="gpu.nvidia.com"}', values: 0x20}
      - {series: 'kubeplug_drivers_not_loaded{node="a"}', values: 2x20}
      - {series: 'kubeplug_drivers_not_loaded{node="b"}', values: 0x20}
      - {series: 'kubeplug_unhealthy_device{node="a", resource="r", device="d", health="Unknown"}', values: 1x7 stale}
      - {series: 'kubeplug_unhealthy_device{node="a", resource="r", device="d", health="Unhealthy"}', values: _x8 1x12}
      - {series: 'kubeplug_unhealthy_device{node="b", resource="r", device="d", health="Unhealthy"}', values: _x10 1x10}
      - {series: 'kubeplug_config_valid{node="a"}', values: 0x20}
      - {series: 'kubeplug_config_valid{node="b"}', values: 1x20}
      - {series: 'kubeplug_devices_left_out{node="a", resource="r"}', values: 2x20}
      - {series: 'kubeplug_devices_left_out{node="b", resource="r"}', values: 0x20}
      - {series: 'kubeplug_holdings_saved{node="a"}', values: 0x20}
      - {series: 'kubeplug_holdings_saved{node="b"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples:
          - {labels: '{alertname="KubeplugDown", node="a"}', value: 1}
          - {labels: '{alertname="KubeplugNotRegistered", node="a"}', value: 1}
          - {labels: '{alertname="KubeplugDiscoveryFailing", node="a"}', value: 1}
          - {labels: '{alertname="KubeplugDriverNotLoaded", node="a"}', value: 1}
          - {labels: '{alertname="KubeplugDeviceUnhealthy", node="a"}', value: 1}
          - {labels: '{alertname="KubeplugConfigRefused", node="a"}', value: 1}
          - {labels: '{alertname="KubeplugDevicesLeftOut", node="a"}', value: 1}
          - {labels: '{alertname="KubeplugHoldingsNotSaved", node="a"}', value: 1}
  # The wait goes on through an upgrade of kubeplug, and ends with its holder.
  - interval: 1m
    input_series:
      - {series: 'kubeplug_withheld_device{node="a", pod="old", resource="r", device="d", holder="n/p"}', values: 1x30 stale}
      - {series: 'kubeplug_withheld_device{node="a", pod="new", resource="r", device="d", holder="n/p"}', values: _x30 1x40}
      - {series: 'kubeplug_withheld_device{node="b", resource="r", device="d", holder="n/p"}', values: 1x57 stale}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples: []
      - expr: count by (alertname, node, holder) (ALERTS{alertstate="firing"})
        eval_time: 61m
        exp_samples:
          - {labels: '{alertname="KubeplugDeviceWithheld", node="a", holder="n/p"}', value: 1}
  # The series of a first failure starts at 1, and so never increases.
  - interval: 1m
    input_series:
      - {series: 'kubeplug_calls_total{node="a", method="Allocate", code="UNKNOWN"}', values: _x20 1x30}
      - {series: 'kubeplug_calls_total{node="b", method="Allocate", code="OK"}', values: 1+1x50}
      - {series: 'kubeplug_calls_total{node="b", method="ListAndWatch", code="CANCELLED"}', values: 1+1x50}
      - {series: 'kubeplug_claim_failures_total{node="b"}', values: 3x50}
      - {series: 'kubeplug_claim_failures_total{node="c"}', values: 3x20 4x30}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="KubeplugGrantsFailing", node="a"}', value: 1}
          - {labels: '{alertname="KubeplugGrantsFailing", node="c"}', value: 1}
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: []
