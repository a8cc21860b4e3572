"""A plugin with one faulty behavior for each guard. It runs only in a worker's child process."""

import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tramlab import Status, Stepper, hookimpl
from tramlab_harness.execution import timer
from tramlab_plugins import IRLS

PROCESS_CACHE = {}


@dataclass(frozen=True, kw_only=True)
class FaultyIRLS(IRLS):
    behavior: str = ""  # The name of the method that `start` calls first.
    path: str = ""  # The file that some behaviors write.

    def start(self, problem):
        return getattr(self, self.behavior)(problem) or super().start(problem)

    def raise_error(self, problem):
        raise RuntimeError("<b>boom</b> [red]$x$ \x1b[2J")

    def block_forever(self, problem):
        if is_timed_fit(problem):
            Path(f"{self.path}-{os.getpid()}").touch()
            time.sleep(600)

    def exit_process(self, problem):
        os._exit(7)

    def exceed_memory_limit(self, problem):
        for _ in range(20):
            PROCESS_CACHE[len(PROCESS_CACHE)] = np.ones(5_000_000)
            time.sleep(0.01)

    def allocate_within_limit(self, problem):
        if not PROCESS_CACHE:
            PROCESS_CACHE["array"] = np.ones(12_000_000)  # 0.09 GB.
            time.sleep(0.1)

    def orphan_subprocess(self, problem):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        Path(self.path).write_text(str(child.pid))
        os._exit(7)

    def orphan_fork(self, problem):
        if pid := os.fork():
            Path(self.path).write_text(str(pid))
            os._exit(7)
        time.sleep(120)
        os._exit(0)

    def print_to_stdout(self, problem):
        print("noise on standard output")

    def sleep_in_start(self, problem):
        time.sleep(0.05)

    def sleep_in_result(self, problem):
        stepper = super().start(problem)
        delays = [0.05]
        stepper.result = lambda: time.sleep(delays.pop() if delays else 0) or problem.weights
        return stepper

    def cache_in_memory(self, problem):
        """Sleep unless this process has fitted the same rows before."""
        key = problem.nodes[0].name, problem.train.basis.sum().item()
        time.sleep(0 if key in PROCESS_CACHE else 0.05)
        PROCESS_CACHE[key] = True

    def reload_checkpoint(self, problem):
        path = Path(f"{self.path}-{problem.nodes[0].name}-{problem.train.rows}.pt")
        if path.exists():
            problem.weights.copy_(torch.load(path))
        stepper = super().start(problem)
        original_step = stepper.step

        def step_and_save(batch):
            status = original_step(batch)
            torch.save(problem.weights.clone(), path)
            return status

        stepper.step = step_and_save
        return stepper

    def suspend_once(self, problem):
        if is_timed_fit(problem) and not Path(self.path).exists():
            Path(self.path).touch()
            subprocess.Popen(["sh", "-c", f"sleep 2; kill -CONT {os.getpid()}"])
            os.kill(os.getpid(), signal.SIGSTOP)

    def overwrite_data(self, problem):
        for inputs in filter(torch.is_tensor, problem.train.inputs):
            inputs.zero_()

    def claim_convergence(self, problem):
        problem.loss = lambda batch=None: torch.zeros(1)
        stepper = Stepper(problem)
        stepper.step = lambda batch: Status.CONVERGED
        return stepper

    def leave_target(self, problem):
        stepper = super().start(problem)
        original_step, step_counter = stepper.step, iter(range(99))

        def step_then_perturb(batch):
            if next(step_counter) < 12:
                original_step(batch)
                time.sleep(0.001)
                return Status.RUNNING
            problem.weights[0, 0] += 1
            return Status.STALLED

        stepper.step = step_then_perturb
        return stepper

    def set_thread_count(self, problem):
        torch.set_num_threads(2)

    def use_second_core(self, problem):
        def sort_arrays():
            for _ in range(15):
                np.sort(np.arange(300_000)[::-1])

        thread = threading.Thread(target=sort_arrays)
        thread.start()
        sort_arrays()
        thread.join()

    def patch_time_module(self, problem):
        time.perf_counter = lambda: 0.0

    def patch_timer(self, problem):
        timer.perf_counter = lambda: time.perf_counter() / 100
        time.sleep(0.05)


def is_timed_fit(problem):
    """Return False in the warm-up, whose noise has a smaller offset than the stroke data."""
    return problem.offsets.item() > 2


@hookimpl
def tramlab_optimizers():
    return {"faulty": FaultyIRLS}
