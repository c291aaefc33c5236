"""The `lightning-graphviz` command. Exit status 0: fine or same; 1: differences or warnings; 2: could not run.

Each command imports what only it needs, so that `show` answers at once.
"""

import argparse
import gc
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import msgspec

from .findings import Ignore, checked_entries, judge_saved
from .outputs.history_table import history_table
from .outputs.report import capture_tables, graph_line, run_findings, summary_json
from .outputs.terminal import print_line, print_progress, print_sentence, print_table, terminal_width
from .storage.load import Opened, load, locate, open_run, open_runs
from .storage.runs import Damage
from .values.errors import GraphError, explain
from .values.graph import Capture, Finding
from .values.text import listing


def _print_error(error: Exception) -> None:
    print_line(f"lightning-graphviz: {explain(error)}", stream=sys.stderr)


def _print_damage(damage: Sequence[Damage]) -> None:
    for one in damage:
        print_line(f"warning: passed over {one}", "warning", sys.stderr)


def _has_warning(findings: Sequence[Finding]) -> bool:
    return any(finding.severity == "warning" for finding in findings)


def _judged(opened: Opened) -> tuple[Capture, list[Finding]]:
    captures = list(map(judge_saved, opened.run.captures))
    return captures[opened.named], run_findings(captures)


def _print_findings(capture: Capture, findings: Sequence[Finding], damage: Sequence[Damage]) -> None:
    if not _has_warning(findings):
        print_line("No warnings in the files that could be read." if damage else "No warnings.")
    for finding in findings:
        when = f"step {finding.step}: " if capture.observed or finding.step else ""
        print_sentence(f"{when}{finding.severity} {finding}", finding.severity)
    for limit in capture.limits:
        print_sentence(limit, "note")


def _show(args: argparse.Namespace) -> int:
    opened = open_run(args.path)
    run = opened.run
    capture, findings = _judged(opened)
    _print_damage(opened.damage)
    status = 2 if opened.damage else 0
    if args.json:
        whole_run = {
            "run": {"identity": run.identity, "name": opened.name, "note": opened.note},
            "captures": [one.step for one in run.captures],
            "history": {"series": [], **msgspec.to_builtins(run.history)},
            "damaged_files": {str(file): reason for file, reason in opened.damage},
        }
        print(json.dumps(summary_json(capture, findings) | whole_run, indent=2))
        return status
    if opened.note:
        print_sentence(opened.note)
    _print_findings(capture, findings, opened.damage)
    print_line()
    whole = run.with_all_losses(capture)
    tables = [history_table(run.history, terminal_width()), *capture_tables(whole, run, memory=args.memory)]
    for table in filter(None, tables):
        print_line(table.title, "bold")
        print_table([table.header, *table.rows])
    if args.memory and not any(sum(graph.storages) for graph in whole.graphs):
        print_line("No memory was seen to be saved for backward.", "note")
    print_line(f"step {capture.step}, fingerprint {capture.fingerprint}", "bold")
    for graph in whole.graphs:
        print_line(f"  {graph_line(graph)}")
    if others := [str(one.step) for index, one in enumerate(run.captures) if index != opened.named]:
        print_line(f"  also captured at step {listing(others, 12)}")
    return status


def _check(args: argparse.Namespace) -> int:
    ignore = Ignore(checked_entries(args.ignore))
    is_warned = is_incomplete = False
    for opened in open_runs(args.paths):
        if isinstance(opened, GraphError):
            _print_error(opened)
            is_incomplete = True
            continue
        if opened.note:
            print_line(opened.note, "bold")
        capture, findings = _judged(opened)
        findings = [finding for finding in findings if not ignore.drops(finding)]
        _print_damage(opened.damage)
        _print_findings(capture, findings, opened.damage)
        is_warned |= _has_warning(findings)
        is_incomplete |= bool(opened.damage)
    if is_warned:
        return 1
    return 2 if is_incomplete else 0


def _of_one_run(path: str) -> str:
    """The path; or, if it holds several runs, that of the latest, which is told."""
    file, note = locate(path)
    if not note:
        return path
    print_line(note, stream=sys.stderr)
    return str(file)


def _render(args: argparse.Namespace) -> int:
    view = {name: getattr(args, name) for name in ("module", "depth", "max_boxes", "complete", "color")}
    capture = load(_of_one_run(args.path))
    if args.loss or len(capture.graphs) == 1 or args.output.lower().endswith(".json"):
        capture.save(args.output, loss=args.loss, **view)
        return 0
    capture.save(args.output, loss=capture.graphs[0].name, **view)
    others = ", ".join(graph.name for graph in capture.graphs[1:])
    print_line(f"Drew the loss {capture.graphs[0].name}. With --loss, choose another: {others}", stream=sys.stderr)
    return 0


