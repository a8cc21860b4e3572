"""`RetryPolicy`, on scripted measurements."""

from dataclasses import replace

import numpy as np
import pytest

from tramlab_harness.execution.jobs import Job, Measurement, RunConfig, Snapshot
from tramlab_harness.execution.recipes import PackedRecipe
from tramlab_harness.execution.supervisor import RunSuspendedError
from tramlab_harness.execution.worker import NONDETERMINISTIC_REASON, RetryPolicy
from tramlab_harness.storage.schema import RunStatus

JOB = Job(None, RunConfig("irls", PackedRecipe("irls")), seed=0, budget_s=9, memory_gb=1)
WORK_JOB = replace(JOB, budget_work=1e6)
SUSPENDED = None


def make_measurement(sleep_s=0.0, waited_s=0.0, weight=0.0, work=10, fault=None):
    """Return a fit of one CPU second that also slept and waited in the run queue."""
    snapshots = [
        Snapshot(0.5, work, [1], np.array([weight])),
        Snapshot(1.0, 20, [2], np.array([sleep_s])),  # The last one may differ between attempts.
    ]
    return Measurement(fault, total_s=1 + sleep_s, cpu_s=1, waited_s=waited_s, snapshots=snapshots)


class ScriptedRunner:
    """Has a `policy` whose attempts return scripted measurements."""

    def __init__(self):
        self.policy = RetryPolicy(self._run_once)
        self.pending, self.jobs = [], []

    def _run_once(self, job):
        self.jobs.append(job)
        measurement = self.pending.pop(0)
        if measurement is SUSPENDED:
            raise RunSuspendedError
        return measurement

    def measure_job(self, *attempts, job=JOB):
        """Return the policy's measurement of `job`, which must use exactly `attempts`."""
        self.pending = list(attempts)
        measurement = self.policy.measure_job(job)
        assert not self.pending
        return measurement


@pytest.fixture
def runner():
    return ScriptedRunner()


@pytest.mark.parametrize(
    "attempt",
    [
        make_measurement(),
        make_measurement(sleep_s=0.255),
        Measurement(RunStatus.ERROR),
        Measurement(RunStatus.TIMEOUT),
    ],
    ids=["no idle time", "below threshold", "error", "timeout"],
)
def test_run_without_stall_is_not_retried(runner, attempt):
    assert runner.measure_job(attempt) is attempt


@pytest.mark.parametrize("idle_time", [{"sleep_s": 0.265}, {"waited_s": 0.265}])
def test_stalled_run_is_replaced_by_retry(runner, idle_time):
    retry = make_measurement()
    assert runner.measure_job(make_measurement(**idle_time), retry) is retry
    assert retry.fault is None


def test_first_attempt_is_kept_if_retry_stalls_longer(runner):
    first = make_measurement(sleep_s=1)
    assert runner.measure_job(first, make_measurement(sleep_s=2)) is first


def test_work_metric_retries_after_sleep_but_not_after_run_queue_wait(runner):
    runner.measure_job(make_measurement(waited_s=5), job=WORK_JOB)
    runner.measure_job(make_measurement(sleep_s=5), make_measurement(), job=WORK_JOB)


def test_busy_machine_disables_retries_until_a_run_does_not_wait(runner):
    waiting = make_measurement(waited_s=1)
    runner.measure_job(waiting, waiting)
    runner.measure_job(waiting)
    runner.measure_job(waiting)
    runner.measure_job(make_measurement())
    runner.measure_job(waiting, make_measurement())
    runner.measure_job(waiting, make_measurement())


def test_sleeping_recipe_does_not_mark_machine_as_busy(runner):
    runner.measure_job(make_measurement(sleep_s=1), make_measurement(sleep_s=1))
    runner.measure_job(make_measurement(waited_s=1), make_measurement())


@pytest.mark.parametrize("retry_fault", [None, RunStatus.INVALID])
def test_invalid_run_is_retried_once(runner, retry_fault):
    retry = make_measurement(fault=retry_fault)
    assert runner.measure_job(make_measurement(fault=RunStatus.INVALID), retry) is retry
    assert retry.fault is retry_fault


@pytest.mark.parametrize("first", [{"sleep_s": 1}, {"fault": RunStatus.INVALID}])
@pytest.mark.parametrize("difference", [{"weight": 0.01}, {"work": 11}])
def test_retry_with_other_snapshots_is_invalid(runner, first, difference):
    measurement = runner.measure_job(make_measurement(**first), make_measurement(**difference))
    assert (measurement.fault, measurement.reason) == (RunStatus.INVALID, NONDETERMINISTIC_REASON)


def test_retry_may_differ_by_rounding(runner):
    attempts = make_measurement(sleep_s=1), make_measurement(weight=1e-5)
    assert runner.measure_job(*attempts).fault is None


@pytest.mark.parametrize("setting", [{"torch_threads": 2}, {"node_threads": 2}, {"device": "cuda"}])
def test_parallel_run_need_not_be_deterministic(runner, setting):
    job = replace(JOB, config=replace(JOB.config, **setting))
    attempts = make_measurement(sleep_s=1), make_measurement(weight=1)
    measurement = runner.measure_job(*attempts, job=job)
    runner.policy.audit_determinism(job, measurement, work=10)
    assert measurement.fault is None
    assert len(runner.jobs) == 2


def test_suspended_run_is_attempted_ten_times(runner):
    last = make_measurement()
    assert runner.measure_job(*[SUSPENDED] * 9, last) is last
    measurement = runner.measure_job(*[SUSPENDED] * 10)
    assert measurement.fault is RunStatus.TIMEOUT
    assert "stopped 10 times" in measurement.reason


@pytest.mark.parametrize(("weight", "expected_fault"), [(0, None), (1, RunStatus.INVALID)])
def test_audit_repeats_run_up_to_given_work(runner, weight, expected_fault):
    measurement, runner.pending = make_measurement(), [make_measurement(weight=weight)]
    runner.policy.audit_determinism(JOB, measurement, work=15)
    assert [job.budget_work for job in runner.jobs] == [15]
    assert measurement.fault is expected_fault
