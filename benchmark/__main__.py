"""Measure this engine beside a bare loop, DBOS, LangGraph and Absurd.

    uv run --group benchmark python -m benchmark
    uv run --group benchmark python -m benchmark throughput --systems ours bare --rounds 1

Needs Linux, a C compiler and the Postgres binaries (15 or later). Each section that is run replaces its own part of
results.json; report.md and throughput.svg are then drawn again from the whole file.
"""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path

from .chart import svg
from .report import markdown
from .results import Results
from .rig import BenchmarkError, Rig
from .sections import SECTIONS, Plan
from .setting import DATABASES, ENTRANTS, FORMS, NAMES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmark", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", default=list(SECTIONS), help=f"any of: {', '.join(SECTIONS)} (default: all)")
    add("--systems", nargs="+", choices=NAMES, default=NAMES)
    add("--databases", nargs="+", choices=DATABASES, default=DATABASES)
    add("--forms", nargs="+", choices=FORMS, default=FORMS, help="how the others call the model in `throughput`")
    add("--rounds", type=int, default=5, help="default: %(default)s")
    add("--seconds", type=float, default=2, help="start tasks for this long, then finish them (default: %(default)s)")
    add("--tasks", type=int, help="run this many tasks per measurement, instead of --seconds or a whole batch")
    add("--stored-steps", type=int, default=1_000_000, help="size of the large log (default: %(default)s)")
    add("--resume-tasks", type=int, default=10_000, help="resume this many, and a tenth of it (default: %(default)s)")
    add("--turns", type=int, default=2000, help="compare this turn with a tenth of it (default: %(default)s)")
    add("--output", type=Path, default=Path(__file__).with_name("results"), help="folder for the three files")
    add("--report-only", action="store_true", help="measure nothing; report what results.json holds")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    minimums = {"rounds": 1, "seconds": 0.1, "tasks": 1, "stored_steps": 1, "resume_tasks": 10, "turns": 40}
    for name, least in minimums.items():
        if (value := getattr(arguments, name)) is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    return arguments


def measure(arguments: argparse.Namespace, results: Results) -> None:
    entrants = [
        entrant
        for entrant in ENTRANTS
        if entrant.system in arguments.systems and entrant.database in (*arguments.databases, None)
    ]
    plan = Plan(
        entrants=entrants,
        forms=arguments.forms,
        rounds=arguments.rounds,
        seconds=arguments.seconds,
        tasks=arguments.tasks,
        stored_steps=arguments.stored_steps,
        resume_tasks=arguments.resume_tasks,
        turns=arguments.turns,
    )
    with ExitStack() as stack:
        rig = Rig(stack)
        for section in arguments.sections:
            rows = []
            for row in SECTIONS[section](rig, plan):
                rows.append(row)
                figures = (f"{name}={round(value, 2)}" for name, value in row.items() if not isinstance(value, str))
                print(f"{section}: {row['entrant']}:", row["case"], *figures, file=sys.stderr)
            if rows:
                results.replace(section, rows, rig.postgres_version)


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    results = Results(arguments.output / "results.json")
    if not arguments.report_only:
        try:
            measure(arguments, results)
        except BenchmarkError as error:
            sys.exit(f"{error} Sections that finished are kept in {results.path}.")
    (arguments.output / "report.md").write_text(markdown(results, SECTIONS))
    if results.rows("throughput"):
        (arguments.output / "throughput.svg").write_text(svg(results))
    print(markdown(results, arguments.sections), end="")


if __name__ == "__main__":
    main()
