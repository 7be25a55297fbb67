"""The host driver on a real kernel."""

PAIR, SINGLE = "pci-0000-00-05-0", "pci-0000-81-00-0"
VARIABLE = "PCI_RESOURCE_LAB_TEST_CARD"


def test_adapters_replugged_in_swapped_order_keep_their_ids_and_get_the_right_ttys(seen):
    assert seen["before"] == {"usb-0403-LAB-A": ["/dev/ttyUSB0", "LAB-A"], "usb-0403-LAB-B": ["/dev/ttyUSB1", "LAB-B"]}
    assert seen["after"] == {"usb-0403-LAB-A": ["/dev/ttyUSB1", "LAB-A"], "usb-0403-LAB-B": ["/dev/ttyUSB0", "LAB-B"]}


def test_held_adapters_are_unhealthy_while_unplugged(seen):
    assert seen["unplugged"] == {"usb-0403-LAB-A": "Unhealthy", "usb-0403-LAB-B": "Unhealthy"}


def test_a_vfio_group_of_two_functions_is_one_unit(seen):
    cards = seen["bound"]["cards"]
    assert list(cards) == [PAIR, SINGLE]
    assert cards[PAIR]["env"] == {VARIABLE: "0000:00:05.0,0000:00:05.1"}
    assert list(cards[PAIR]["nodes"]) == ["/dev/vfio/vfio", "/dev/vfio/4"]
    assert (cards[PAIR]["numa"], cards[SINGLE]["numa"]) == ([], [1])


def test_unbinding_one_function_is_noticed_though_no_file_changes(seen):
    after = seen["one unbound"]
    assert after["dev_untouched"]
    assert after["cards"][PAIR]["env"] == {VARIABLE: "0000:00:05.0"}
    assert any("0000:00:05.1 is left out: it has no driver" in note for note in after["notes"])


def test_a_group_goes_with_its_last_function_and_returns_under_its_id(seen):
    assert list(seen["both unbound"]["cards"]) == [SINGLE]
    assert seen["rebound"]["cards"] == seen["bound"]["cards"]


def test_other_kinds_of_node_are_found(seen):
    (disk,), (keys,) = seen["others"]["disk"].values(), seen["others"]["keys"].values()
    assert list(disk["nodes"]) == ["/dev/sda"]
    assert [path.rstrip("0123456789") for path in keys["nodes"]] == ["/dev/input/event", "/dev/hidraw"]
    assert "/dev/sda" in seen["catalog"]["2-4"]


def test_a_path_has_the_serial_of_the_adapter_behind_it(seen):
    assert seen["by path"] == {"/dev/ttyUSB0": ["LAB-A", "LAB-A"], "/dev/ttyUSB1": ["LAB-B", "LAB-B"]}


def test_hardware_is_named_alike_by_path_and_by_usb_and_outlasts_a_swap(seen):
    a, b = ["usb/0403:LAB-A/0"], ["usb/0403:LAB-B/0"]
    before, after = seen["hardware"], seen["hardware after"]
    assert before["lab.test/stick"] == before["lab.test/tty"] == sorted(after["lab.test/stick"]) == [a, b]
    assert after["lab.test/tty"] == [b, a]
    assert before["lab.test/card"] == [["pci/0000:00:05.0", "pci/0000:00:05.1"], ["pci/0000:81:00.0"]]


def test_devices_says_the_same_of_the_machine_and_of_its_snapshot(seen):
    snapshot = seen["snapshot"]
    assert snapshot["copy"] == snapshot["real"]
    assert (len(snapshot["copy"]["devices"]), snapshot["unreadable"], snapshot["has_serial"]) == (8, [], False)


def test_the_scenario_ran_to_its_end(seen):
    assert seen.get("failure") is None
