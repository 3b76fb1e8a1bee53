"""Executes the notebooks of this folder, and writes the executed copies to out/.

python -m benchmarks.notebooks [--small] [NAME ...]
"""

import argparse
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from examples.report import output

FOLDER = Path(__file__).parent
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))


def read(name, small=False):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    (size,) = (cell for cell in notebook.cells if cell.id == "size")
    size.source = f"SMALL = {small}"
    return notebook


def execute(notebook):
    """In this folder, as Jupyter would."""
    client = NotebookClient(notebook, resources={"metadata": {"path": FOLDER}})
    manager = client.create_kernel_manager()
    # An installed kernel may belong to another interpreter. With none to find, Jupyter starts this one.
    manager.kernel_spec_manager.kernel_dirs = []
    with tempfile.TemporaryDirectory() as folder:
        manager.transport, manager.ip = "ipc", f"{folder}/kernel"  # no open ports
        return client.execute()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"of {NAMES}")
    parser.add_argument("--small", action="store_true", help="a quick run, too small to bear out the text")
    args = parser.parse_args(arguments)
    for name in args.names:
        start = time.perf_counter()
        nbformat.write(execute(read(name, args.small)), path := output(f"{name}.ipynb"))
        print(f"Saved {path}, after {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
