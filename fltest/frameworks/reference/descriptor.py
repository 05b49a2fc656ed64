"""The descriptor of the reference."""

from fltest.config.descriptor import ABILITIES, Backend, Engine

REFERENCE = Backend(
    run="fltest.frameworks.reference.backend:run",
    aliases=(),
    framework=None,
    requirement="torch",
    engines={"loop": Engine(packages=(), preload=lambda spec: (), memory_mb=lambda spec: 0, simulators=lambda spec: 0)},
    owns=lambda strategy: False,
    takes_implementation=False,
    _abilities=ABILITIES,
)
