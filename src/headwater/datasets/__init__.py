"""Problems whose answers are known, for trying a method before trusting it."""

from headwater.datasets._encoders import Encoded, clustered_encoder, linear_encoder
from headwater.datasets._mixtures import (
    Mixed,
    curvilinear,
    linear,
    moebius,
    post_nonlinear,
    room,
    signals,
)
from headwater.datasets._networks import (
    Intervened,
    Views,
    autocorrelated,
    latent_causes,
    many_views,
    partial_views,
    segments,
    sensors,
    sprite_views,
    sprites,
    two_views,
)
from headwater.datasets._spurious import Spurious, darmois, rotated_darmois, rotated_gaussian

__all__ = [
    "Encoded",
    "Intervened",
    "Mixed",
    "Spurious",
    "Views",
    "autocorrelated",
    "clustered_encoder",
    "curvilinear",
    "darmois",
    "latent_causes",
    "linear",
    "linear_encoder",
    "many_views",
    "moebius",
    "partial_views",
    "post_nonlinear",
    "room",
    "rotated_darmois",
    "rotated_gaussian",
    "segments",
    "sensors",
    "signals",
    "sprite_views",
    "sprites",
    "two_views",
]
