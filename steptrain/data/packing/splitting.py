"""Orders samples by content and holds some out. Neither depends on file names or on the order of reading."""

import numpy as np
from numpy.typing import NDArray

from steptrain.data.packed import SPLITS
from steptrain.data.packing.spool import Rows, Spool
from steptrain.data.problems import counted

_TRAIN = SPLITS.index("train")


def by_content(rows: Rows) -> Rows:
    return rows[np.lexsort((rows["label"], rows["digest"][:, 1], rows["digest"][:, 0]))]


def hold_out(rows: Rows, shares: dict[str, float], *, keep_twins_together: bool) -> None:
    """Move a share of each class from `train` to each split in `shares`. `rows` are ordered by content.

    Every class keeps a sample to train on, and gives one if it can. An image's copy in another split would
    flatter the model, whereas equal rows in a table are just how often that case occurs.
    """
    train = np.flatnonzero(rows["split"] == _TRAIN)
    labels = rows["label"][train]
    starts = _group_starts(rows[train]) if keep_twins_together else np.arange(len(train))
    sizes = np.diff(starts, append=len(train))
    splits = np.full(len(starts), _TRAIN)
    # Copies that disagree on their label belong to no one class, and stay.
    free = np.flatnonzero(labels[starts] == labels[starts + sizes - 1])
    free = free[np.argsort(labels[starts[free]], kind="stable")]
    for groups in np.split(free, np.flatnonzero(np.diff(labels[starts[free]])) + 1):
        total = len(groups)
        for split, share in shares.items():
            wanted = min(max(1, int(total * share + 0.5)), len(groups) - 1)
            if wanted > 0:
                # Hashes are as good as a shuffle. Even steps through them also spread over a table's equal rows.
                chosen = (2 * np.arange(wanted) + 1) * len(groups) // (2 * wanted)
                splits[groups[chosen]] = SPLITS.index(split)
                groups = np.delete(groups, chosen)
    rows["split"][train] = np.repeat(splits, sizes)


def describe_twins(rows: Rows, spool: Spool) -> list[str]:
    """Warnings about identical images that do harm. `rows` are ordered by content."""
    is_copy = _is_copy(rows)
    warnings = []
    for column, harm in [("label", "with another label"), ("split", "in another split, which flatters the model")]:
        if len(found := np.flatnonzero(is_copy & (rows[column][1:] != rows[column][:-1]))):
            one, other = sorted(spool.names(row)[0] for row in rows[found[0] : found[0] + 2])
            warnings.append(
                f"Found {counted(len(found), 'image')} with an exact copy {harm}, such as {one} and {other}."
            )
    return warnings


def _is_copy(rows: Rows) -> NDArray[np.bool_]:
    """For each row but the first, whether it has the content of the one before."""
    return np.asarray((rows["digest"][1:] == rows["digest"][:-1]).all(axis=1))


def _group_starts(rows: Rows) -> NDArray[np.intp]:
    return np.flatnonzero(np.concatenate([[True], ~_is_copy(rows)]))
