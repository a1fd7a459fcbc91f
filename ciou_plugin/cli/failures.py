"""One sentence in place of a traceback, for every failure that is not a fault of ours."""

import errno
import re

from ciou_plugin.errors import UserError

_BUILD_MMCV = "install a full mmcv built for this torch, such as `conda install -c conda-forge mmcv=2.1`."

# What a broken host raises, and the sentence for it.
_BROKEN_HOSTS = {
    r"MMCV==\S+ is used but incompatible": (
        "This MMDetection does not accept the installed mmcv: "
        "install mmcv 2.1, or the maintained fork with `pip install onedl-mmdetection onedl-mmengine`."
    ),
    r"(No module named '|import of )mmcv\._ext": (
        f"The installed mmcv is mmcv-lite, which has no compiled operators: {_BUILD_MMCV}"
    ),
    r"No module named 'mmcv'": f"MMDetection needs mmcv: {_BUILD_MMCV}",
    r"No module named 'mmengine'": "MMDetection needs MMEngine: run `pip install mmengine`.",
    r"mmcv/_ext\S*: undefined symbol": f"The installed mmcv was built for another torch: {_BUILD_MMCV}",
    r"detectron2/_C\S*: undefined symbol": (
        "The installed Detectron2 was built for another torch: "
        "build it again, or use `conda install -c conda-forge detectron2`."
    ),
    r"(No module named '|import of )(pkg_resources|distutils)": (
        "The host needs pkg_resources and distutils, which come with setuptools before version 82: "
        'run `pip install "setuptools<81"`.'
    ),
    r"'pkgutil' has no attribute 'find_loader'": "mmcv does not run on Python 3.14: use Python 3.13 or older.",
    r"Weights only load failed": (
        "This MMEngine cannot read full checkpoints on torch 2.6 or newer: "
        "if you trust the checkpoint, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
    ),
    r"'?Adafactor'? is already registered": (
        'This MMEngine is too old for torch 2.5 or newer: run `pip install "mmengine>=0.10.7"`.'
    ),
    r"numpy\.dtype size changed|numpy\.core\.multiarray failed to import|_ARRAY_API not found|Numpy is not availa": (
        'A compiled package here was built for NumPy 1, and NumPy 2 is installed: run `pip install "numpy<2"`.'
    ),
    r"albumentations is not installed": (
        "The config's Albu transform needs albumentations, which is not installed: "
        'run `pip install "albumentations<1.4"`, or take that transform out.'
    ),
    r"CUDA out of memory": "The GPU ran out of memory: lower --batch-size or the image size, or add --amp.",
}


def explain(error: BaseException) -> str | None:
    """What to tell the user, or None where the traceback is the best account."""
    link: BaseException | None = error
    while link is not None:
        for pattern, sentence in _BROKEN_HOSTS.items():
            if re.search(pattern, str(link)):
                return sentence
        if isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return "The disk is full, and files written before are whole: free some space, and go on with --resume."
        link = link.__cause__ or link.__context__
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}; check the path and its permissions."
    return None
