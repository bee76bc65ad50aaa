"""Moved to common.upstream.snapshots."""

from common.upstream.snapshots import (
    FILES,
    NO_EFFECT_ON_WEIGHTS,
    add_flags,
    check_flags,
    resume,
    save,
    save_config,
    save_stats,
)

__all__ = ["FILES", "NO_EFFECT_ON_WEIGHTS", "add_flags", "check_flags", "resume", "save", "save_config", "save_stats"]
