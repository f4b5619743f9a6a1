"""Decodes an uploaded recording, with FFmpeg's libraries."""

import io
import itertools
from collections.abc import Iterator
from http import HTTPStatus

import av
import numpy as np

from .errors import ApiError
from .json_values import Array

MAX_SECONDS = 3600
"""A small file can hold days of silence."""

# Far below any real recording. At a few hertz, one frame would grow to gigabytes before its length could be checked.
_MIN_SAMPLING_RATE = 1000

# FFmpeg also knows playlists, which name other files and URLs. Neither those formats nor any protocol is allowed.
_OPTIONS = {"format_whitelist": "aac,aiff,flac,matroska,mov,mp3,mpeg,ogg,wav", "protocol_whitelist": "none"}


def decode_audio(content: bytes, sampling_rate: int) -> Array:
    """Returns float32 samples at that rate: the mean of the file's channels."""
    pieces, count = [], 0
    try:
        for piece in _pieces(content, sampling_rate):
            pieces.append(piece)
            count += len(piece)
            if count > MAX_SECONDS * sampling_rate:
                message = f"The recording is over the limit of {MAX_SECONDS} s."
                raise ApiError(message, "file", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    except (av.FFmpegError, ValueError):
        message = "The file cannot be decoded. Send flac, mp3, mp4, m4a, ogg, wav or webm."
        raise ApiError(message, "file") from None
    if not count:
        raise ApiError("The file holds no audio.", "file")
    return np.concatenate(pieces)


def _pieces(content: bytes, sampling_rate: int) -> Iterator[Array]:
    with av.open(io.BytesIO(content), "r", container_options=_OPTIONS) as container:
        if not container.streams.audio:
            return
        # FFmpeg's own mix to one channel is louder than the mean, which is what models are trained on.
        resampler = av.AudioResampler(format="flt", rate=sampling_rate)
        for frame in itertools.chain(container.decode(audio=0), [None]):
            if frame is not None and frame.sample_rate < _MIN_SAMPLING_RATE:
                raise ApiError(f"The recording's sampling rate is under {_MIN_SAMPLING_RATE} Hz.", "file")
            for resampled in resampler.resample(frame):
                yield resampled.to_ndarray().reshape(resampled.samples, -1).mean(axis=1, dtype=np.float32)
