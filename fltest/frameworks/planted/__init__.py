"""Faults planted in the frameworks' own code, for `fltest selftest`. Ordinary runs never import this.

Each is a backend, such as `framework: fltest.frameworks.planted.flower:unweighted_mean`. It patches
the framework and then runs the ordinary adapter, so the audit cannot see that anything was planted.
"""
