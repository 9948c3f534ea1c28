from hyperpod_graceful_patch.launchers.hyperpod.torch_elastic import _YieldingParser


def test_the_agents_option_replaces_torchs_with_its_aliases_and_default():
    parser = _YieldingParser()
    parser.add_argument("--shutdown-timeout", "--shutdown_timeout", default=None)
    parser.add_argument("--shutdown-timeout", default=15, type=int)
    assert parser.parse_args([]).shutdown_timeout == 15
    assert parser.parse_args(["--shutdown-timeout=3"]).shutdown_timeout == 3
    assert "--shutdown_timeout" not in parser.format_help()
