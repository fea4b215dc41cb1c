"""The search's journal: one JSON line for each scoring of some rows."""

import hashlib
import json
from pathlib import Path
from typing import Any


class Journal:
    """Remembers results by question. Lines of a different search are kept and never match."""

    def __init__(self, path: Path | None, search_key: str) -> None:
        self._path = path
        self._search_key = search_key
        self._answers: dict[str, Any] = {}
        if path is not None and path.exists():
            for line in path.read_bytes().splitlines():
                try:
                    entry = json.loads(line)
                    self._answers[entry["key"]] = entry["answer"]
                except (ValueError, KeyError, TypeError):
                    continue  # cut short by an interruption; its work is done again

    def get(self, question: Any) -> Any | None:
        return self._answers.get(self._key(question))

    def put(self, question: Any, answer: Any) -> None:
        key = self._key(question)
        self._answers[key] = answer
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(0o600)
            with self._path.open("a", encoding="utf-8") as file:
                # The newline goes first, to close a line that was cut short.
                file.write("\n" + json.dumps({"key": key, "answer": answer}))

    def _key(self, question: Any) -> str:
        text = json.dumps([self._search_key, question], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()
