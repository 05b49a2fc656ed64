"""Writes this folder's two tables. Every row is made up."""

from pathlib import Path

import numpy as np
import pandas as pd

HERE, rng = Path(__file__).parent, np.random.default_rng(0)

site = rng.choice(["north", "south", "coast"], 400, p=[0.5, 0.3, 0.2])
age = rng.integers(30, 70, 400) + 15 * (site == "coast")
marker, smoker = rng.uniform(0, 9, 400).round(2), rng.choice(["never", "former", "current"], 400)
risk = 0.04 * (age - 50) + 0.6 * (marker - 4.5) + (smoker == "current")
relapse = np.where(risk + rng.normal(0, 0.5, 400) > 0, "yes", "no")
days = np.round(20 + 4 * risk + rng.normal(0, 1.5, 400)).astype(int)
patients = {"site": site, "age": age, "marker": marker, "smoker": smoker, "relapse": relapse, "days": days}
pd.DataFrame(patients).to_csv(HERE / "patients.csv", index=False)

WORDS = {"good": ["wonderful", "excellent", "a delight", "superb"], "bad": ["awful", "broken", "a waste", "terrible"]}
THINGS = ["The kettle", "This lamp", "The book", "Our tent", "The chair", "This radio"]
verdicts = rng.choice(list(WORDS), 120)
texts = [f"{rng.choice(THINGS)} is {rng.choice(WORDS[verdict])}." for verdict in verdicts]
pd.DataFrame({"text": texts, "verdict": verdicts}).to_csv(HERE / "reviews.csv", index=False)
