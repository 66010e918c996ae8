"""Runs an exported folder's bison.mjs in Node, with packages that are installed already."""

import json
import logging
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etils import epath

_log = logging.getLogger(__name__)

_TIME_LIMIT_SECONDS = 600
_MAX_LOGGED_CHARACTERS = 500
_ROOT_USER = 0

# It follows the text of bison.mjs, and gives a list with the value of `expression` for each text.
_SCRIPT = """
const checkedModel = await load({folder});
const values = [];
for (const text of {texts}) values.push(await (async (model) => {expression})(checkedModel));
console.log(JSON.stringify(values));
"""


class NodeError(Exception):
    """Node is not there, or did not run the model. The message says which."""


class NodeModel:
    """Each call starts Node anew. Nothing is installed, and nothing is written."""

    def __init__(self, folder: epath.Path) -> None:
        node = shutil.which("node")
        if not node:
            raise NodeError("there was no Node")
        self._node = node
        self._folder = Path(folder)
        self._project = _folder_with_packages(self._folder)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._evaluate("model.codec.encode(text)", texts)

    def generate(self, sources: Sequence[str]) -> list[str]:
        return self._evaluate("(await model.generate([text]))[0].text", sources)

    def write(self, piece: str) -> list[int]:
        """Returns the codes of the output for one piece."""
        [codes] = self._evaluate("(await model.write(text)).codes", [piece])
        return list(codes)

    def _evaluate(self, expression: str, texts: Sequence[str]) -> list[Any]:
        script = _SCRIPT.format(
            folder=json.dumps(str(self._folder)),
            texts=json.dumps(list(texts)),
            expression=expression,
        )
        try:
            # A program on the standard input finds its packages from the current folder.
            process = subprocess.run(
                [self._node, "--input-type=module"],
                input=(self._folder / "bison.mjs").read_bytes() + script.encode(),
                cwd=self._project,
                capture_output=True,
                timeout=_TIME_LIMIT_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise NodeError(f"Node took more than {_TIME_LIMIT_SECONDS} s") from error
        if process.returncode:
            said = process.stderr.decode(errors="replace").strip()[-_MAX_LOGGED_CHARACTERS:]
            _log.warning("%s failed with the packages in %s: %s", self._node, self._project, said)
            raise NodeError("it did not run with the Node and the packages that were found")
        return list(json.loads(process.stdout))


def _folder_with_packages(export: Path) -> Path:
    """Returns the first folder with the packages, from the export up or from the current one up."""
    packages = json.loads((export / "package.json").read_bytes())["dependencies"]
    # Anyone may have put code into a folder like /tmp, and the user has not asked to run it.
    owners = (export.stat().st_uid, _ROOT_USER)
    for folder in (*export.parents, Path.cwd(), *Path.cwd().parents):
        paths = [folder / "node_modules" / package for package in packages]
        if all(os.path.exists(path) and path.stat().st_uid in owners for path in paths):
            return folder
    raise NodeError(f"{' and '.join(packages)} were in no node_modules nearby")
