"""Lists the benchmarks, runs one with its options, or runs `all`. Exits with status 1 if a target is missed."""

import argparse
import ast
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

from rl_bridge._tools.cli.bench import app

_FOLDER = Path(__file__).parent


def benchmarks() -> dict[str, tuple[str, list[str]]]:
    """Each one's summary, and its command. Any module here that can be run is one."""
    found = {}
    for function in (command.callback for command in app.registered_commands):
        program = [
            sys.executable,
            "-c",
            "from rl_bridge._tools.cli import main; main()",
            "bench",
            function.__name__,
            "--check",
        ]
        found[function.__name__] = inspect.getdoc(function), program
    for file in sorted({*_FOLDER.glob("*.py"), *_FOLDER.glob("*/__main__.py")} - {Path(__file__)}):
        if 'if __name__ == "__main__"' in (source := file.read_text()):
            name = file.parent.name if file.stem == "__main__" else file.stem
            python = shlex.quote(sys.executable)
            if own := re.search(r'^ENVIRONMENT = "(.+)"', source, re.MULTILINE):  # it needs an engine
                python = f"make -s .venv-{own[1]}/ready && tests/engines/run.sh .venv-{own[1]}/bin/python"
            found[name] = (
                ast.get_docstring(ast.parse(source)),
                ["sh", "-c", f'{python} -m bench.{name} "$@"', "sh"],
            )
    return found


def main() -> None:
    known = benchmarks()
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("name", nargs="?", choices=[*known, "all"])
    parser.add_argument("options", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.name is None:
        for name, (summary, _) in known.items():
            print(f"{name:<12}{summary.splitlines()[0]}")
        return
    failed = []
    for name in known if args.name == "all" else [args.name]:
        print(f"== {name}", file=sys.stderr, flush=True)
        if subprocess.run([*known[name][1], *args.options], cwd=_FOLDER.parent).returncode:
            failed.append(name)
    sys.exit(f"failed, or missed a target: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
