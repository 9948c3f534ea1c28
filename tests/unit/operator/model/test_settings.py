import pytest

from hyperpod_graceful.model import values
from hyperpod_graceful.model.settings import Settings, explain, resolve
from tests.support.jobs import ours


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        ("5m", 300),
        ("1h30m", 5400),
        (" 5 min ", 300),
        ("1.5H", 5400),
        ("1 h 5 sec", 3605),
    ],
)
def test_durations_as_people_type_them(text, seconds):
    assert values.duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "0", "-5", "5x", "m", "1e3", "inf", "nan", "1h30", "9" * 400, "5m; reboot"]
)
def test_bad_durations_say_what_was_expected(text):
    with pytest.raises(ValueError, match="expected a duration"):
        values.duration(text)


def test_switches_and_signals_as_people_type_them():
    assert [values.switch(text) for text in ("True", " yes", "ON", "false", "No ", "off")] == [True] * 3 + [
        False
    ] * 3
    assert {values.signal_name(text) for text in ("usr1", "SIGUSR1", " sigusr1 ")} == {"SIGUSR1"}


def test_each_key_comes_from_the_first_layer_that_has_it():
    layers = [ours(gang="no"), ours(gang="yes", drain_signal="int"), ours(drain_signal="usr1", enabled="on")]
    expected = Settings(enabled=True, drain_timeout=7, drain_signal="SIGINT", gang=False)
    assert resolve(layers, Settings(drain_timeout=7, gang=True)) == (expected, [])


def test_a_bad_value_falls_back_to_the_default_not_to_the_next_layer():
    settings, warnings = resolve(
        [ours(enabled="flase", drain_signal="KILL"), ours(enabled="true")], Settings()
    )
    assert settings == Settings()
    assert 'enabled: "flase" is ignored' in warnings[0]
    assert 'drain-signal: "KILL" is ignored' in warnings[1]


@pytest.mark.parametrize(
    "key", ["hyperpod-graceful/enable", "hyperpod_graceful/enabled", "hyperpod-graceful.io/Enabled"]
)
def test_a_misspelt_key_gets_a_suggestion(key):
    assert resolve([{key: "true"}], Settings())[1] == [
        f'unknown annotation "{key}"; did you mean hyperpod-graceful/enabled?'
    ]


def test_other_peoples_annotations_are_left_alone():
    theirs = {"sagemaker.amazonaws.com/hyperpod-x": "1", "hyperpod.aws/enabled": "1", "user": "x"}
    assert resolve([theirs], Settings()) == (Settings(), [])


@pytest.mark.parametrize(
    ("timeout", "grace", "expected"),
    [
        (None, None, (25, 30)),
        (None, 6, (3, 6)),
        (60, None, (60, 65)),
        (10, 600, (10, 600)),
        (9999, 30, (600, 605)),
    ],
)
def test_the_grace_period_is_raised_to_fit_and_never_lowered(timeout, grace, expected):
    assert Settings(drain_timeout=timeout, max_drain_timeout=600).timing(grace) == expected


def test_a_capped_timeout_is_warned_of():
    assert (
        "maxDrainTimeout of 600s"
        in resolve([ours(drain_timeout="1h")], Settings(max_drain_timeout=600))[1][0]
    )


def test_checkpoint_implies_gang_only_while_it_is_on():
    chart, _ = resolve([ours(checkpoint=" Auto", gang="false")], Settings())
    assert (chart.checkpoint, chart.gang) == (True, True)
    assert resolve([ours(checkpoint="off")], chart) == (Settings(), [])
    assert resolve([ours(checkpoint="off", gang="on")], chart)[0] == Settings(gang=True)


@pytest.mark.parametrize(
    ("options", "grace", "expected"),
    [
        ({}, None, (300, 305)),
        ({}, 3600, (3595, 3600)),
        ({"drain_timeout": 60}, None, (60, 65)),
        ({"max_drain_timeout": 100}, None, (100, 105)),
    ],
)
def test_checkpoint_gives_five_minutes_unless_more_or_less_was_asked_for(options, grace, expected):
    assert Settings(checkpoint=True, **options).timing(grace) == expected


def test_a_job_can_opt_out_of_its_namespaces_release():
    namespace = ours(release_after="15m")
    assert resolve([{}, namespace], Settings())[0].release_after == 900
    assert resolve([ours(release_after="Never"), namespace], Settings()) == (Settings(), [])


@pytest.mark.parametrize(
    "bad",
    [
        ours(checkpoint="always"),
        ours(run_id=" "),
        ours(run_id="a\nb"),
        ours(run_id="x" * 321),
        ours(release_after="0"),
        ours(release_after="true"),
    ],
)
def test_a_bad_value_turns_on_no_saving_and_no_deleting(bad):
    settings, (warning,) = resolve([bad], Settings())
    assert settings == Settings()
    assert "is ignored: expected" in warning


def test_a_request_to_save_is_no_unknown_key():
    assert resolve([ours(checkpoint_request="4f2a")], Settings()) == (Settings(), [])


def test_each_setting_is_explained_by_the_layer_that_decided_it():
    layers = {
        "template": ours(drain_signal="KILL", run_id="llama"),
        "job": ours(checkpoint="auto", drain_signal="int", gang="no"),
        "namespace": ours(enabled="yes", checkpoint="off", release_after="15m"),
    }
    assert {each.name: (each.value, each.source) for each in explain(layers, Settings())} == {
        "stay-timeout": ("1800s", "chart"),
        "enabled": ("true", "namespace"),
        "drain-timeout": ("300s", "checkpoint"),
        "drain-signal": ("SIGTERM", "chart"),
        "gang": ("true", "checkpoint"),
        "container": ("", "chart"),
        "checkpoint": ("auto", "job"),
        "checkpoint-every": ("off", "chart"),
        "checkpoint-on-failure": ("false", "chart"),
        "kinds": ("HyperPodPyTorchJob", "chart"),
        "run-id": ("llama", "template"),
        "release-after": ("900s", "namespace"),
    }