def _diff(args: argparse.Namespace) -> int:
    from .compare import diff
    from .outputs import diff_report

    changes = diff(_of_one_run(args.a), _of_one_run(args.b), settings=args.settings, numbers=args.numbers)
    if args.output:
        changes.save(args.output)
    if args.json:
        print(json.dumps(diff_report.to_json(changes), indent=2))
    else:
        print_line(changes.headline, "bold")
        for kind, text in changes.lines():
            print_line(f"  {text}", kind)
    return 1 if changes else 0


def _runs(args: argparse.Namespace) -> int:
    from .compare.sweep import sweep, varying_settings
    from .outputs.sweep_report import print_sweep, sweep_json

    found = sweep(args.logdir, print_progress)
    for name, reason in found.damaged.items():
        print_line(f"warning: passed over {name}: {reason}", "warning", sys.stderr)
    _print_damage(found.damaged_files)
    if not found.groups:
        raise GraphError(f"no run in {args.logdir} could be read")
    varying = varying_settings(found.groups)
    if args.json:
        print(json.dumps(sweep_json(found, varying), indent=2))
    else:
        print_sweep(found.groups, varying)
    have_parted = any(run.numbers and run.numbers.parted for run in found.runs)
    if len(found.groups) > 1 or (args.settings and varying) or (args.numbers and have_parted):
        return 1
    if args.numbers and (run := next((run for run in found.runs if run.obstacle), None)):
        raise GraphError(f"the numbers of {run.name} can't be compared, as {run.obstacle}")
    return 0


def _view(args: argparse.Namespace) -> int:
    from .outputs.page.serve import serve

    serve(args.path, args.port, browse=not args.no_browser)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-graphviz", description="Read, draw and compare saved autograd graphs."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, about: str, *places: str, as_json: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=about)
        sub.set_defaults(run=run)
        for place in places:
            kinds = "a folder of runs" if place == "logdir" else "a run folder, a file in it, or a torchviz file"
            sub.add_argument(place, metavar=place.upper(), help=kinds)
        if as_json:
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    show = command("show", _show, "the findings, how the run went, and what trains what", "path", as_json=True)
    show.add_argument("--memory", action="store_true", help="also the memory that is saved for backward")
    check = command("check", _check, "findings only; exits 1 on a warning")
    check.add_argument("paths", nargs="+", metavar="PATH", help="a run, a folder of runs, or a torchviz file")
    about = "a finding's code, or a glob pattern for modules; may be repeated"
    check.add_argument("--ignore", action="append", default=[], metavar="PATTERN", help=about)
    render = command("render", _render, "draw any view from the record", "path")
    render.add_argument("-o", "--output", required=True, metavar="FILE", help=".svg, .png, .pdf, .dot or .json")
    render.add_argument("--loss", help="which loss, where there are several")
    render.add_argument("--module", help="draw only this module")
    render.add_argument("--depth", type=int, help="open modules down to this depth")
    render.add_argument("--max-boxes", type=int, help="the budget (default: 60)")
    render.add_argument("--complete", action="store_true", help="draw every node, as torchviz does")
    render.add_argument("--color", default="kind", help="what the colours show: kind, gradient or memory")
    compare = command("diff", _diff, "what changed from A to B; exits 1 if the graph did", "a", "b", as_json=True)
    compare.add_argument("-o", "--output", metavar="FILE", help="a picture (.svg, .png, .pdf) or a report (.html)")
    compare.add_argument("--settings", action="store_true", help="count a changed setting as a difference")
    compare.add_argument("--numbers", action="store_true", help="count it as a difference if the runs' numbers part")
    about = "which runs share a graph, where they part, and the settings that vary; exits 1 if the graphs differ"
    runs = command("runs", _runs, about, "logdir", as_json=True)
    runs.add_argument("--settings", action="store_true", help="also exit 1 if a setting varies")
    runs.add_argument("--numbers", action="store_true", help="also exit 1 if a run parts from its group's first")
    view = command("view", _view, "explore saved graphs in a browser", "path")
    view.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: any free one)")
    view.add_argument("--no-browser", action="store_true", help="only print the address")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # a traceback would exit 1, which means "differences"
        _print_error(error)
        return 2
    return status


def run() -> NoReturn:
    """As a program. A large graph is millions of objects and no garbage, so the collector need hardly look."""
    gc.set_threshold(1_000_000)
    sys.exit(main())
