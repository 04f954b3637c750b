"""Small tasks that need no download: short messages, put together from phrases of our own."""

import csv
import random
import re
from pathlib import Path

from workloads.base import Demo

SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PER_CLASS = 30
OPENINGS = ("", "", "", "Hello, ", "Hi there, ", "Quick question: ", "Sorry, ")
CLOSINGS = ("", "", ".", " please", ", thanks")

TASKS = {
    "shop": {
        "delivery": [
            "{where is|when will I get|can you track} my {parcel|order|package}",
            "my {parcel|order|package} {has not arrived|is late|never came}",
            "has {it|my order|the parcel} been {sent|shipped|dispatched}",
            "how long does {shipping|delivery|the courier} take to {Leeds|an island|my office}",
            "I am still waiting for {what I ordered|a box|the goods} from {Monday|last week}",
        ],
        "refund": [
            "I {want|would like|need} {a refund|my money back} for {the shoes|this order|the lamp}",
            "how do I {return|send back} {the shoes|a jacket|this lamp}",
            "{this shirt|it} {arrived torn|does not fit|is the wrong colour}, take it back",
            "you charged me {twice|too much}, {pay it back|refund the difference}",
            "what is your {policy on returns|refund policy} for {sale items|gifts}",
        ],
        "password": [
            "I {forgot|have lost|need to reset} my {password|login|passcode}",
            "{I cannot|it will not let me} {log in|sign in} to {my account|the app|the site}",
            "my account is {locked|blocked} after {three tries|a typo}",
            "the {reset link|login code} {has expired|never reached my email}",
            "where can I {change|update|choose} my {password|security question}",
        ],
    },
    "home": {
        "lights": [
            "{turn on|switch off|dim} the {kitchen|bedroom|hall} {lights|lamp}",
            "make the {kitchen|bedroom|hall} {brighter|darker}",
            "{lights out|all lamps on|less light} {upstairs|in the garden}",
            "I cannot see {a thing|my book}, {switch on a lamp|more light}",
        ],
        "heating": [
            "set the {heating|thermostat} to {18|20|22} degrees",
            "it is too {cold|hot|chilly} in {here|the bedroom|the house}",
            "{warm up|cool down} the {flat|living room} {before I get back|a little}",
            "{turn|put} the {radiators|boiler|air conditioning} {on|off|down}",
        ],
        "music": [
            "{play|put on} some {jazz|piano music|rock} {now|in the kitchen}",
            "{skip|pause|repeat} this {song|track|album}",
            "turn the {radio|volume|speakers} {up|down|off}",
            "I {want to hear|feel like} {my playlist|something to dance to|the blues}",
        ],
        "alarm": [
            "{wake me up|set an alarm} at {six|7:30|eight} {tomorrow|on Monday}",
            "{cancel|snooze|change} my {morning|early|weekday} alarm",
            "{ring|buzz|get me up} in {ten minutes|an hour|time for work}",
            "what time is my {alarm|wake-up call} set for",
        ],
    },
    "travel": {
        "flight": [
            "{book|find|I need} a {flight|plane ticket} to {Lisbon|Osaka|Nairobi}",
            "when does the {next|last|first} {plane|flight} to {Oslo|Lima} leave",
            "{change|cancel|check in for} my flight {home|on Friday}",
            "can I {fly|get a window seat} {direct|overnight} to {Rome|Delhi}",
        ],
        "hotel": [
            "{reserve|find|I need} a {hotel|double room} in {Lisbon|Osaka|Nairobi}",
            "is there {a room|somewhere to stay} near the {beach|station|old town}",
            "does the {hotel|guest house} have {breakfast|parking|a pool}",
            "{two nights|a week} at {an inn|a hostel} for {three people|a family}",
        ],
        "luggage": [
            "my {suitcase|bag|luggage} {is missing|was damaged|did not come off the plane}",
            "how {heavy|large} can my {suitcase|cabin bag|hand luggage} be",
            "what does {an extra bag|excess baggage} cost",
            "may I {bring|check in} {skis|a guitar|two cases}",
        ],
    },
}
"""Each class's patterns. A text takes one of the choices in each pair of braces."""
UNSEEN = {
    "discount": [
        "my {discount code|voucher|coupon} {does not work|has expired|was refused}",
        "{do you have|can I get} a {discount code|voucher|coupon} for {students|new customers}",
    ],
    "opening_hours": [
        "{when|what time} does the {shop|store|branch} {open|close} {today|on Sunday}",
        "is the {shop|store|branch} open {late|on holidays|at the weekend}",
    ],
}
"""Classes that the first task lacks at first."""


def write_demo(folder: Path) -> Demo:
    """Write each task as a CSV file with a split column."""
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for task, classes in TASKS.items():
        with (folder / f"{task}.csv").open("w", newline="", encoding="utf-8") as file:
            (writer := csv.writer(file)).writerow(["text", "label", "split"])
            for label, patterns in classes.items():
                for number, text in enumerate(write_texts(patterns, PER_CLASS, rng)):
                    writer.writerow([text, label, "test" if number % 5 == 4 else "train"])
    (example := folder / "example.txt").write_text("Where is my parcel?\n")
    unseen = {
        label: list(map(str.encode, write_texts(patterns, PER_CLASS, rng)))
        for label, patterns in UNSEEN.items()
    }
    return Demo(
        {"backbone": SMALL_ENCODER},
        {task: folder / f"{task}.csv" for task in TASKS},
        example,
        unseen,
    )


def write_texts(patterns: list[str], count: int, rng: random.Random) -> list[str]:
    """Return this many different texts of one class."""
    texts: dict[str, None] = {}
    while len(texts) < count:
        body = re.sub(
            r"{(.*?)}", lambda found: rng.choice(found[1].split("|")), rng.choice(patterns)
        )
        texts[rng.choice(OPENINGS) + body + rng.choice(CLOSINGS)] = None
    return list(texts)


def reference_texts() -> list[str]:
    """Return some texts of every class, to find the middle of an encoder's space by."""
    rng = random.Random(0)
    classes = [patterns for own in (*TASKS.values(), UNSEEN) for patterns in own.values()]
    return [text for patterns in classes for text in write_texts(patterns, 10, rng)]
