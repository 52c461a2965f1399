"""Run the benchmarks: all of them, or those named. Each has a process, and so its memory, to itself."""

import argparse
import subprocess
import sys
from pathlib import Path

SCRIPTS = {
    path.stem: path
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if path.stem not in ("run", "large_model")
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SCRIPTS))
    names = parser.parse_args().names or list(SCRIPTS)
    if unknown := [name for name in names if name not in SCRIPTS]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from: {', '.join(SCRIPTS)}.")
    failed = []
    for name in names:
        print(f"\n# {name}", flush=True)
        if subprocess.run([sys.executable, SCRIPTS[name]], check=False).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
