"""What runs inside a box. It needs only the standard library, and the daemon hands it over at every boot.

The command line starts often and under emulation, so this file and those it starts with import nothing.
"""

HOME_FOLDER = "/run/box-guest"
CALL_SOCKET = "/run/box-guest/calls.sock"
SYSTEM_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
EXTRA_AUTHORITIES = "/usr/local/share/ca-certificates/hopd.crt"
GATEWAY_PORT = 7411
