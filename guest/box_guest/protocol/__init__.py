"""What the daemon and a box share: the link's framing, the messages on it, and how text and options are read.

This file holds the paths and limits that both sides must agree on. It imports nothing, so that commands start quickly.
"""

BOX_GUEST_FOLDER = "/run/box-guest"
PACKS_PATH = "/hopd/agents/"
"""Where the gateway serves the archives of the agents."""
TOOLS_MOUNT = "/run/hopd-tools"
"""Where the tools disk is mounted."""
IMAGE_SETTINGS = "/.hopd-image.json"
"""The file that holds the ENV and WORKDIR of a user's image."""
SERVICES = "/var/lib/hopd/services"
SIDECARS = "/.hopd-sidecars"
"""The folder of a dev container's image that holds the other services of its Compose project."""
SIDECARS_READY = "/run/hopd-sidecars-ready"
SIDECARS_START_WITHIN = 300
SERVICE_LOGS = "/var/log/hopd-services"
REGISTRY_USER = "hopd-login"
"""The user name that a box gives to image registries.

If the secret sent with this name has the form USER:PASSWORD, the proxy replaces the whole login with the secret.
"""
CALL_SOCKET = "/run/box-guest/calls.sock"
SYSTEM_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
EXTRA_AUTHORITIES = "/usr/local/share/ca-certificates/hopd.crt"
TRUST_ENV = {"NODE_EXTRA_CA_CERTS": EXTRA_AUTHORITIES} | dict.fromkeys(
    ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"), SYSTEM_AUTHORITIES
)
"""Variables that point tools at the box's certificate authorities. These tools would otherwise use their own lists."""
JAVA_AUTHORITIES = "/run/box-guest/authorities.jks"
GATEWAY_PORT = 7411
FLEET_HOST = "fleet.hopd.internal"
"""The host name at which a box manages its own boxes. The daemon's SSH door serves it, and nothing is dialled."""
FLEET_SSH_CONFIG = "/run/box-guest/box_guest/ssh_config"
PLACEHOLDER = "hopd-placeholder"
"""What a box has in place of a credential."""
SCRATCH_FOLDER = "/dev/shm/hopd-runs"
"""The parent of each run's folder, which the box's user can write to.

It is in memory, so a run can start on a full disk.
"""
CHECKOUT_CONFLICT = 3
"""The exit status of `bin/fetch` if a file that is changed in the box keeps it from checking the commit out."""
MAX_DIFF = 32 * 1024 * 1024
MAX_OUTPUTS = 10_000
"""The most outputs that are saved. An output is a file that a run makes in its home, outside any repository."""
MAX_OUTPUT_BYTES = 32 * 1024 * 1024
"""The limit on the total size of those outputs."""
MAX_SAVED_REFS = 10_000
SHARED_FOLDER = "/wrk"
"""The folder that boxes share. Other boxes write here too, so nothing in it is ever restored or undone."""
NOTICE_EVENT = "hopd_notice"
