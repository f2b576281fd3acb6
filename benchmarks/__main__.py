"""Prints the table of `docs/performance.md`. It needs Linux, make, and a machine at rest."""

import compileall
import sysconfig
from pathlib import Path

import click

import dagdispatch
from benchmarks import (
    against_peers,
    cache,
    commands,
    dashboard,
    delay,
    features,
    idle,
    in_use,
    output,
    over_time,
    placement,
    scale,
    shipping,
)
from benchmarks.chart import chart

PARTS = {
    "shapes": against_peers.shapes,
    "efficiency": against_peers.efficiency,
    "processes": against_peers.processes,
    "uses": in_use.uses,
    "scripts": in_use.scripts,
    "fleet": in_use.large_fleet,
    "file": in_use.large_file,
    "sizes": scale.sizes,
    "growth": scale.growth,
    "idle": idle.idle,
    "neighbour": scale.neighbour,
    "hidden": features.hidden,
    "local": commands.local_start,
    "forecast": commands.forecast,
    "delay": delay.delayed,
    "commands": commands.commands,
    "library": commands.library,
    "shipping": shipping.shipping,
    "cache": cache.cache,
    "placement": placement.placement,
    "output": output.output,
    "time": over_time.over_time,
    "dashboard": dashboard.dashboard,
    "features": features.features,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--chart", "chart_path", type=Path, help="Draw the five shapes into this SVG file.")
def main(parts: tuple[str, ...], chart_path: Path | None) -> None:
    # As after `pip install`: with no bytecode, start-up times would measure the compiler.
    for folder in *dagdispatch.__path__, sysconfig.get_path("purelib"):
        compileall.compile_dir(folder, quiet=2)
    print("| work | dagdispatch | beside it | ratio | target | met |\n" + "|---" * 6 + "|")
    missed = 0
    for part in parts or PARTS:
        for *cells, met in PARTS[part]():
            missed += met is False
            print(
                "|",
                " | ".join([*cells, {True: "yes", False: "**no**", None: ""}[met]]),
                "|",
                flush=True,
            )
    if chart_path and against_peers.rates:
        chart_path.write_text(chart(against_peers.rates))
    raise SystemExit(1 if missed else 0)


if __name__ == "__main__":
    main()
