"""From a checkpoint as the user names it, by path, work folder, web address or `zoo`, to a file on this disk."""

import hashlib
import re
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from ciou_plugin.data.cache import cache_folder
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.checkpoints import find_last
from ciou_plugin.hosts.config import Config, PathLike
from ciou_plugin.hosts.discovery import load_config
from ciou_plugin.progress import note

ZOO = "zoo"
# The keys that say which backbone a config has.
BACKBONE = re.compile(r"backbone\.(type|name|depth|arch|\w+en_factor)$|RESNETS\.DEPTH", re.I)


def find_weights(config: Config, name: PathLike) -> Path:
    """A download is kept in the user's cache, and is made only once."""
    if name == ZOO and not Path(ZOO).is_file():
        if not (address := zoo_weights(config)):
            raise UserError(
                f"The model zoo lists no weights for {config.path.name}, or for the stock config that it builds on: "
                "give a checkpoint's path or address in place of zoo."
            )
        note(f"The model zoo's weights for {config.path.name} are {address}")
        name = address
    if isinstance(name, str) and name.lower().startswith(("http://", "https://")):
        from ciou_plugin.data.download import download_file

        # The file keeps its name, by whose ending Detectron2 tells its format.
        file = PurePosixPath(urlsplit(name).path).name.lstrip(".")[-100:] or "weights.pth"
        path = cache_folder() / "checkpoints" / hashlib.sha256(name.encode()).hexdigest()[:16] / file
        download_file(name, path)
        return path
    path = Path(name).expanduser()
    if path.is_dir() and (path := find_last(path) or path).is_file():
        note(f"The last checkpoint in {name} is {path}")
    if not path.is_file():
        raise UserError(
            f"The checkpoint {name} is not a file: give a .pth or .pkl file, its work folder, its http(s) address, "
            "or zoo."
        )
    return path


def zoo_weights(config: Config) -> str | None:
    """The address that the model zoo lists for this config, or for the stock one whose backbone it keeps."""
    for path in config.files:
        if path.is_relative_to(config.zoo) and (address := config.listed_weights(path)):
            ours, stock = config.values(), load_config(path).values()
            same = all(ours.get(key) == value for key, value in stock.items() if BACKBONE.search(key))
            return address if same else None
    return None
