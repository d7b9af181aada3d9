"""How a resumed run finds its curves at a tracking service."""

import json
import uuid
from pathlib import Path

from fedloom.system.files import write_file


class Bookmark:
    """The run's key at the service, and the last round that the service is known to have."""

    def __init__(self, path: Path, resumed: bool) -> None:
        self._path = path
        path.parent.mkdir(exist_ok=True)
        known = json.loads(path.read_bytes()) if resumed and path.exists() else {}
        self.key: str = known.get("key", uuid.uuid4().hex)
        self.sent: int = known.get("sent", -1)
        self.save()

    def save(self) -> None:
        write_file(self._path, [json.dumps({"key": self.key, "sent": self.sent}).encode()])
