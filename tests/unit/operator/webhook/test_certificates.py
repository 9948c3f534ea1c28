from hyperpod_graceful.webhook.certificates import bundle, issue, parse, renewed

HOST, NOW = "webhook.system.svc", 1_800_000_000


def test_a_successor_comes_with_a_third_left_and_both_are_kept():
    first = renewed([], HOST, NOW, 900)
    assert renewed(first, HOST, NOW + 599, 900) == first
    both = renewed(first, HOST, NOW + 600, 900)
    assert [each.expires for each in both] == [NOW + 900, NOW + 1500]
    assert renewed(both, HOST, NOW + 901, 900) == both[1:]
    assert parse(b"".join(each.pem + each.key for each in both)) == both


def test_a_damaged_secret_or_another_name_gets_a_new_certificate():
    other = issue("other.svc", NOW, 900)
    for text in (b"junk", other.pem + other.key, issue(HOST, NOW, 900).pem, other.pem.replace(b"M", b"x")):
        (fresh,) = renewed(parse(text), HOST, NOW, 900)
        assert (fresh.hostnames, bool(fresh.key)) == ((HOST,), True)


def test_what_a_replica_may_still_serve_stays_trusted_until_it_expires():
    old, new = issue(HOST, NOW, 100), issue(HOST, NOW, 900)
    assert bundle(old.pem * 2, [new], NOW) == old.pem + new.pem
    assert bundle(old.pem + new.pem, [new], NOW + 100) == new.pem
