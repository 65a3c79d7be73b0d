"""The largest inputs that are accepted. Each is checked before the work that it would cause."""

from precision_tuner.system.errors import InputError

GRAPH_BYTES = 2**31 - 1  # protobuf's own limit; external weights have none
NODES = 200_000
SAMPLES = 10_000
SAMPLE_BYTES = 16 * 2**30  # all of them together, unpacked
DOCUMENT_BYTES = 16 * 2**20


def require_at_most(size: int, limit: int, subject: str, unit: str, remedy: str) -> None:
    if size > limit:
        raise InputError(f"{subject} has {size:,} {unit}, over the limit of {limit:,}. {remedy}")
