"""The panel that shows a field on the unit square, with the sensors."""

from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from torch import Tensor


def draw_field(
    axes: Axes,
    field: Tensor,
    sensors: Tensor,
    title: str,
    *,
    colormap: str | None = None,
    value_range: tuple[float | None, float | None] = (None, None),
    marker_size: float | None = None,
) -> AxesImage:
    """Draw `field`, indexed [x, y], and the (N, 2) `sensors`. Return the image for a colorbar."""
    vmin, vmax = value_range
    image = axes.imshow(
        field.T.numpy(), origin="lower", extent=(0, 1, 0, 1), cmap=colormap, vmin=vmin, vmax=vmax
    )
    x, y = sensors.T.numpy()
    axes.scatter(x, y, s=marker_size, color="w", edgecolor="k", clip_on=False)
    axes.set(title=title, xlabel="x", ylabel="y")
    return image
