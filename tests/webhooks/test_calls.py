"""Single calls, to receivers on loopback."""

import datetime
import socket
import ssl
import time
from contextlib import closing
from email.utils import formatdate

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gapless.clock import SECOND
from gapless.webhooks import courier
from support.ports import free_port
from support.receiver import Receiver


def send(url, *, allow_private=True):
    with closing(courier.Courier(allow_private=allow_private)) as made:
        return made.send(url, ["whsec_c2VjcmV0"], "msg_1", b"{}").result(20)


def call(url, **options):
    """Why it failed, or None."""
    failure = send(url, **options)
    return failure and failure.reason


def test_retry_after_is_seconds_or_a_date_and_at_most_a_day(receiver):
    def seconds(header):
        receiver.answers["/hook"] = 503, header
        return send(f"{receiver.url}/hook").retry_after / SECOND

    assert 60 < seconds(formatdate(time.time() + 120, usegmt=True)) <= 120
    headers = ["90", "9" * 400, "soon", "-5", "²", formatdate(0, usegmt=True)]
    assert [seconds(header) for header in headers] == [90, 86400, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (500, "It answered 500."),
        (307, "redirects are not followed"),
        ("hang", "no answer in"),
        (None, "closed the connection"),
        (b"x" * 1000, "Its answer is not HTTP.|longer than"),
        (b"HTTP/1.1 100 Continue\r\n\r\n", "longer than"),
    ],
    ids=["error", "redirect", "silence", "closing", "noise", "endless interim answers"],
)
def test_anything_but_a_2xx_is_a_failure_with_its_reason(receiver, monkeypatch, answer, reason):
    if answer == "hang":
        monkeypatch.setattr(courier, "TIMEOUT", 1)
    receiver.answers["/hook"] = answer
    error = call(f"{receiver.url}/hook")
    assert any(words in error for words in reason.split("|")), error
    assert receiver.calls("/moved") == []


def test_a_body_that_never_ends_is_not_read(receiver):
    receiver.answers["/hook"] = b"HTTP/1.1 200 OK\r\n\r\n" * 100
    assert call(f"{receiver.url}/hook") is None


def test_a_closed_port_is_named():
    assert call(f"http://127.0.0.1:{free_port()}/") == "The connection failed: Connection refused."


def test_the_address_is_judged_again_at_each_call(receiver, monkeypatch):
    real = socket.getaddrinfo

    def resolve(host, *args, flags=0, **options):
        return real(host if flags else "127.0.0.1", *args, flags=flags, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    assert "not public" in call(f"https://acme.invalid:{receiver.port}/hook", allow_private=False)
    assert "allow_private" in call(f"{receiver.url}/hook", allow_private=False)
    assert receiver.received == []

    assert call(f"http://acme.invalid:{receiver.port}/hook?a=b") is None
    assert [(c.path, c.headers["Host"]) for c in receiver.received] == [("/hook?a=b", f"acme.invalid:{receiver.port}")]


def test_a_certificate_must_be_trusted_and_be_for_the_urls_name(tmp_path, monkeypatch):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem, file = serialization.Encoding.PEM, tmp_path / "localhost.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(file)

    with closing(Receiver(tls)) as receiver:
        assert "TLS failed" in call(f"https://localhost:{receiver.port}/")
        monkeypatch.setenv("SSL_CERT_FILE", str(file))
        assert "mismatch" in call(f"https://127.0.0.1:{receiver.port}/")
        assert call(f"https://localhost:{receiver.port}/") is None
        assert len(receiver.received) == 1
