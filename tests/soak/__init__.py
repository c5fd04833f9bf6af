"""`make soak`: mixed work, while the daemon and VMs are killed and the disk fills."""
