"""Selectors, and what Kubernetes makes of each on one device. tests/cluster/test_scheduler.py confirms that."""

from tests.scheduling.cases import DRIVER, OWN, SIZE

DEVICE = {
    "name": "d",
    "attributes": {
        "model": {"string": "A100 x1y22"},
        "index": {"int": 2},
        "on": {"bool": True},
        "from": {"string": "a && b"},
        "v": {"version": "1.10.0-rc.2+build5"},
        "other.example.com/root": {"string": "pci0"},
    },
    "capacity": {"memory": {"value": "40Gi"}, "other.example.com/share": {"value": "1500m"}},
}
REFUSED = "compilation failed"
"""By the API server. Any other text is a part of the scheduler's error."""

_VERDICTS = {
    True: [
        f"device.driver == '{DRIVER}' && OWN.index >= 2 && OWN.on // all three",
        "OWN['index'] in [1, 2] && OWN.from == 'a && b' && !device.allowMultipleAllocations",
        "OWN.index == 2.0 && OWN.index < 2.5 && 1 < 1.5",
        "device.attributes['other.example.com'].root.startsWith('pci') && has(device.driver)",
        "device.attributes['none.example.com'].size() == 0 && !has(device.capacity['none'].memory)",
        "!('none' in device.attributes) && size(device.attributes) == 2",
        "cel.bind(d, device, cel.bind(all, d.attributes, !('x' in all[d.driver + '.none'])))",
        "device.attributes[?'none'].hasValue() && OWN.?other.orValue(7) == 7 && OWN.?index == optional.of(2)",
        "OWN.other == 1 || OWN.index == 2",
        "SIZE.memory == quantity('40960Mi') && SIZE.memory.isLessThan(quantity('43G'))",
        "SIZE.memory.sub(quantity('39Gi')).add(1).asInteger() == 1073741825",
        "cel.bind(s, device.capacity['other.example.com'].share, !s.isInteger() && s.asApproximateFloat() == 1.5)",
        "sign(quantity('-1k')) == -1 && isQuantity('1e3') && !isQuantity('1GB')",
        "OWN.v == semver('1.10.0-rc.2') && OWN.v.major() == 1 && OWN.v.minor() == 10 && OWN.v.patch() == 0",
        "OWN.v.isGreaterThan(semver('1.9.0')) && OWN.v.isLessThan(semver('1.10.0'))",
        "OWN.v.compareTo(semver('1.10.0-rc.10')) == -1 && OWN.v.compareTo(semver('1.10.0-9')) == 1",
        "semver('v01.2', true) == semver('1.2.0') && !isSemver('1.2') && isSemver('1', true) && !isSemver('1-a', true)",
        "OWN.v != '1.10.0'",
        "OWN.model.lowerAscii().replace('a', 'h').startsWith('h100') && OWN.model.indexOf('x') == 5",
        "OWN.model.split(' ')[0] == 'A100' && OWN.model.substring(0, 1) == 'A' && ' a '.trim() == 'a'",
        "'%s-%d'.format(['A', 2]) == 'A-2'",
        "OWN.model.matches('^A[[:digit:]]+') && OWN.model.find('([a-z])([0-9]+)') == 'x1'",
        "OWN.model.findAll('[0-9]+') == ['100', '1', '22'] && 'a1b2'.findAll('[0-9]', 1) == ['1']",
        "'abc'.find('[0-9]') == '' && 'ab'.findAll('x*').size() == 3",
        "[1, 2, 2].isSorted() && [1, 2].sum() == 3 && [3, 1].min() == 1 && [1.5, 2.5].max() == 2.5",
        "[1, 2, 2].indexOf(2) == 1 && [1, 2, 2].lastIndexOf(2) == 2 && [1].indexOf(5) == -1",
        "sets.contains([1, 2], [OWN.index]) && sets.intersects(['a'], ['a']) && !sets.equivalent([1], [2])",
        "OWN.exists(name, name.startsWith('ind')) && [4, 5].all(place, item, item == place + 4)",
        "OWN.transformMap(k, v, k == 'v', v)['v'].major() == 1",
        "OWN.transformMapEntry(k, v, {k + 'x': v}).indexx == 2",
        "OWN.v in [semver('1.10.0-rc.2')] && [{'x': 1}].all(i, device, device.x == 1)",
        "[OWN.index].max() == 2 && [1u, 2u].sum() == 3u && [].sum() == 0",
    ],
    False: [
        "OWN.model == 'H100'",
        "OWN.index == '2' || OWN.on == 1",
        "'1.10.0-rc.2' == OWN.v",
        "OWN.other == 1 && false",
        "has(device.attributes['none.example.com'].x)",
        "SIZE.memory.isGreaterThan(quantity('40Gi'))",
    ],
    "no such overload": [
        "OWN.v == '1.10.0'",
        "OWN.v >= '1.0.0'",
        "OWN.v.startsWith('1')",
        "OWN.model > 1",
        "OWN.model.isGreaterThan(semver('1.0.0'))",
        "OWN.v.compareTo(quantity('1')) == 0",
    ],
    "no such key: modle": ["OWN.modle == 'A100'", "!(OWN['modle'] == 1)", "device.attributes['none'].modle == 1"],
    "hash of unhashable type": ["OWN.v in ['1.10.0', '2.0.0']", "!(OWN.v in [1])"],
    "integer overflow": ["[9223372036854775807, 1].sum() > 0"],
    "no such key: memory": ["OWN.memory == 1"],
    "could not be converted to bool": ["OWN.index"],
    "cannot convert value to integer": ["quantity('1.5').asInteger() == 1"],
    REFUSED: [
        "OWN.index >",
        "OWN.index = 2",
        "OWN.on and true",
        "device.drivr == 'a'",
        "device['driver'] == 'a'",
        "device.?drivr.hasValue()",
        "'driver' in device",
        "size(device) == 4",
        "['a', 'b'].sum() == 'ab'",
        "[semver('1.0.0')].max().major() == 1",
        "[SIZE.memory].isSorted()",
        "{'a': 1, 'b': 'x'}.size() == 2",
        "OWN.in == 1",
        "OWN.index == 9223372036854775808",
        "device.driver == 1",
        "device.driver",
        "SIZE.memory > 5",
        "SIZE.memory == '40Gi'",
        "OWN.v.isGreaterThan('1.0.0')",
        "OWN.index in [1, 'a']",
        "OWN.model.matches('(')",
        "nothing(1)",
    ],
}
VERDICTS = {
    expression.replace("OWN", OWN).replace("SIZE", SIZE): verdict
    for verdict, expressions in _VERDICTS.items()
    for expression in expressions
}
