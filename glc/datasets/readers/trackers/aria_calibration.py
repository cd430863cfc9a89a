"""Project Aria's device calibration, and projection from the central pupil frame (CPF) to pixels.

The tables have the cameras' design (CAD) poses in the CPF, in meters. They are keyed by the
calibration's `DeviceClassInfo.BuildVersion`, then by camera label. Their values come from
facebookresearch/projectaria_tools (Apache-2.0).
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval

from glc.errors import GlcError

RGB_LABEL = "camera-rgb"
PROJECTION_MODEL = "FisheyeRadTanThinPrism"  # also called Fisheye624

Vector = tuple[float, float, float]

# Translation, y axis and z axis.
_GEN1_SMALL: dict[str, tuple[Vector, Vector, Vector]] = {
    "camera-slam-left": (
        (0.069051, 0.002372, 0.009254),
        (0.793353, 0.0, -0.608761),
        (0.607927, -0.052336, 0.792266),
    ),
    "camera-slam-right": (
        (-0.069051, 0.002372, 0.009254),
        (0.793353, 0.0, 0.608761),
        (-0.607927, -0.052336, 0.792266),
    ),
    "camera-rgb": ((0.056, 0.007121, 0.012883), (1.0, 0.0, 0.0), (0.0, -0.130526, 0.991445)),
    "camera-et-left": (
        (0.054298, -0.0185, 0.00621),
        (0.034478, -0.508118, -0.860597),
        (-0.674245, 0.623794, -0.395316),
    ),
    "camera-et-right": (
        (-0.054298, -0.0185, 0.00621),
        (-0.034478, -0.508118, -0.860597),
        (0.674245, 0.623794, -0.395316),
    ),
}
_GEN1_LARGE: dict[str, tuple[Vector, Vector, Vector]] = {
    "camera-slam-left": (
        (0.071351, 0.002372, 0.008454),
        (0.793353, 0.0, -0.608761),
        (0.607927, -0.052336, 0.792266),
    ),
    "camera-slam-right": (
        (-0.071351, 0.002372, 0.008454),
        (0.793353, 0.0, 0.608761),
        (-0.607927, -0.052336, 0.792266),
    ),
    "camera-rgb": ((0.05825, 0.007186, 0.012096), (1.0, 0.0, 0.0), (0.0, -0.130526, 0.991445)),
    "camera-et-left": (
        (0.055753, -0.019589, 0.004786),
        (0.034096, -0.508436, -0.860424),
        (-0.674299, 0.623745, -0.3953),
    ),
    "camera-et-right": (
        (-0.055753, -0.019589, 0.004786),
        (-0.034096, -0.508436, -0.860424),
        (0.674299, 0.623745, -0.3953),
    ),
}
_GEN1_MARIA: dict[str, tuple[Vector, Vector, Vector]] = {
    "camera-slam-left": (
        (0.034514, 0.018218, 0.031484),
        (0.706941, -7.4e-05, -0.707273),
        (0.579394, 0.573576, 0.579062),
    ),
    "camera-slam-right": (
        (-0.034514, 0.018218, 0.031484),
        (0.706941, 7.4e-05, 0.707273),
        (-0.579394, 0.573576, 0.579062),
    ),
    "camera-rgb": ((0.0, 0.021863, 0.033201), (1.0, 0.0, 0.0), (0.0, 0.573576, 0.819152)),
}
GEN1_POSES = {
    "EVT-S": _GEN1_SMALL,
    "DVT-S": _GEN1_SMALL,
    "EVT-L": _GEN1_LARGE,
    "DVT-L": _GEN1_LARGE,
    "DVT-MARIA": _GEN1_MARIA,
}

# Translation only: the fit to the calibrated cameras uses no orientation.
_GEN2_SMALL: dict[str, Vector] = {
    "slam-front-left": (0.067294194, 0.006033819, 0.011768852),
    "slam-side-left": (0.07275923, 0.006085643, 0.002034262),
    "slam-front-right": (-0.067294179, 0.006033839, 0.011768809),
    "slam-side-right": (-0.072759183, 0.006085656, 0.002034257),
    "camera-et-left": (0.01700651, -0.019550481, 0.011487484),
    "camera-et-right": (-0.01700651, -0.019550481, 0.011487484),
    "camera-rgb": (0.0561, 0.006127977, 0.015325591),
}
_GEN2_LARGE_EVT: dict[str, Vector] = {
    "slam-front-left": (0.071078827, 0.005719893, 0.01155452),
    "slam-side-left": (0.076543864, 0.005771718, 0.00181993),
    "slam-front-right": (-0.071078812, 0.005719913, 0.011554478),
    "slam-side-right": (-0.076543816, 0.00577173, 0.001819926),
    "camera-et-left": (0.016945463, -0.01968218, 0.011287018),
    "camera-et-right": (-0.01673457, -0.019867572, 0.011460379),
    "camera-rgb": (0.06, 0.006174967, 0.014968671),
}
_GEN2_LARGE_DVT: dict[str, Vector] = {
    "slam-front-left": (0.07107883, 0.005719893, 0.01155452),
    "slam-side-left": (0.07649577, 0.005784659, 0.001815511),
    "slam-front-right": (-0.0710788, 0.005719913, 0.01155448),
    "slam-side-right": (-0.0764953, 0.005784787, 0.001815467),
    "camera-et-left": (0.01694544, -0.0196822, 0.011287),
    "camera-et-right": (-0.01673457, -0.019867572, 0.011460379),
    "camera-rgb": (0.06, 0.006174967, 0.014968671),
}
GEN2_POSITIONS = {
    "EVT_LL": _GEN2_LARGE_EVT,
    "EVT_LS": _GEN2_LARGE_EVT,
    "EVT_SL": _GEN2_SMALL,
    "EVT_SS": _GEN2_SMALL,
    "DVT_LL": _GEN2_LARGE_DVT,
    "DVT_LS": _GEN2_LARGE_DVT,
    "DVT_SL": _GEN2_SMALL,
    "DVT_SS": _GEN2_SMALL,
}


class Sensor(NamedTuple):
    """The valid region and the capture resolutions of an RGB image sensor."""

    max_angle: float  # radians from the optical axis
    valid_radius: float  # full-resolution pixels from the principal point
    width: int  # at full resolution
    # Stored size -> the scale, and the x and y offset of the crop in full-resolution pixels.
    crops: dict[tuple[int, int], tuple[float, tuple[int, int]]]


GEN1_SENSOR = Sensor(
    max_angle=1.0,
    valid_radius=1415,
    width=2880,
    crops={(2880, 2880): (1, (0, 0)), (1408, 1408): (0.5, (32, 32)), (704, 704): (0.25, (32, 32))},
)
GEN2_SENSOR = Sensor(
    max_angle=1.4,
    valid_radius=2202,
    width=4032,
    crops={
        (4032, 3024): (1, (0, 0)),
        (2016, 1512): (0.5, (0, 0)),
        (2560, 3024): (1, (640, 0)),
        (2560, 1920): (0.635, (0, 0)),
    },
)


@dataclass(frozen=True)
class RgbCalibration:
    """All pixel values refer to the stored image, before rotation."""

    camera_from_cpf: np.ndarray  # (4, 4)
    size: tuple[int, int]  # width and height
    focal_length: float
    principal_point: np.ndarray  # (2,)
    radial: np.ndarray  # (6,) k1 to k6
    tangential: np.ndarray  # (2,) p1, p2
    thin_prism: np.ndarray  # (4,) s1 to s4
    max_angle: float
    valid_radius: float

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Project `points` (N, 3) in the CPF to pixels (N, 2), which are NaN if not visible."""
        in_camera = points @ self.camera_from_cpf[:3, :3].T + self.camera_from_cpf[:3, 3]
        axis_distance = np.linalg.norm(in_camera[:, :2], axis=1, keepdims=True)
        angle = np.arctan2(axis_distance, in_camera[:, 2:])
        direction = in_camera[:, :2] / axis_distance.clip(min=1e-12)
        uv = direction * angle * polyval(angle**2, [1, *self.radial])
        radius_squared = (uv**2).sum(1, keepdims=True)
        tangential = 2 * (uv @ self.tangential)[:, None] * uv + radius_squared * self.tangential
        thin_prism = (
            radius_squared * self.thin_prism[0::2] + radius_squared**2 * self.thin_prism[1::2]
        )
        offsets = self.focal_length * (uv + tangential + thin_prism)
        pixels = offsets + self.principal_point
        is_visible = angle[:, 0] <= self.max_angle
        is_visible &= np.linalg.norm(offsets, axis=1) <= self.valid_radius
        is_visible &= ((pixels >= -0.5) & (pixels <= np.array(self.size) - 0.5)).all(1)
        return np.where(is_visible[:, None], pixels, np.nan)


