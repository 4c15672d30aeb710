"""Runs a notebook in a real Jupyter kernel."""

import os

import nbformat
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell


def run_notebook(path, folder, parameters, then=()):
    """What each code cell shows at the end, and the HTML of every redraw on the way.

    The code `parameters` is added to the cell with that tag, and `then` are more cells.
    """
    notebook, redraws = nbformat.read(path, as_version=4), []
    [tagged] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    tagged.source += f"\n{parameters}"
    notebook.cells += map(new_code_cell, then)

    class Client(NotebookClient):
        def process_message(self, message, *others):
            if message["msg_type"] == "update_display_data":
                redraws.append(message["content"]["data"].get("text/html", ""))
            return super().process_message(message, *others)

    Client(notebook, timeout=None).execute(cwd=str(folder), env={**os.environ, "IPYTHONDIR": str(folder)})
    shown = [
        [output.get("data") or {"text/plain": output.text} for output in cell.outputs]
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]
    return shown, redraws
