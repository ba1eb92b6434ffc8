"""Real text that is on every Debian system, and that does not change."""

from pathlib import Path

LICENCES = Path("/usr/share/common-licenses")
