"""What stands in for TensorBoard's SummaryWriter: scalars and images go to the run."""

import io
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch

from steptrain.training.adapters.unsupported import unsupported_in

Log = Callable[[str, Any], None]


class SummaryWriter:
    """All is recorded at the run's present batch, whatever step is given."""

    def __init__(self, framework: str, log: Log, log_image: Log) -> None:
        self._framework, self._log, self._log_image = framework, log, log_image

    def add_scalar(self, tag: str, scalar_value: Any, *_: Any, **__: Any) -> None:
        self._log(tag, scalar_value)

    def add_scalars(self, main_tag: str, tag_scalar_dict: Mapping[str, Any], *_: Any, **__: Any) -> None:
        for tag, value in tag_scalar_dict.items():
            self._log(f"{main_tag}/{tag}", value)

    def add_image(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str = "CHW"
    ) -> None:
        """The images of a batch stand side by side."""
        image, axes = torch.as_tensor(img_tensor), dataformats.upper()
        for missing in [axis for axis in "NC" if axis not in axes]:
            image, axes = image.unsqueeze(0), missing + axes
        self._log_image(tag, image.permute(*map(axes.index, "HNWC")).flatten(1, 2))

    def add_images(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str = "NCHW"
    ) -> None:
        self.add_image(tag, img_tensor, dataformats=dataformats)

    def add_figure(self, tag: str, figure: Any, *_: Any, **__: Any) -> None:
        from PIL import Image

        figure.savefig(file := io.BytesIO(), format="png")
        self._log_image(tag, Image.open(file))

    def add_histogram(self, tag: str, values: Any, *_: Any, **__: Any) -> None:
        """It is drawn as an image: 64 equal bins of the finite values, with their range below."""
        from PIL import Image, ImageDraw

        numbers = torch.as_tensor(values).detach().cpu().double()
        counts, edges = torch.histogram(numbers[numbers.isfinite()], 64)
        draw = ImageDraw.Draw(image := Image.new("L", (256, 128), "white"))
        for place, height in enumerate((counts / counts.max() * 110).ceil().tolist()):
            if height > 0:
                draw.rectangle((4 * place, 112 - height, 4 * place + 3, 111), "gray")
        draw.text((2, 114), f"{edges[0]:.3g} to {edges[-1]:.3g}", "black")
        self._log_image(tag, image)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise unsupported_in(self._framework, f"The TensorBoard writer's {name}")
