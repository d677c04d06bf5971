"""TextWorldExpress's CookingWorld as a task for `turnout rollout` and `turnout trial`, with a rule-based teacher.

The player reads a recipe, finds the food, cuts and cooks it, and eats the meal. It needs `textworld-express` and Java.
A state holds only the game's own text, and two things to remember: the recipe, and the rooms that were searched.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from textworld_express import TextWorldExpressEnv

MAX_STEPS = 50
FOLDS = ("train", "dev", "test")  # The game's own splits: seeds from 0, from 10,000 and from 20,000.
SEEDS_IN_A_FOLD = 10_000
FAILED = re.compile(r"You can't|already (open|closed)|too much|not possible|Unknown action", re.IGNORECASE)
CUTS = {"slice": "sliced", "dice": "diced", "chop": "chopped"}
HEATS = {"fry": "fried", "roast": "roasted", "grill": "grilled"}
APPLIANCES = {"fry": ("stove",), "roast": ("oven",), "grill": ("barbeque", "toaster")}
Exits = dict[str, str | None]  # By direction: the room that lies there, or None behind a door that was never opened.


class ThreeRooms:
    rooms, ingredients, distractors = 3, 2, 2

    def __init__(self) -> None:
        self._game = TextWorldExpressEnv(envStepLimit=10 * MAX_STEPS)

    def reset(self, seed: int) -> tuple[dict[str, Any], dict[str, Any]]:
        settings = (
            f"numLocations={self.rooms},numIngredients={self.ingredients},numDistractorItems={self.distractors},"
            "includeDoors=1,limitInventorySize=1"
        )
        fold = FOLDS[seed // SEEDS_IN_A_FOLD]
        _, shown = self._game.reset(seed=seed, gameFold=fold, gameName="cookingworld", gameParams=settings)
        self._player, self._steps = Player(), 0
        self._player.see(shown)
        return self._request(last_step=None), {}

    def step(self, answers: Mapping[str, str]) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        result, reward, _, shown = self._game.step(answers["action"])
        self._player.see(shown)
        self._steps += 1
        info = {"is_success": shown["tasksuccess"], "is_error": bool(FAILED.search(result))}
        request = self._request({"action": answers["action"], "result": result.strip()})
        return request, reward, shown["tasksuccess"] or shown["taskfailure"], self._steps >= MAX_STEPS, info

    def teacher(self) -> dict[str, str]:
        return {"action": next(action for action in self._player.plans() if action in self._player.actions)}

    def _request(self, last_step: dict[str, str] | None) -> dict[str, Any]:
        player = self._player
        state = {
            "room": player.look,
            "inventory": player.inventory,
            "recipe": player.recipe,
            "searched": player.searched,
            "last_step": last_step,
        }
        action = {"type": "choice", "instructions": "What should the player do next?"}
        return {"state": state, "questions": {"action": action | {"criteria": dict.fromkeys(player.actions)}}}


class SixRooms(ThreeRooms):
    rooms, ingredients, distractors = 6, 3, 5


class Player:
    """What has been seen so far, and what an expert would do with only that."""

    def __init__(self) -> None:
        self.recipe: str | None = None
        self.searched: list[str] = []  # Rooms in which no container was left shut.
        self._actions_in: dict[str, list[str]] = {}  # By room, at the last visit.
        self._exits: dict[str, Exits] = {}

    def see(self, shown: Mapping[str, Any]) -> None:
        self.look, self.inventory = shown["look"].strip(), shown["inventory"].strip()
        self.actions: list[str] = sorted(set(shown["validActions"]))
        self.room: str = re.findall(r"You are in the ([^.]+)\.", self.look)[0]
        if "Directions:" in shown["observation"]:
            self.recipe = shown["observation"].strip()
        self._actions_in[self.room] = self.actions
        exits = self._exits.setdefault(self.room, {})
        for direction, room in re.findall(r"[Tt]o the (\w+) you see (?:the ([^.]+)|a closed)", self.look):
            exits[direction.lower()] = room or exits.get(direction.lower())
        if not self._shut_containers() and self.room not in self.searched:
            self.searched.append(self.room)

    def plans(self) -> Iterator[str]:
        """Actions from the best to the worst. Some of them may not be possible here."""
        yield "eat meal"
        if self.recipe is None:
            yield "read cookbook"
            yield from self._go_to(lambda room: "read cookbook" in self._actions_in.get(room, ()))
        else:
            yield from self._follow(self.recipe)
        yield "look around"

    def _follow(self, recipe: str) -> Iterator[str]:
        listed, directions = recipe.split("Ingredients:")[1].split("Directions:")
        foods = [line.strip() for line in listed.strip().splitlines()]
        held = [line.strip() for line in self.inventory.splitlines()[1:] if "currently empty" not in line]
        to_do = [
            (verb, food)
            for verb, food in re.findall(r"(\w+) the (.+)", directions)
            if not any(item.endswith(food) and (CUTS | HEATS)[verb] in item for item in held)
        ]
        needed = foods + ["knife"] * any(verb in CUTS for verb, _ in to_do)
        missing = [thing for thing in needed if not any(item.endswith(thing) for item in held)]

        for thing in missing:
            if f"take {thing}" in self.actions:
                yield from self._make_room(held, needed)
                yield f"take {thing}"
        for verb, food in to_do:
            if food not in missing:
                yield from [f"cook {food} in {it}" for it in APPLIANCES[verb]] if verb in HEATS else [f"{verb} {food}"]
        if missing:
            yield from self._find([f"take {thing}" for thing in missing])
        for verb, _ in to_do:
            yield from self._find([f"examine {appliance}" for appliance in APPLIANCES.get(verb, ())], in_the_open=True)
        yield from self._go_to(lambda room: room == "kitchen")
        yield "prepare meal"

    def _make_room(self, held: list[str], needed: list[str]) -> Iterator[str]:
        if len(held) >= int(re.findall(r"\d+", self.inventory)[0]):
            for action in self.actions:
                if action.startswith("put ") and not any(action.startswith(f"put {thing} in") for thing in needed):
                    yield action

    def _find(self, signs: list[str], in_the_open: bool = False) -> Iterator[str]:
        """Towards a room in which one of these actions is possible, searching for it if none is known."""
        yield from self._go_to(lambda room: any(sign in self._actions_in.get(room, ()) for sign in signs))
        if not in_the_open:
            yield from (f"open {container}" for container in self._shut_containers())
        yield from (f"open door to {way}" for way, room in sorted(self._exits[self.room].items()) if room is None)
        done = self._exits if in_the_open else self.searched
        yield from self._go_to(lambda room: room not in done or None in self._exits[room].values())

    def _go_to(self, is_wanted: Callable[[str], bool]) -> Iterator[str]:
        """The first action on the shortest known way to such a room, if that is not this one."""
        queue, seen = deque([(self.room, "")]), {self.room}
        while queue:
            room, first_way = queue.popleft()
            if is_wanted(room):
                if first_way:
                    is_shut = f"{first_way} you see a closed" in self.look.lower()
                    yield f"open door to {first_way}" if is_shut else f"move {first_way}"
                return
            for way, next_room in sorted(self._exits.get(room, {}).items()):
                if next_room and next_room not in seen:
                    seen.add(next_room)
                    queue.append((next_room, first_way or way))

    def _shut_containers(self) -> list[str]:
        return re.findall(r"\ban? ([a-z ]+?) that is closed", self.look)
