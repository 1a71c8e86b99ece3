"""Chooses the tests that run without `--full`.

Those marked `full` are left out. Of a test marked `matrix`, which crosses several lists of
parameters, enough cases stay for each entry of each list to run once.
"""

import collections

# These decide together how an op is lowered, so each combination of them counts as an entry.
ROUTE = ("axis_type", "any_mesh", "maybe_jit", "jit")


def quick(items):
    matrices, chosen = collections.defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("full"):
            continue
        if item.get_closest_marker("matrix") and hasattr(item, "callspec"):
            matrices[item.parent, item.originalname].append(item)
        else:
            chosen.add(item)
    for cases in matrices.values():
        chosen.update(_covering(cases))
    return [item for item in items if item in chosen]


def _covering(cases):
    """Takes the case whose entries have run least, until all have run."""
    entries = {case: _entries(case) for case in cases}
    runs = {entry: 0 for of_case in entries.values() for entry in of_case}
    while not all(runs.values()):
        useful = (case for case in cases if not all(runs[entry] for entry in entries[case]))
        case = min(useful, key=lambda case: sum(runs[entry] for entry in entries[case]))
        runs.update({entry: runs[entry] + 1 for entry in entries[case]})
        yield case


def _entries(case):
    """The case's entry in each list. Values go by identity, since arrays cannot be hashed."""
    list_of = {}
    for mark in case.iter_markers("parametrize"):
        names = mark.args[0]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        list_of |= dict.fromkeys(names, names[0])
    entries = collections.defaultdict(tuple)
    for name, value in case.callspec.params.items():
        list_name = list_of.get(name, name)
        entries[ROUTE if list_name in ROUTE else list_name] += (id(value),)
    return list(entries.items())
