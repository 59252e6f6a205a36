"""Where VMs go, as pure code: no I/O and no clock. The live pass, `explain`, `whatif` and the simulator share it."""
