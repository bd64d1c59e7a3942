"""Recognises class folders, with or without a folder for each split above them."""

from collections.abc import Iterator
from pathlib import Path

from steptrain.data.images.decoding import is_image
from steptrain.data.images.photos import Photo, Photos, children, holds_images, walk
from steptrain.data.names import normal_label, split_of
from steptrain.data.source import DataProblem, Shortlist, counted

# Usual names of the single folder that holds unlabelled images, for loaders that require a class folder.
_NOT_CLASSES = {"all", "data", "images", "img", "imgs", "photos", "unknown", "unlabeled", "unlabelled"}


def image_folders(folder: Path) -> list[str]:
    return [name for name in children(folder).folders if holds_images(folder / name)]


class ClassFolders(Photos):
    def __init__(self, root: Path) -> None:
        super().__init__(self._walk_classes)
        self._root = root
        self._classes: list[tuple[Path, str]] = []
        self._problems: list[str] = []

        names = image_folders(root)
        splits = {name: split for name in names if (split := split_of(name))}
        nested = [name for name in splits if len(image_folders(root / name)) > 1]
        # Such names may also be classes: bus/, car/, train/ and test tube/.
        has_several = len(set(splits.values())) > 1
        if len(splits) == len(names) or (has_several and (nested or 2 * len(splits) > len(names))):
            self._add_splits(splits)
        elif nested:
            self._problems.append(
                f"{nested[0]}/ could be a split, or a class like {next(n for n in names if n not in splits)}/. "
                f"If it is a split, give the path of {nested[0]}/ itself; if it is a class, rename it"
            )
        else:
            self._add_classes(root, "train")

    def _walk_classes(self) -> Iterator[Photo | DataProblem]:
        yield from (DataProblem(message, skippable=False) for message in self._problems)
        for folder, split in self._classes:
            yield from walk(folder, self._shown(folder), normal_label(folder.name) or folder.name, split)

    def _add_splits(self, splits: dict[str, str]) -> None:
        self._note_unused(self._root, list(splits), "in no split")
        seen: dict[str, str] = {}
        for name, split in sorted(splits.items(), key=lambda item: item[1] != "train"):
            folder = self._unwrapped(self._root / name)
            if not image_folders(folder):
                if split == "train":
                    self._problems.append(
                        f"the images in {name}/ have no labels. Put them in one folder for each class, "
                        "or list them in a trainmap.txt"
                    )
                else:
                    self.warnings.append(
                        f"{name}/ has no class folders, so its images have no labels and are not used."
                    )
            elif seen.setdefault(split, name) != name:
                self._problems.append(f"{seen[split]}/ and {name}/ are both {split} data. Merge them, or move one away")
            else:
                self._add_classes(folder, split)

    def _unwrapped(self, folder: Path) -> Path:
        """Skip wrapping folders: archives often unpack as train/train/cats."""
        while len(names := image_folders(folder)) == 1:
            name = names[0]
            is_class = any(known.name.casefold() == name.casefold() for known, _ in self._classes)
            if is_class or not (split_of(name) or name.lower() in _NOT_CLASSES):
                break
            self._note_unused(folder, names, "in no class")
            folder /= name
        return folder

    def _add_classes(self, folder: Path, split: str) -> None:
        names = image_folders(folder)
        self._note_unused(folder, names, "in no class")
        self._classes += ((folder / name, split) for name in names)

    def _note_unused(self, folder: Path, used: list[str], where: str) -> None:
        found, prefix = children(folder), self._shown(folder)
        if loose := Shortlist.of(prefix + name for name in found.files if is_image(str(folder / name))):
            self.warnings.append(f"Left out {counted(loose.count, 'image')} {where}: {loose}.")
        others = sorted(set(found.folders) - set(used))
        if unused := Shortlist.of(f"{prefix}{name}/" for name in others):
            reason = f"{where} or without images" if any(holds_images(folder / n) for n in others) else "without images"
            self.warnings.append(f"Left out {counted(unused.count, 'folder')} {reason}: {unused}.")

    def _shown(self, folder: Path) -> str:
        return "".join(f"{part}/" for part in folder.relative_to(self._root).parts)
