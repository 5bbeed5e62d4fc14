"""Example simulation results, each a pressure file and a flow file for `flow.read`."""

import os
from importlib.resources import files
from pathlib import Path

from bayes_cardio.errors import BayesCardioError, require
from bayes_cardio.io import caches
from bayes_cardio.io.files import expand_path, is_writable_directory

AORTA_URL = (
    "https://raw.githubusercontent.com/daneschi/berkeleytutorial/"
    "61d1c352e13e81f31225e1c2a24a97f89dda9ae7/tutorial/01_sparseRegression/"
)
AORTA_CHECKSUMS = {
    "Pgeneral": "c777239521799fc167353c36c21bd2242346817bebe57513a5de3b543d01592b",
    "Qgeneral": "e54f366c949ee990001063ab68d052611f82cc3f34bb06e94c0b73049ef11308",
}


def aorta() -> tuple[Path, Path]:
    """Fetch a 3D abdominal aorta with 20 faces, from Daniele E. Schiavazzi's tutorial.

    The files (MIT licence) are downloaded once and verified by checksum. They are stored in the
    directory that the environment variable ``BAYES_CARDIO_DATA`` names, or else in the user's
    cache directory.

    Returns:
        The paths of the pressure file and the flow file.
    """
    import pooch

    directory = expand_path(os.environ.get("BAYES_CARDIO_DATA") or _get_cache_directory())
    for name, checksum in AORTA_CHECKSUMS.items():
        # Every run's files have these names, and pooch would overwrite one that does not match.
        path = directory / name
        require(
            not path.is_file() or pooch.file_hash(str(path)) == checksum,
            f"{path} is not the aorta's file: its checksum differs. "
            "Move it, or set BAYES_CARDIO_DATA to another directory.",
        )
    try:
        pressure_path, flow_path = (
            Path(pooch.retrieve(AORTA_URL + name, checksum, fname=name, path=directory))
            for name, checksum in AORTA_CHECKSUMS.items()
        )
    except (OSError, ValueError) as error:
        raise BayesCardioError(
            f"Cannot fetch the aorta into {directory}: {error}. Download Pgeneral and Qgeneral "
            f"from {AORTA_URL} and set BAYES_CARDIO_DATA to their directory."
        ) from error
    return pressure_path, flow_path


def synthetic_aorta() -> tuple[Path, Path]:
    """Locate a synthetic aorta with 20 faces and 7 cycles, which is installed with the package.

    Returns:
        The paths of the pressure file and the flow file.
    """
    directory = Path(str(files("bayes_cardio.data")))
    return directory / "synthetic_PGeneral", directory / "synthetic_QGeneral"


def _get_cache_directory() -> Path:
    """Return the user's cache directory if it is usable, or else a temporary one."""
    import pooch

    directory = Path(pooch.os_cache("bayes_cardio"))
    is_downloaded = all((directory / name).is_file() for name in AORTA_CHECKSUMS)
    if is_downloaded or is_writable_directory(directory):
        return directory
    return caches.get_private_directory() / "aorta"
