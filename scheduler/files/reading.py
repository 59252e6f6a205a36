"""What the readers share."""

from pathlib import Path

from scheduler.models import limits
from scheduler.models.errors import InvalidRequestError


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(f"{path}: {error.strerror}") from None
    if len(data) > limits.FILE_BYTES:
        raise InvalidRequestError(f"{path}: is larger than {limits.FILE_BYTES // 2**20} MiB")
    return data
