"""The compiled test of whether points are buried in the atoms' spheres."""

import numpy as np

from cgplugin.jit.compiler import entry_point

_SWITCH_DEPTH = 0.1  # as a fraction of a sphere's radius; deeper points have the exposure 0


@entry_point
def fill_exposures(
    out: np.ndarray, points: np.ndarray, centers: np.ndarray, radii: np.ndarray
) -> None:
    """Set `out` (P,) to 1 for `points` (P, 3) outside all spheres, and to less inside one.

    The exposure falls continuously to 0 with the depth. `centers` is (N, 3), and `radii` is (N,).
    """
    sphere = 0  # Each search starts at the last occluding sphere, which likely occludes again.
    for point in range(len(points)):
        x, y, z = points[point, 0], points[point, 1], points[point, 2]
        min_square_ratio = 1.0
        for _ in range(len(radii)):
            center = centers[sphere]
            square_distance = (x - center[0]) ** 2 + (y - center[1]) ** 2 + (z - center[2]) ** 2
            min_square_ratio = min(min_square_ratio, square_distance / radii[sphere] ** 2)
            if min_square_ratio < (1 - _SWITCH_DEPTH) ** 2:
                break
            sphere = sphere + 1 if sphere + 1 < len(radii) else 0
        out[point] = max(0.0, 1 - (1 - np.sqrt(min_square_ratio)) / _SWITCH_DEPTH) ** 2
