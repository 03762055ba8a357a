"""Trying the TLS files at start. A wrong one would show only as workers out of reach."""

import ssl
from contextlib import suppress

from twinpool.proto.errors import StartupError
from twinpool.proto.settings import Tls

_ROUNDS = 4


def check_tls(tls: Tls) -> None:
    """A handshake in memory, with the one certificate at both ends."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        client = _context(tls, ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
            back, there, False, tls.server_name
        )
        server = _context(tls, ssl.PROTOCOL_TLS_SERVER).wrap_bio(there, back, True)
        for end in (client, server) * _ROUNDS:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except (OSError, ValueError) as error:
        cause = getattr(error, "verify_message", None) or getattr(error, "reason", None) or error
        raise StartupError(
            f"TLS does not work with {tls.cert_file}, {tls.key_file} and the authority "
            f"{tls.ca_file}, for the name {tls.server_name}: {cause}"
        ) from None


def _context(tls: Tls, side: ssl._SSLMethod) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    context.load_verify_locations(tls.ca_file)
    return context
