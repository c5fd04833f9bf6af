"""What the daemon and a box share: the link's framing, the messages on it, and how text and options are read.

This file holds the paths and limits that both sides must agree on. It imports nothing, so that commands start quickly.
"""

HOME_FOLDER = "/run/box-guest"
TOOLS = "/run/hopd-tools"
"""Where the tools disk is mounted."""
IMAGE_SETTINGS = "/.hopd-image.json"
"""A user's image's ENV and WORKDIR."""
SERVICES, SERVICE_LOGS = "/var/lib/hopd/services", "/var/log/hopd-services"
REGISTRY_USER = "hopd-login"
"""With this user's name, a secret that is USER:PASSWORD stands for the whole login."""
CALL_SOCKET = "/run/box-guest/calls.sock"
SYSTEM_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
EXTRA_AUTHORITIES = "/usr/local/share/ca-certificates/hopd.crt"
TRUST_ENV = {"NODE_EXTRA_CA_CERTS": EXTRA_AUTHORITIES} | dict.fromkeys(
    ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"), SYSTEM_AUTHORITIES
)
"""These tools bring their own list of certificate authorities, and must be pointed at the box's."""
JAVA_AUTHORITIES = "/run/box-guest/authorities.jks"
GATEWAY_PORT = 7411
FLEET_HOST = "fleet.hopd.internal"
"""A box's connection to this name is not dialled: it is the daemon's SSH door, for the box's own boxes."""
FLEET_SSH_CONFIG = "/run/box-guest/box_guest/ssh_config"
PLACEHOLDER = "hopd-placeholder"
"""What a box has in place of a credential."""
SCRATCH_FOLDER = "/dev/shm/hopd-runs"
"""Has a folder for each run, which the box's user can write to. It is in memory, so a run can start on a full disk."""
MAX_DIFF = 32 * 1024 * 1024
MAX_OUTPUTS, MAX_OUTPUT_BYTES = 10_000, 32 * 1024 * 1024
"""Of the files that a run makes in its home, outside any repository."""
MAX_SAVED_REFS = 10_000
SHARED_FOLDER = "/wrk"
"""Other boxes write here too, so nothing in it is ever restored or undone."""
NOTICE_EVENT = "hopd_notice"
