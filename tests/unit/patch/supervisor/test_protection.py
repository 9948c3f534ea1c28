"""The early warning, with the pod's clock moved on by hand."""

import pytest

from hyperpod_graceful_patch.protocol.rank_link import Announce, Imported, StartupWarning
from hyperpod_graceful_patch.protocol.records import Protection
from tests.support.fake_pod import OBEYS, SAVES, soon


def after(seconds, pod):
    pod.skipped += seconds
    pod.supervisor.tick()
    return pod.supervisor.protection.current


@pytest.mark.parametrize(("script", "protected"), [(OBEYS, False), (SAVES, True)])
def test_only_ranks_with_no_handler_are_warned_of_and_only_once(pod, capfd, script, protected):
    training = pod().begin(script)
    assert after(20, training) is None
    assert [after(30, training).protected for _ in range(2)] == [protected] * 2
    assert training.state.report.protection.protected == protected
    assert capfd.readouterr().out.count("not protected: the ranks have no handler") == (not protected)


def test_ranks_that_are_still_importing_are_not_warned_of_for_ten_minutes(pod):
    loading = pod().begin(OBEYS)
    for _ in range(28):
        loading.rank().says(Announce("importing"))
        assert after(20, loading) is None
    loading.rank().says(Announce("importing"))
    assert after(41, loading).protected is False


def test_a_framework_may_take_its_time_to_load_a_model(pod):
    loading = pod(checkpoint=True).begin(OBEYS)
    loading.rank().says(Imported("transformers"))
    assert (after(500, loading), after(101, loading).protected) == (None, False)


def test_the_warning_is_withdrawn_when_the_ranks_enter_their_loop(pod, capfd):
    slow = pod(checkpoint=True).begin(OBEYS)
    assert after(50, slow).protected is False
    slow.rank().trains().trains()
    assert slow.state.report.protection == Protection(True, "transformers")
    assert capfd.readouterr().out.count("the earlier warning no longer holds") == 1


def test_the_warning_is_withdrawn_when_the_ranks_set_a_handler(pod, capfd):
    slow = pod().begin(f"echo; read _; {SAVES}")
    assert after(50, slow).protected is False
    slow.processes[0].stdin.write(b"\n")
    soon(lambda: after(30, slow).protected)
    assert "protected: the ranks now handle SIGTERM" in capfd.readouterr().out


def test_a_risk_that_every_rank_sends_is_printed_once_and_reported(pod, capfd):
    training = pod(checkpoint=True).begin(OBEYS, OBEYS)
    for local_rank in range(2):
        training.rank(local_rank).trains(local_rank).says(StartupWarning("the folder is not shared"))
    assert training.state.report.protection == Protection(
        False, "transformers", ("the folder is not shared",)
    )
    assert capfd.readouterr().out.count("the folder is not shared") == 1
