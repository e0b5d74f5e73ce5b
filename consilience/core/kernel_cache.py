"""Where compiled kernels are kept between runs.

Numba notices a change to a kernel's own file, but not to a function or constant that it took from another. So each
module has a folder that is named by a hash of its code and all the code that it imports from its package.
"""

import ast
import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile

_DIGEST_LENGTH = 12
# Windows allows a path 259 characters. Numba's own folder and file names take up to 140 of them.
_LONGEST_FOLDER = 259 - 140


@cache
def cache_folder(module: str) -> Path | None:
    """Return the folder for the kernels of `module`, or None if there is no place to write."""
    package = module.partition(".")[0]
    root = Path(str(sys.modules[package].__file__)).parent
    code = _code_behind(module, package, root)
    digest = hashlib.sha256(module.encode() + b"".join(code[name] for name in sorted(code))).hexdigest()
    name = digest[:_DIGEST_LENGTH]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = [root / "__pycache__" / name, Path(user_cache, package, name)]
    folders.sort(key=lambda folder: len(str(folder)) > _LONGEST_FOLDER)
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        folders.insert(0, Path(chosen, name))
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
            return folder
    return None


def _code_behind(module: str, package: str, root: Path) -> dict[str, bytes]:
    """Return the source of `module`, and of each module in the package that it imports, however indirectly."""
    code, pending = {}, [module]
    while pending:
        name = pending.pop()
        top, _, rest = name.partition(".")
        path = root / f"{rest.replace('.', '/')}.py"
        if top == package and name not in code and path.is_file():
            code[name] = path.read_bytes()
            for statement in ast.parse(code[name]).body:
                if isinstance(statement, ast.ImportFrom):
                    pending += [str(statement.module), *(f"{statement.module}.{one.name}" for one in statement.names)]
                elif isinstance(statement, ast.Import):
                    pending += [one.name for one in statement.names]
    return code
