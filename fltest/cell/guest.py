"""`python guest.py PLACES ARGUMENTS…` is `python -m fltest.cell ARGUMENTS…` in an environment that lacks FLTest.

PLACES is JSON: FLTest's own files, and the packages that a cell needs, of which only the missing ones are linked in.
"""

import importlib.util
import json
import os
import runpy
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    own, needed = json.loads(sys.argv.pop(1))
    with tempfile.TemporaryDirectory() as links:
        for place in map(Path, (*own, *needed)):
            if str(place) in own or not importlib.util.find_spec(place.stem):
                Path(links, place.name).symlink_to(place)
        sys.path.insert(0, links)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [links, os.environ.get("PYTHONPATH")]))
        runpy.run_module("fltest.cell", run_name="__main__")
