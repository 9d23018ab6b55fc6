"""Jobs for `benchmarks.turns`, whose processes import them by name."""

import os
import time


def noting(log, name, seconds, timer):
    def note(what):
        with log.open("a") as file:
            print(name, what, file=file)

    time.sleep(seconds)
    note("compiled")
    timer(lambda: note("works"))
    return name


def failing(timer):
    raise ValueError("no kernel")


def dying(timer):
    os._exit(1)
