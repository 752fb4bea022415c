"""The rule for addresses. These are only judged: no test here makes a connection."""

import pytest

from gapless import ConfigError
from gapless.access.keys.addresses import checked_url, is_public

NOT_PUBLIC = """
    0.0.0.0 127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 169.254.0.1 192.0.0.192 198.18.0.1
    224.0.0.1 240.0.0.1 255.255.255.255 168.63.129.16
    :: ::1 fe80::1 fe80::1%eth0 fc00::1 fec0::1 ff02::1 2001:db8::1 2001::1
    ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1::
"""
PLAINLY_PRIVATE = """
    http://example.com https://localhost https://a.LOCALHOST. https://127.1 https://2130706433 https://0x7f.1
    https://10.0.0.1:8443 https://[::1] https://[::ffff:7f00:1]
"""


def test_only_addresses_of_the_open_internet_are_public():
    assert [address for address in NOT_PUBLIC.split() if is_public(address)] == []
    assert all(map(is_public, ["11.0.0.1", "172.32.0.1", "2a00::1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1"]))


@pytest.mark.parametrize("start", PLAINLY_PRIVATE.split())
def test_a_url_that_is_plainly_not_public_needs_allow_private(start):
    with pytest.raises(ConfigError, match="allow_private"):
        checked_url(f"{start}/hook", allow_private=False)
    assert checked_url(f"{start}/hook", allow_private=True).path == "/hook"


def test_what_is_no_web_address_is_refused_in_any_case():
    for url in (
        *("", "example.com", "ftp://example.com", "https://", "https://a..b", "https://example.com:99999", 7),
        *("https://[your-host]/hook", "https://a]b.example", "https://{host}/hook", "https://a\\b.example"),
        *("https://me:pw@example.com", "https://example.com/\r\nX: y", "https://example.com/" + "a" * 2000),
    ):
        with pytest.raises(ConfigError, match="url: Must"):
            checked_url(url, allow_private=True)
