"""Which gradient each image uses in the auto attack's next round, and when it has converged."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float

from jaxpure.attacks.catalogue import Stage
from jaxpure.evaluation.attack_progress import HostPoints, RaceProgress, Rows, RowValues
from jaxpure.evaluation.procedures.lineup import Lineup

_WORTH_A_TURN = 0.75
"""A gradient gets a turn if its decrease in margin in the race is at least this share of the winner's."""
_LADDER_BONUS = 2
"""Another gradient must beat a chain's first rung by this factor, since the later rungs do better than the first."""
_FAILED, _DOUBTFUL = 2, 6
"""Thresholds on the race's best decrease in margin, over a random perturbation's. A true gradient far exceeds both."""
_STALL, _NEAR_BOUNDARY = 0.02, 0.25
"""A round stalls if it lowers the margin by less than these shares of the decrease so far and of the margin left."""
_PATIENCE = 2
_PROMISING = 0.15
"""A restart continues if its first round ends near the lowest margin, within this share of the decrease so far."""
SECOND_ROUND_SCALE, _NEW_TURN_SCALE = 0.5, 0.25
_SHORTEST_DECAY = 8
"""The steps shrink with the iterations that are left, but not in an attack too short to reach the ball's surface."""


@dataclasses.dataclass(frozen=True)
class Turns:
    """Schedules each image's gradients. A gradient keeps its turn while the margin decreases.

    A round that stalls halves the steps, and two stalls in a row pass the turn to the next gradient. The race's winner
    also restarts from the clean image toward each likely wrong class, and a restart that lowers the margin reopens the
    queue. If the winner is the exact or the one-step gradient, it restarts at the end of its own turn, so that a
    chain's expensive rungs refine the best start. Any other winner restarts at the end of the queue.
    """

    lineup: Lineup
    most_restarts: int

    def before_race(self, points: HostPoints, margins: RowValues) -> RaceProgress:
        """The state of images that have these margins, and that no gradient has moved yet."""
        count, width = len(points), max(len(self.lineup.contenders), 1)
        return RaceProgress(
            clean_margin=margins,
            path=points,
            path_margin=margins.copy(),
            falls=np.zeros((count, width)),
            misled=np.ones(count, bool),
            queue=np.full((count, width), -1),
            turn=np.zeros(count, int),
            gradient=np.full(count, -1),
            next_round=np.ones(count, int),
            scale=np.full(count, SECOND_ROUND_SCALE),
            stalls=np.zeros(count, int),
            restarts=np.zeros(count, int),
            restarting=np.zeros(count, bool),
            trial=np.zeros_like(points),
            trial_margin=np.full(count, np.inf),
            calls=np.zeros(count),
        )

    def takes_part(self, race: RaceProgress, stage: Stage, *, is_last: bool) -> Bool[np.ndarray, " batch"]:
        """The images that run the stage if they are not broken. The last stage is the long black-box search."""
        if stage.rank == 0:
            return (race.falls[:, 0] <= 0) | self.lineup.always_races(stage)
        if stage.search.gradient_passes:
            return (race.gradient == self.lineup.names.index(stage.name)) & (race.next_round == stage.rank)
        if not is_last:
            return ~race.misled
        if np.isinf(self.lineup.cap):
            return race.misled
        return (race.path_margin >= race.clean_margin) & (race.calls <= self.lineup.cap / 2)

    @property
    def needs_controls(self) -> bool:
        """Whether anything that the caps allow depends on how the gradients compare with random perturbations."""
        lineup = self.lineup
        if np.isinf(lineup.cap):
            return True
        has_rounds = "spsa" in lineup.names and len(lineup.round_iterations) > 1
        return has_rounds and lineup.fits(lineup.names.index("spsa"), 1, lineup.calls(0, 0))

    def after_race(self, race: RaceProgress, rows: Rows, chance: RowValues) -> None:
        """Queue each image's gradients. `chance` is how far a random perturbation changes its margin."""
        race.misled[rows] = race.falls[rows].max(1) <= _FAILED * chance
        race.calls[rows] = self.lineup.calls(0, 0)
        for row, own_chance in zip(rows, chance, strict=True):
            queue = self._queue(race.falls[row], own_chance)
            race.queue[row, : len(queue)] = queue
            self._choose(race, row)

    def _queue(self, falls: Float[np.ndarray, " gradients"], chance: float) -> list[int]:
        names, rungs, best = self.lineup.names, len(self.lineup.ladder), falls.max()
        ranked = falls.copy()
        ranked[:rungs] = _LADDER_BONUS * falls[0]
        worth = (ranked > 0) & (ranked >= _WORTH_A_TURN * ranked.max()) | (np.arange(len(falls)) < rungs)
        queue = [int(index) for index in np.argsort(-ranked, kind="stable") if worth[index]]
        if "spsa" not in names or names.index("spsa") in queue:
            return queue
        if best <= _FAILED * chance:
            return [names.index("spsa"), *queue]
        if np.isinf(self.lineup.cap) or names[queue[0]] in ("bpda", "classifier") or best <= _DOUBTFUL * chance:
            return [*queue, names.index("spsa")]
        return queue

    def after_round(self, race: RaceProgress, stage: Stage, rows: Rows, points: HostPoints, margins: RowValues) -> Rows:
        """Record a round's results, and choose the next round. Return the rows whose velocity must be reset."""
        restarted, decrease = race.restarting[rows], race.path_margin[rows] - margins
        race.path[rows[decrease > 0]] = points[decrease > 0]
        race.path_margin[rows] = lowest = np.minimum(race.path_margin[rows], margins)
        whole_decrease = race.clean_margin[rows] - lowest
        least_decrease = np.minimum(_STALL * whole_decrease, _NEAR_BOUNDARY * abs(lowest))
        stalled = decrease <= least_decrease

        # A restart that is behind continues for as long as two more such rounds would catch up.
        before, gap = race.trial_margin[rows], margins - lowest
        catches_up = before > margins + np.maximum(gap / 2, least_decrease)
        is_promising = restarted & stalled & np.where(np.isinf(before), gap <= _PROMISING * whole_decrease, catches_up)
        race.trial[rows[is_promising]] = points[is_promising]
        race.trial_margin[rows] = np.where(is_promising, margins, np.inf)
        race.restarts[rows] += restarted & ~is_promising

        race.calls[rows] += self.lineup.calls_of(stage)
        race.next_round[rows] += 1
        race.stalls[rows] = np.where(stalled & ~restarted, race.stalls[rows] + 1, 0)
        race.scale[rows[stalled & ~restarted]] /= 2

        passes_turn, reopens = race.stalls[rows] >= _PATIENCE, restarted & ~stalled
        race.turn[rows[passes_turn]] += 1
        race.turn[rows[reopens]] = 0
        race.stalls[rows[passes_turn]] = 0
        race.scale[rows[passes_turn]] = _NEW_TURN_SCALE
        race.scale[rows[reopens]] = SECOND_ROUND_SCALE
        for row in rows:
            self._choose(race, row)
        is_rung = self.lineup.names.index(stage.name) < len(self.lineup.ladder)
        return rows[passes_turn & (not is_rung)]

    def _choose(self, race: RaceProgress, row: int) -> None:
        """Set the image's next gradient: the first one in turn that fits its cap, or else the winner, for a restart."""
        lineup, round, calls = self.lineup, race.next_round[row], race.calls[row]
        queue = [index for index in race.queue[row] if index >= 0]
        race.gradient[row], race.restarting[row] = -1, False
        if not queue or round == len(lineup.round_iterations):
            return
        winner, has_targets = queue[0], race.restarts[row] < self.most_restarts
        is_true = lineup.names[winner] in ("one-step", "smoothed", "exact")
        restarts_now = is_true and has_targets and race.turn[row] == 1 and lineup.fits(winner, round, calls)
        while not restarts_now and race.turn[row] < len(queue) and not lineup.fits(queue[race.turn[row]], round, calls):
            race.turn[row] += 1
            race.stalls[row] = 0
        if race.turn[row] < len(queue) and not restarts_now:
            race.gradient[row] = queue[race.turn[row]]
        elif has_targets and lineup.fits(winner, round, calls, reserving=False):
            race.gradient[row], race.restarting[row] = winner, True
        left = sum(lineup.round_iterations[round:])
        race.scale[row] = min(race.scale[row], max(left, _SHORTEST_DECAY) / sum(lineup.round_iterations))
