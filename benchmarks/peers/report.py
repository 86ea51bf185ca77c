"""A run's results as Markdown, and the targets that they meet or miss."""

import re

from benchmarks.cost import STEPS
from benchmarks.peers.costs import FEW_STEPS
from benchmarks.peers.frameworks import BARE, FRAMEWORKS, PULLCORD

MEASURED = re.compile(r"(?<=<!-- measured -->\n).*(?=<!-- /measured -->)", re.S)

# A row shows the first of its keys that a framework has.
FIGURES = {
    f"CPU ms per step, {FEW_STEPS} steps, in memory": [f"steps_{FEW_STEPS}"],
    f"CPU ms per step, {FEW_STEPS} steps, on disk": [f"steps_{FEW_STEPS}_stored"],
    f"CPU ms per step, {STEPS} steps, in memory": [f"steps_{STEPS}"],
    f"CPU ms per step, {STEPS} steps, on disk": [f"steps_{STEPS}_stored"],
    "CPU µs per chunk, in a burst": ["chunks", "chunks_stored"],
    "CPU µs per chunk, paced": ["paced", "paced_stored"],
    "Import, ms": ["import_ms"],
    "Import and first turn, ms": ["first_turn_ms"],
    "MiB after the import": ["import_mib"],
    "MiB after the first turn": ["first_turn_mib"],
}

_STEP = [f"steps_{STEPS}", f"steps_{STEPS}_stored"]
# The measure, its keys, whether it is against the best peer or the bare loop, and the factor.
TARGETS = [
    (f"CPU per step, {STEPS} steps", _STEP, False, 1.5),
    (f"CPU per step, {STEPS} steps", _STEP, True, 10),
    ("CPU per chunk, in a burst", ["chunks", "chunks_stored"], False, 1.5),
    ("CPU per chunk, paced", ["paced", "paced_stored"], False, 1.5),
    ("Import time", ["import_ms"], True, 3),
]


def markdown(results):
    heading = f"{results['machine']}. Rounds: {results['rounds']}; figures are medians."
    tables = [_scenarios(results), _figures(results), _targets(results)]
    return "\n\n".join([heading, *filter(None, tables)]) + "\n"


def with_results(page, results):
    """The text of a page, with these results between its two markers."""
    if not MEASURED.search(page):
        raise ValueError("The page has no <!-- measured --> and <!-- /measured --> lines.")
    return MEASURED.sub(lambda _: f"\n{markdown(results)}\n", page)


def unhandled(results):
    column = results["scenarios"].get(PULLCORD.name, {})
    return [row for row, cell in column.items() if not cell["handled"]]


def _scenarios(results):
    columns = list(results["scenarios"].values())
    rows = [[row, *(column[row]["text"] for column in columns)] for row in next(iter(columns), ())]
    return _table(["", *_titles(results, results["scenarios"])], rows)


def _figures(results):
    rows = []
    for label, keys in FIGURES.items():
        values = [_median(results, name, keys) for name in results["figures"]]
        if any(values):
            rows.append([label, *("" if value is None else _number(value) for value in values)])
    return _table(["", *_titles(results, results["figures"])], rows)


def _targets(results):
    rows = []
    if column := results["scenarios"].get(PULLCORD.name):
        handled = f"{len(column) - len(unhandled(results))} of {len(column)}"
        rows.append(["Scenarios", "all handled", handled, _verdict(not unhandled(results))])
    peers = [name for name in results["figures"] if FRAMEWORKS[name].is_peer]
    for label, keys, against_peers, factor in TARGETS:
        ours = _median(results, PULLCORD.name, keys)
        others = [
            (value, FRAMEWORKS[name].title)
            for name in (peers if against_peers else [BARE.name])
            for key in keys
            if (value := _median(results, name, [key]))
        ]
        if not (ours and others):
            continue
        theirs, title = min(others)
        if against_peers:
            target, ratio = f"at least {factor}x below the best peer", theirs / ours
            rows.append([label, target, f"{ratio:.2f}x below {title}", _verdict(ratio >= factor)])
        else:
            target, ratio = f"at most {factor}x the bare loop", ours / theirs
            rows.append([label, target, f"{ratio:.2f}x", _verdict(ratio <= factor)])
    return _table(["Measure", "Target", "Pullcord", ""], rows)


def _median(results, name, keys):
    figures = results["figures"].get(name, {})
    return next((figures[key]["median"] for key in keys if key in figures), None)


def _titles(results, names):
    return [f"{FRAMEWORKS[name].title} {results['versions'][name]}" for name in names]


def _number(value):
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _verdict(met):
    return "met" if met else "**missed**"


def _table(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if rows else ""
