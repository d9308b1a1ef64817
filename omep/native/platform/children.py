"""Child processes that never outlive the block that started them, nor this process."""

from __future__ import annotations

import sys

if sys.platform == "win32":
    from omep.native.platform.windows import children as _system
else:
    from omep.native.platform.posix import children as _system

child = _system.child
how_it_ended = _system.how_it_ended
lower_priority = _system.lower_priority
pass_on_signal = _system.pass_on_signal
