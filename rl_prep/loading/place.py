"""A loader's place in its run, and the rules by which iterating, `set_epoch` and a loaded state move it."""

from dataclasses import dataclass, replace

_MOST_LOOKS = 8  # more iterations of one batch in a row are the run's own steps


@dataclass
class Place:
    """After a state was loaded, an iteration that is left after one batch only looked, and the next takes it back."""

    epoch: int = 0
    batch: int = 0  # how many of the epoch's batches have been handed over
    continues: bool = True  # whether a new iteration goes on from here, or starts the next epoch
    restored: int | None = None  # the global batch size of a loaded state, until the run moves on from it
    jumps: int = 0  # counts the changes after which the batches that were made ahead are of no use
    before_look: "Place | None" = None  # where the latest iteration began, while it may still be only a look
    looks: int = 0

    def jump(self, epoch: int, batch: int) -> None:
        self.epoch, self.batch, self.continues, self.before_look = epoch, batch, True, None
        self.jumps += 1

    def _take_back_look(self) -> None:
        if before := self.before_look:
            self.jump(before.epoch, before.batch)
            self.continues, self.restored, self.looks = before.continues, before.restored, self.looks + 1

    def current_epoch(self, batches: int) -> int:
        place = self.before_look or self
        return place.epoch + (place.batch >= batches)

    def set_epoch(self, epoch: int) -> None:
        self._take_back_look()
        self.jump(epoch, self.batch if self.restored and epoch == self.epoch else 0)

    def restore(self, epoch: int, batch: int, batches: int, global_batch: int) -> None:
        self.jump(epoch, batch)
        self.continues, self.restored, self.looks = batch < batches, global_batch, 0

    def begin(self) -> None:
        self._take_back_look()
        before = replace(self) if self.restored and self.looks < _MOST_LOOKS else None
        if not self.continues:
            self.jump(self.epoch + 1, 0)
        self.before_look = before

    def hand_over(self, epoch: int, number: int) -> None:
        if not self.restored:
            self.before_look = None
        self.epoch, self.batch, self.continues, self.restored = epoch, number + 1, False, None

    def end(self) -> None:
        self.continues, self.before_look = False, None
