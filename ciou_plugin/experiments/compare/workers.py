"""Doing a comparison's runs side by side, in processes that each import the host once.

Every run is in a worker, with a fixed number of threads, so its result does not depend on how many run beside it.
"""

import gc
import time
from collections import deque
from concurrent.futures import Future, as_completed
from typing import Any

from loky import cpu_count

from ciou_plugin import progress
from ciou_plugin.engine.detector import Detector
from ciou_plugin.engine.devices import visible_gpus
from ciou_plugin.engine.processes import result_of, start_worker
from ciou_plugin.engine.scoring import score_detector
from ciou_plugin.engine.train import train_on
from ciou_plugin.errors import Diverged, UserError
from ciou_plugin.experiments.compare.rows import DIVERGED, Row, inputs_of
from ciou_plugin.files import write_stored


def _run(row: Row, seed: int) -> None:
    """In a worker, which sees only its own GPU."""
    gc.collect()  # the last run's trainer is in a cycle, and would keep its model and data loaders
    progress.prefix = f"[{row.title(seed)}] "
    model, (folder, *inner) = row.model, row.folders(seed)
    if [config.text for config in model.configs] != row.texts or inputs_of(model.config) != row.inputs:
        raise UserError("Its config, code or initial weights changed after the comparison began: start it again.")
    amp, copies = row.design.amp, row.root / "clean_images"
    try:
        run = train_on(model.config, row.splits, folder, seed=seed, resume=True, amp=amp, copies=copies)
        if model.ours:
            detector = Detector(model.ours, run.checkpoint, model.ours.summary.device)
            score_detector(detector, run.dataset).saved(inner[0])
    except Diverged as error:
        progress.note(str(error))
        write_stored(folder / DIVERGED, {"reason": str(error)})


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds > 5400 else f"{max(seconds / 60, 1):.0f} min"


def run_seeds(rows: list[Row], seeds: range) -> float:
    """Do the runs that are not finished, by default one on each GPU or core. Returns the seconds that each added."""
    # They go seed by seed, so that an interruption leaves whole pairs.
    waiting = deque((row, seed) for seed in seeds for row in rows if not row.is_finished(seed))
    total, wanted, design = len(waiting), len(rows) * len(seeds), rows[0].design
    if total < wanted:
        progress.note(f"{wanted - total} of {wanted} runs are already finished, and are kept.")
    if not waiting:
        return 0.0
    gpus, started = visible_gpus(design.device), time.monotonic()
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(design.threads))
    count = min(design.jobs or len(gpus) or max(cpu_count() // design.threads, 1), total)
    progress.note(f"Runs to do: {total}, {count} at a time, in {rows[0].root}")
    workers: dict[int, Any] = {}
    running: dict[Future, tuple[int, Row, int]] = {}
    idle = list(range(count))  # the places, each of which keeps to one GPU
    try:
        for done in range(1, total + 1):
            while idle and waiting:
                place, (row, seed) = idle.pop(0), waiting.popleft()
                if place not in workers:
                    gpu = gpus[place % len(gpus)] if gpus else ""
                    workers[place] = start_worker(CUDA_VISIBLE_DEVICES=gpu, **threads)
                running[workers[place].submit(_run, row, seed)] = place, row, seed
            future = next(as_completed(running))
            place, row, seed = running.pop(future)
            try:
                result_of(future, "repeat this with a lower `jobs`, and it goes on from where it stopped")
            except UserError as error:
                raise UserError(f"{row.title(seed)}: {error}") from None
            pace = (time.monotonic() - started) / max(done, count)
            left = f". About {duration(pace * (total - done))} left" * (done < total)
            outcome = "Diverged" if row.divergence(seed) else "Finished"
            progress.note(f"{outcome}, {done} of {total}: {row.title(seed)}{left}")
            if not waiting or waiting[0][0].code != row.code:
                workers.pop(place).shutdown(kill_workers=True)
            idle.append(place)
    finally:
        for worker in workers.values():
            worker.shutdown(kill_workers=True)
    return pace
