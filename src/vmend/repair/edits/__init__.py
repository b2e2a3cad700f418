"""One file for each edit: the findings that it applies to, and what it changes."""

from vmend.repair.edits import (
    clean_exclusions,
    correct_settings,
    correct_weights,
    declare_head,
    drop_duplicates,
    exclusions,
    graft_head,
    rebuild_index,
    reencode,
    replace_scales,
    restore_settings,
    strip_prefix,
    unhide_settings,
    unify_scales,
)

# In the order in which they are tried: files and names first, since the others rely on them.
EDITS = (
    restore_settings.EDIT,
    correct_weights.EDIT,
    reencode.EDIT,
    unhide_settings.EDIT,
    clean_exclusions.EDIT,
    correct_settings.EDIT,
    rebuild_index.EDIT,
    drop_duplicates.EDIT,
    strip_prefix.EDIT,
    graft_head.EDIT,
    declare_head.EDIT,
    exclusions.EXCLUDE,
    exclusions.INCLUDE,
    replace_scales.EDIT,
    unify_scales.EDIT,
)
