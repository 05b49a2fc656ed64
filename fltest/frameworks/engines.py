"""The engine of a framework that simulates in one process anyway."""

from fltest.config.descriptor import Engine


def one_process(distribution: str, adapter: str) -> dict[str, Engine]:
    """A descriptor's `engines`."""
    engine = Engine(
        packages=[distribution],
        preload=lambda spec: [adapter, "torch._dynamo"],  # torch.optim's classes import it
        memory_mb=lambda spec: 0,
        simulators=lambda spec: 0,
    )
    return {"inprocess": engine}
