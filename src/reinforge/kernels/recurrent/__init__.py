"""Kernels for the linear recurrence of gated delta nets and Mamba-2."""
