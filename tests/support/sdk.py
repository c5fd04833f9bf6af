"""How the SDK reaches a test's daemon."""


def address(daemon, person):
    return {"host": f"localhost:{daemon.port}", "key_file": person.key, "known_hosts": daemon.state / "known_hosts"}


def environment(daemon, person):
    return {f"HOPD_{name.upper()}": str(value) for name, value in address(daemon, person).items()}
