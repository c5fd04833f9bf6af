"""How the daemon verifies the servers that it calls."""

import ssl


def client_context(extra_authorities: str = "") -> ssl.SSLContext:
    """Returns a TLS client context that trusts `extra_authorities` as well as the usual CAs.

    The usual ones are the host's, or those that SSL_CERT_FILE or SSL_CERT_DIR name.
    """
    context = without_strict_checks(ssl.create_default_context())
    if extra_authorities:
        context.load_verify_locations(cadata=extra_authorities)
    return context


def without_strict_checks(context: ssl.SSLContext) -> ssl.SSLContext:
    """Turns off Python 3.13's strict checks, which refuse the many company CAs with no key usage or key identifier.

    Chains, names and dates are checked all the same, as curl and browsers check them.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
