"""Streams a WAV file (mono, 16 bits, 16 kHz) to the detector: python client.py FILE [HOST:PORT]."""

import sys
import uuid
import wave

import numpy as np
import tritonclient.grpc as triton

CHUNK, RATE = 640, 16_000


def read_chunks(path):
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            sys.exit(f"{path} must be mono, with 16 bits and {RATE} samples a second.")
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 2**15
    return np.pad(sound, (0, -len(sound) % CHUNK)).reshape(-1, 1, CHUNK)


def main(path, url="127.0.0.1:8001"):
    chunks, sequence_id = read_chunks(path), uuid.uuid4().hex
    with triton.InferenceServerClient(url) as client:
        for number, chunk in enumerate(chunks):
            sound = triton.InferInput("sound", [1, CHUNK], "FP32").set_data_from_numpy(chunk)
            is_first, is_last = number == 0, number == len(chunks) - 1
            reply = client.infer(
                "voice", [sound], sequence_id=sequence_id, sequence_start=is_first, sequence_end=is_last
            )
            print(f"{number * CHUNK / RATE:.2f} s: {reply.as_numpy('speech').item():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
