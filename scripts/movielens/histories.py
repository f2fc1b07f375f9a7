"""The ratings as each user's set of movies, whatever the stars, and how well a list of movies recalls them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from training.rows import ABSENT, Rows, in_batches

from movielens.ratings import is_held_out


class Histories(NamedTuple):
    """`train` and `held_out` have a line of movies for each user, padded with `ABSENT`."""

    train: np.ndarray
    held_out: np.ndarray
    titles: list[str]  # by movie


def from_frame(frame: pd.DataFrame) -> Histories:
    (users, names), (movies, _) = pd.factorize(frame.userId), pd.factorize(frame.movieId)
    held_out, firsts = is_held_out(frame), frame.drop_duplicates("movieId")
    train, test = (_by_user(users[rows], movies[rows], len(names)) for rows in (~held_out, held_out))
    return Histories(train, test, [str(title) for title in firsts.title.fillna("(no title)")])


def _by_user(users: np.ndarray, movies: np.ndarray, count: int) -> np.ndarray:
    columns = pd.Series(users).groupby(users).cumcount().to_numpy()
    lines = np.full((count, columns.max() + 1), ABSENT)
    lines[users, columns] = movies
    return lines


def guessing_games(train: np.ndarray, shown: float, batch_size: int, epochs: int, seed: int) -> Iterator[Rows]:
    """A user's movies are the `targets`. Each epoch draws anew the share of them that is the `history`."""
    random = np.random.default_rng(seed)
    for _ in range(epochs):
        movies = random.permutation(train)
        history = np.where(random.random(movies.shape, np.float32) < shown, movies, ABSENT)
        yield from in_batches([{"history": history, "targets": movies}], batch_size)


def most_popular(data: Histories, k: int) -> np.ndarray:
    """For each user, the `k` movies with the most training ratings, among those that the user has not rated."""
    ranking = np.argsort(-np.bincount(data.train[data.train != ABSENT], minlength=len(data.titles)), kind="stable")
    return np.stack([ranking[~np.isin(ranking, seen)][:k] for seen in data.train])


def recall(recommended: np.ndarray, held_out: np.ndarray) -> float:
    """The mean, over the users who have held-out movies, of the share of those that were recommended."""
    wanted = [movies[movies != ABSENT] for movies in held_out]
    return float(np.mean([np.isin(own, found).mean() for own, found in zip(wanted, recommended) if len(own)]))
