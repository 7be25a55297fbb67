"""Prints samples side by side."""

import statistics


def percentile(samples, fraction):
    return sorted(samples)[min(len(samples) - 1, int(len(samples) * fraction))]


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(samples):
    if not samples:
        return "never"
    median = number(statistics.median(samples))
    return median if len(samples) == 1 else f"{median} (p99 {number(percentile(samples, 0.99))}, n={len(samples)})"


def print_comparison(results):
    """`results` maps each contender, ours first, to its samples by measure. Lower is better."""
    ours, *peers = results
    rows = [["measure", ours, *(heading for peer in peers for heading in (peer, "ratio"))]]
    for measure, samples in results[ours].items():
        row = [measure, _cell(samples)]
        for peer in peers:
            theirs = results[peer].get(measure)
            comparable = theirs and samples and statistics.median(samples)
            row += [
                _cell(theirs),
                number(statistics.median(theirs) / statistics.median(samples)) if comparable else "-",
            ]
        rows.append(row)
    print_table(rows)


def print_table(rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
