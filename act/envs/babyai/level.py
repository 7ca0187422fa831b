"""The six kinds of room, on minigrid, and what the agent sees of one in words."""

from contextlib import suppress
from typing import Any

from minigrid.core.roomgrid import RoomGrid
from minigrid.envs.babyai.core import verifier
from minigrid.envs.babyai.core.roomgrid_level import RejectSampling, RoomGridLevel

# act ends an episode at its own limit. minigrid's must only keep the reward above zero.
_NO_LIMIT = 10**9


class Level(RoomGridLevel):
    def __init__(self, kind: str, room_size: int, objects: int) -> None:
        self._kind, self._objects = kind, objects
        columns = 2 if kind == "unlock" else 1
        super().__init__(room_size, _NO_LIMIT, num_rows=1, num_cols=columns)

    def describe(self) -> str:
        """The objects in view, nearest first, then the walls in a straight line."""
        grid, visible = self.gen_obs_grid()
        column, row = grid.width // 2, grid.height - 1
        seen = sorted(
            (row - y + abs(x - column), row - y, x - column, x, y)
            for x in range(grid.width)
            for y in range(grid.height)
            if visible[x, y] and grid.get(x, y) and (x, y) != (column, row)
        )
        things, walls = [], dict[tuple[bool, bool], str]()
        for _, ahead, aside, x, y in seen:
            cell = grid.get(x, y)
            if cell.type != "wall":
                things.append(f"{_name(cell).capitalize()} {_place(ahead, aside)}.")
            elif not (ahead and aside):
                walls.setdefault((ahead > 0, aside > 0), _place(ahead, aside))
        things += [f"Wall {', '.join(walls.values())}."] * bool(walls)
        things += [f"You carry the {_name(self.carrying)}."] if self.carrying else []
        return " ".join(things) or "You see nothing."

    def _gen_grid(self, width: int, height: int) -> None:
        """minigrid's own prints each rejected room to standard output."""
        while True:
            with suppress(RejectSampling, RecursionError):
                RoomGrid._gen_grid(self, width, height)
                self.instrs = self._furnish()
                self.validate_instrs(self.instrs)
                self.mission = self.surface = self.instrs.surface(self)
                return

    def _furnish(self) -> Any:
        """Returns the instruction."""
        self.place_agent(0, 0)
        if self._kind == "unlock":
            door, _ = self.add_door(0, 0, door_idx=0, locked=True)
            self.add_object(0, 0, "key", door.color)
            self.add_distractors(0, 0, self._objects - 1, all_unique=False)
            self.check_objs_reachable()
            return verifier.OpenInstr(verifier.ObjDesc("door"))
        placed = self.add_distractors(0, 0, self._objects, all_unique=False)
        self.check_objs_reachable()
        if _name(placed[0]) == _name(placed[1]):
            raise RejectSampling("an instruction's two objects must differ")
        first, second = (verifier.ObjDesc(one.type, one.color) for one in placed[:2])
        pick, go = verifier.PickupInstr(first), verifier.GoToInstr(second)
        return {
            "goto": go,
            "pickup": pick,
            "putnext": verifier.PutNextInstr(first, second),
            "pickup-then-goto": verifier.BeforeInstr(pick, go),
            "goto-after-pickup": verifier.AfterInstr(go, pick),
        }[self._kind]


def _name(cell: Any) -> str:
    if cell.type != "door":
        return f"{cell.color} {cell.type}"
    state = "open" if cell.is_open else "locked" if cell.is_locked else "closed"
    return f"{state} {cell.color} door"


def _place(ahead: int, aside: int) -> str:
    side = f"{abs(aside)} {'right' if aside > 0 else 'left'}" if aside else ""
    return " ".join(filter(None, (f"{ahead} ahead" if ahead else "", side)))