def _parse_vector(values: Any, length: int) -> np.ndarray:
    vector = np.array(values, np.float64)
    if vector.shape != (length,) or not np.isfinite(vector).all():
        raise ValueError(f"expected a list of {length} finite numbers")
    return vector


def _build_transform(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    transform = np.eye(4)
    transform[:3, :3] = rotation
    transform[:3, 3] = translation
    return transform


def _parse_device_from_camera(camera: dict[str, Any]) -> np.ndarray:
    pose = camera["T_Device_Camera"]
    real, imaginary = pose["UnitQuaternion"]
    quaternion = _parse_vector([real, *imaginary], 4)
    w, x, y, z = quaternion / np.linalg.norm(quaternion)
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    rotation = np.eye(3) + 2 * w * skew + 2 * skew @ skew
    return _build_transform(rotation, _parse_vector(pose["Translation"], 3))


def _compute_gen1_device_from_cpf(build: str, origin_label: str) -> np.ndarray:
    """On Gen 1, the device frame is the frame of the camera `origin_label`."""
    translation, y_axis, z_axis = np.array(GEN1_POSES[build][origin_label])
    # The nearest rotation matrix, because the table's axes are rounded.
    left, _, right = np.linalg.svd(np.column_stack([np.cross(y_axis, z_axis), y_axis, z_axis]))
    return np.linalg.inv(_build_transform(left @ right, translation))


def _fit_gen2_device_from_cpf(build: str, cameras: dict[str, Any]) -> np.ndarray:
    """Fit the cameras' design positions to their calibrated positions (Kabsch algorithm)."""
    labels = [label for label in GEN2_POSITIONS[build] if label in cameras]
    if len(labels) < 3:
        raise ValueError(f"CameraCalibrations has {len(labels)} known cameras, and 3 are required")
    design = np.array([GEN2_POSITIONS[build][label] for label in labels])
    calibrated = np.array([_parse_device_from_camera(cameras[label])[:3, 3] for label in labels])
    covariance = (calibrated - calibrated.mean(0)).T @ (design - design.mean(0))
    left, _, right = np.linalg.svd(covariance)
    rotation = left @ np.diag([1, 1, np.linalg.det(left @ right)]) @ right
    return _build_transform(rotation, calibrated.mean(0) - rotation @ design.mean(0))


def _build_calibration(path: Path, document: Any, size: tuple[int, int]) -> RgbCalibration:
    cameras = {camera["Label"]: camera for camera in document["CameraCalibrations"]}
    build = document["DeviceClassInfo"]["BuildVersion"]
    if build in GEN1_POSES:
        sensor = GEN1_SENSOR
        origin_label = document["OriginSpecification"]["ChildLabel"]
        device_from_cpf = _compute_gen1_device_from_cpf(build, origin_label)
    elif build in GEN2_POSITIONS:
        sensor = GEN2_SENSOR
        device_from_cpf = _fit_gen2_device_from_cpf(build, cameras)
    else:
        raise GlcError(
            f"{path} has the BuildVersion {build!r}, whose camera positions are unknown. "
            f"Supported: {', '.join([*GEN1_POSES, *GEN2_POSITIONS])}."
        )

    camera = cameras[RGB_LABEL]
    if camera["Projection"]["Name"] != PROJECTION_MODEL:
        raise ValueError(f"the projection model of {RGB_LABEL} is not {PROJECTION_MODEL}")
    parameters = _parse_vector(camera["Projection"]["Params"], 15)
    if parameters[0] <= 0:
        raise ValueError(f"the focal length is {parameters[0]}")

    config = camera.get("ConfigData", {})
    if (config.get("ImageWidth"), config.get("ImageHeight")) == size:
        scale = 1.0  # the parameters already refer to the stored image
        offset = (0, 0)
        radius_scale = sensor.crops[size][0] if size in sensor.crops else size[0] / sensor.width
    elif size in sensor.crops:
        scale, offset = sensor.crops[size]
        radius_scale = scale
    else:
        raise GlcError(f"{path} has no calibration for its RGB size, {size[0]} x {size[1]}.")

    return RgbCalibration(
        camera_from_cpf=np.linalg.inv(_parse_device_from_camera(camera)) @ device_from_cpf,
        size=size,
        focal_length=parameters[0] * scale,
        principal_point=(parameters[1:3] - offset + 0.5) * scale - 0.5,
        radial=parameters[3:9],
        tangential=parameters[9:11],
        thin_prism=parameters[11:15],
        max_angle=sensor.max_angle,
        valid_radius=sensor.valid_radius * radius_scale,
    )


def parse_calibration(path: Path, calib_json: str, size: tuple[int, int]) -> RgbCalibration:
    """Parse a device calibration.

    Args:
        path: The VRS file, for error messages.
        calib_json: Its file tag of that name.
        size: The width and height of its stored RGB images, before rotation.
    """
    try:
        with np.errstate(divide="raise", over="raise", invalid="raise"):
            return _build_calibration(path, json.loads(calib_json), size)
    except KeyError as error:
        raise GlcError(f"{path} has an invalid calib_json: the key {error} is missing.") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise GlcError(f"{path} has an invalid calib_json: {error}.") from None
