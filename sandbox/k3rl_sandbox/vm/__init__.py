"""MicroVMs: one image, one guest agent and one kind of snapshot, run by QEMU or Firecracker."""
