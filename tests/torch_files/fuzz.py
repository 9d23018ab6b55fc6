"""Damaged PyTorch files must be read or refused, in bounded memory: `python -m tests.torch_files.fuzz MINUTES`."""

import argparse
import collections
import contextlib
import io
import pickle
import pickletools
import random
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np

from jaxpure.errors import InputError
from jaxpure.torch_files.reading import read_torch_file

MEMORY = 2**30


def write_examples(folder):
    import torch

    module = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2))
    extras = [argparse.Namespace(path=Path("a")), np.ones((2, 2)), np.float64(1), torch.ones(3, 2).bfloat16().T]
    for index, content in enumerate([{"state_dict": module.state_dict(), "extras": extras}, module, extras]):
        for protocol in (2, 4, 5):
            stem = Path(folder, f"{index}-{protocol}")
            torch.save(content, f"{stem}-zip.pt", pickle_protocol=protocol)
            torch.save(content, f"{stem}-legacy.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
            Path(f"{stem}-plain.pt").write_bytes(pickle.dumps(content, protocol))


def operations(content):
    """Each pickle operation's bytes, and then what follows the pickles."""
    stream, starts = io.BytesIO(content), [0]
    with contextlib.suppress(ValueError):
        while True:
            starts += [start for _, _, start in pickletools.genops(stream)]
    return [content[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]


def damaged(content, rng, by_operation):
    """Whole operations are exchanged too, since most changes of bytes end the reading at once."""
    parts = operations(content) if by_operation else [bytes([byte]) for byte in content]
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        place, other = rng.randrange(len(parts)), rng.randrange(len(parts))
        alike = [part for part in parts if part[:1] == parts[place][:1]]
        extreme = pickle.dumps(rng.choice([-1, 0, 2**31 - 1, 2**40, 2**70, 0.5, None, "", ()]), 2)[2:-1]
        run = b"".join(parts[other : other + rng.randint(1, 9)])[:200] * rng.choice([1, 2, 300])
        parts[place] = rng.choice([b"", rng.randbytes(1), b"\xff", parts[other], rng.choice(alike), extreme, run])
    return b"".join(parts)[: rng.randrange(len(content)) if rng.random() < 0.03 else None]


def with_damaged_pickle(content, rng):
    """Under right checksums."""
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(packed, "w") as target:
        for name in source.namelist():
            entry = source.read(name)
            target.writestr(name, damaged(entry, rng, rng.random() < 0.7) if name.endswith(".pkl") else entry)
    return packed.getvalue()


def trials(folder, seed):
    """Yields "read" or "refused" without end. Any other error is a fault, and its file stays as `trial`."""
    rng, path = random.Random(seed), Path(folder, "trial")
    examples = [example.read_bytes() for example in sorted(Path(folder).glob("*.pt"))]
    while True:
        content = rng.choice(examples)
        if not content.startswith(b"PK"):
            path.write_bytes(damaged(content, rng, rng.random() < 0.7))
        elif rng.random() < 0.7:
            path.write_bytes(with_damaged_pickle(content, rng))
        else:
            changed = bytearray(content)
            for _ in range(rng.randint(1, 4)):
                changed[rng.randrange(len(changed))] = rng.choice([0, 255, rng.randrange(256)])
            path.write_bytes(changed)
        try:
            read_torch_file(path, MEMORY // 4)
        except InputError:
            yield "refused"
        else:
            yield "read"


def main(minutes):
    folder = tempfile.mkdtemp()
    # In a process of its own, since PyTorch alone maps more memory than the cap allows.
    writing = "import sys; from tests.torch_files.fuzz import write_examples; write_examples(sys.argv[1])"
    subprocess.run([sys.executable, "-c", writing, folder], check=True)
    print(f"Files in {folder}", flush=True)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    outcomes, slowest, start = collections.Counter(), 0.0, time.monotonic()
    last = start
    for outcome in trials(folder, seed=1):
        outcomes[outcome] += 1
        slowest, last = max(slowest, time.monotonic() - last), time.monotonic()
        if last - start > 60 * minutes:
            break
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{dict(outcomes)}; the slowest took {slowest:.2f} s, and the peak was {peak:.0f} MiB.")


if __name__ == "__main__":
    main(float(sys.argv[1]))
