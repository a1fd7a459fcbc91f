"""Running the simulation, and saving its figures and pictures."""

from pathlib import Path
from typing import Any

from ciou_plugin.engine import folders
from ciou_plugin.experiments.simulate.cases import simulate
from ciou_plugin.experiments.simulate.pictures import PICTURES
from ciou_plugin.files import write_stored


def run(points: int, published: bool, work_dir: Path | None) -> dict[str, Any]:
    """Returns what simulation.json holds. `mean_error` has a value for the start and one for each step."""
    folder = folders.fresh(work_dir, folders.WORK_DIRS / "simulate")
    simulation = simulate(points, published)
    for name, draw in PICTURES.items():
        draw(simulation, folder / name)
    summary = {
        "gradients": "published" if published else "true",
        "cases": simulation.cases,
        "total_error": {name: float(curve[-1]) for name, curve in simulation.curves.items()},
        "mean_error": {name: (curve / simulation.cases).tolist() for name, curve in simulation.curves.items()},
        "work_dir": str(folder),
        "pictures": list(PICTURES),
    }
    write_stored(folder / "simulation.json", summary)
    return summary
