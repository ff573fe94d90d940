"""The benchmark's tables and chart."""

import functools
import statistics

import numpy as np

from benchmarks.workloads import TEXT

PAIRS = [
    ("jaxbeam", "CTranslate2"),
    ("jaxbeam unbaked", "CTranslate2"),
    ("jaxbeam int8", "CTranslate2 int8"),
    ("jaxbeam", "transformers"),
    ("jaxbeam", "axlearn"),
    ("jaxbeam closure", "axlearn"),
]


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def _print_measure(results, title, cell):
    systems = list(dict.fromkeys(system for runs in results.values() for system in runs))
    cells = {
        system: [cell(runs[system], runs) if system in runs else "" for runs in results.values()]
        for system in systems
    }
    print_table([title, *results], [[system, *row] for system, row in cells.items() if any(row)])


def _agreement(peer, run, runs):
    if peer not in runs:
        return ""
    reference = runs[peer]["tokens"]
    return f"{sum(a == b for a, b in zip(run['tokens'], reference, strict=True))}/{len(reference)}"


def speedups(results, ours, theirs):
    return {
        name: runs[theirs]["seconds"] / runs[ours]["seconds"]
        for name, runs in results.items()
        if ours in runs and theirs in runs
    }


def _field(name, form):
    return lambda run, _: format(run[name], form) if name in run else ""


def print_tasks(results):
    _print_measure(results, "Seconds", _field("seconds", ".2f"))
    rows = [
        [f"{ours} against {theirs}", *(f"{ratio:.2f}" for ratio in ratios.values())]
        for ours, theirs in PAIRS
        if (ratios := speedups(results, ours, theirs))
    ]
    print_table(["Times as fast", *results], rows)
    _print_measure(results, "Word error rate, %", _field("wer", ".1f"))
    _print_costs(results)


def print_tables(results):
    _print_measure(results, "Seconds", _field("seconds", ".2f"))
    rows = []
    for ours, theirs in PAIRS:
        if ratios := speedups(results, ours, theirs):
            groups = (
                [x for name, x in ratios.items() if name in TEXT],
                [x for name, x in ratios.items() if name not in (*TEXT, "greedy")],
            )
            means = [
                f"**{statistics.geometric_mean(group):.2f}**" if group else "" for group in groups
            ]
            rows.append(
                [
                    f"{ours} against {theirs}",
                    *(f"{ratios[name]:.2f}" if name in ratios else "" for name in results),
                    *means,
                ]
            )
    print_table(["Times as fast", *results, "mean, text", "mean, GPT-2 beams"], rows)
    for peer in ("transformers", "CTranslate2"):
        _print_measure(
            results, f"Outputs equal to those of {peer}", functools.partial(_agreement, peer)
        )
    _print_measure(results, "BLEU", _field("bleu", ".1f"))
    _print_costs(results)


def _print_costs(results):
    for title, name, form in [
        ("Compile, seconds", "compile", ".1f"),
        ("Peak memory, MB", "peak_mb", ".0f"),
        ("Scratch memory, MB", "scratch_mb", ".0f"),
        ("Threads (inter x intra)", "setting", "s"),
    ]:
        _print_measure(results, title, _field(name, form))


def draw(results, path):
    import matplotlib.pyplot as plt

    colours = {
        "transformers": "#c9c9c9",
        "CTranslate2": "#555555",
        "jaxbeam": "#1f6fb2",
    }
    figure, axes = plt.subplots(figsize=(11, 3.4), layout="constrained")
    for offset, (system, colour) in enumerate(colours.items()):
        ratios = speedups(results, system, "CTranslate2")
        places = np.array([list(results).index(name) for name in ratios]) + (offset - 1) * 0.27
        bars = axes.bar(places, list(ratios.values()), 0.25, color=colour, label=system)
        if system.startswith("jaxbeam"):
            axes.bar_label(bars, fmt="%.1f", size=9)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("speed, relative to CTranslate2")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=len(colours), frameon=False, loc="outside upper center")
    figure.savefig(path, dpi=110)
