"""Inputs that the tests share with the script that records transformers' outputs."""

import numpy as np

TEXTS = ["a banana bread", "é", "to be or not"]
PARAGRAPH = (
    "The harbour board met on Monday to discuss the delayed repairs. The eastern pier has been "
    "closed since the storm in March. Fishermen say they have lost a third of their income. The "
    "board promised to publish a new timetable next week. Nobody from the ministry attended the "
    "meeting. Several residents left early in protest. The next meeting is on 4 May."
)
ARTICLES = [PARAGRAPH, "The river rose all night, and by morning the school was a shelter."]


def logits():
    """Returns rows [4, 300] from flat to peaked, with some tokens banned."""
    rows = np.random.RandomState(0).normal(size=(4, 300)) * [[0.5], [1.5], [3], [9]]
    rows[:, ::7] = -np.inf
    return rows.astype(np.float32)
