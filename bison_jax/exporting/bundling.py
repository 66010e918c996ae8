"""Makes the exported bison.py stand alone, by pasting in the modules of this package that it uses.

The result is one file that imports nothing from its folder, so it cannot clash with an installed
bison_jax or with another exported model. Its modules share one namespace, which sets some rules
for them. The tests of the export check them.

- They import from this package only as `from bison_jax.folder.module import name`, without `as`.
- No two of them define the same name, even a private one.
- Besides, they import only the standard library and what portable/requirements.txt lists.
- They run on Python 3.10, which is older than the rest of this package needs.
"""

import re
from importlib import resources

_PROGRAM = "bison_jax.exporting.portable.bison"
# The imported names stand either in brackets, over any number of lines, or on the rest of the line.
_PACKAGE_IMPORT = re.compile(
    r"^from (?P<module>bison_jax[\w.]+) import (?:\([^)]*\)|.*)\n", re.MULTILINE
)


def standalone_program() -> str:
    """Returns the text of the exported bison.py."""
    return _with_imports_pasted(_PROGRAM, pasted=set())


def _with_imports_pasted(module: str, pasted: set[str]) -> str:
    """Returns a module's source, with each module's text in the place of its first import."""

    def paste(statement: re.Match[str]) -> str:
        imported = statement["module"]
        if imported in pasted:
            return ""
        pasted.add(imported)
        source = _with_imports_pasted(imported, pasted)
        return f"# ---- Start of {imported} ----\n{source}\n\n# ---- End of {imported} ----\n\n"

    package, _, name = module.rpartition(".")
    file = resources.files(package) / f"{name}.py"
    return _PACKAGE_IMPORT.sub(paste, file.read_text(encoding="utf-8"))
