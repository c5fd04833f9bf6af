"""hopd gives coding agents their own VMs. Only the driver protocol, `hopd.drivers`, is public."""
