"""What a spec asks of the packer."""

from pathlib import Path

from steptrain.client.upload.paths import absolute, existing
from steptrain.client.upload.weights import preprocessing_of
from steptrain.data.options import PackOptions
from steptrain.spec import Spec
from steptrain.uploads.preprocessing import WeightsPreprocessing


def pack_options(spec: Spec, folder: Path) -> PackOptions:
    """The options that a run of this spec packs its data with. Its paths are relative to `folder`."""
    return options_for(spec, folder, preprocessing_of(spec, folder))


def options_for(spec: Spec, folder: Path, preprocessing: WeightsPreprocessing | None) -> PackOptions:
    def split(field: str, value: float | str | None) -> float | Path | None:
        return existing(field, absolute(value, folder)) if isinstance(value, str) else value

    data = spec.data
    return PackOptions(
        image_size=data.size or (preprocessing.image_size if preprocessing else None),
        default_image_size=spec.model.natural_size,
        channels=3 if preprocessing and len(preprocessing.mean) == 3 else None,
        crop_share=preprocessing.crop_share if preprocessing else 1.0,
        interpolation=preprocessing.interpolation if preprocessing else "bilinear",
        validation=split("data.validation", data.validation) or spec.validation_fraction,
        test=split("data.test", data.test),
        label_column=data.label_column,
        encoding=data.encoding,
        skip_bad=data.skip_bad,
    )
