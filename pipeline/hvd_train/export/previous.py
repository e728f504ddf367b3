"""Keeps the bundle that a retraining replaces, so that evaluation can compare the two."""

import shutil
from contextlib import suppress
from pathlib import Path

from hvd.base.errors import HVDError
from hvd.base.files import atomic_file
from hvd.bundle.manifest import (
    ACCEPTANCE_WEIGHTS,
    MANIFEST,
    TEXT_WEIGHTS,
    WARM_CACHE,
    WEIGHTS,
    Bundle,
)
from hvd_train.common.files import INTERNAL

PREVIOUS_BUNDLE = Path(INTERNAL, "previous-bundle")


def keep_previous(output: Path, new: Bundle) -> None:
    """Copies what a simulation needs of `export/`, unless `new` is the same again."""
    with suppress(HVDError):  # there is none, or it is damaged
        old = Bundle(output / "export")
        if (arrays := _arrays(old)) != _arrays(new):
            for path in (*map(old.check, arrays), old.folder / MANIFEST):
                with atomic_file(output / PREVIOUS_BUNDLE / path.name) as partial:
                    shutil.copyfile(path, partial)


def _arrays(bundle: Bundle) -> dict[str, str]:
    names = (WEIGHTS, ACCEPTANCE_WEIGHTS, TEXT_WEIGHTS, WARM_CACHE)
    return {name: sha256 for name, sha256 in bundle.manifest.sha256.items() if name in names}
