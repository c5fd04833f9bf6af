"""How the daemon verifies the servers that it calls."""

import ssl


def client_context(extra_authorities: str = "") -> ssl.SSLContext:
    """Trusts the host's authorities, or those that SSL_CERT_FILE or SSL_CERT_DIR name, and these."""
    context = without_strict_checks(ssl.create_default_context())
    if extra_authorities:
        context.load_verify_locations(cadata=extra_authorities)
    return context


def without_strict_checks(context: ssl.SSLContext) -> ssl.SSLContext:
    """Python 3.13 turns these on, and they refuse the many company CAs that have no key usage or key identifier.

    Chains, names and dates are checked all the same, as curl and browsers check them.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
