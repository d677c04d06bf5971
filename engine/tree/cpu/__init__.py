"""Speed on a CPU."""

import platform

ON_X86 = platform.machine() == "x86_64"  # Only there does torch have the oneDNN operators that this package uses.
