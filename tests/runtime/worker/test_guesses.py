"""Which tokens are guessed to come next."""

import torch

from aitune_triton.runtime.worker.guesses import Guesser


def guesses(prompt, reply):
    """Returns the ids guessed after each token of the reply, and checks that positions count on."""
    guesser, found = Guesser({"ids": torch.tensor([prompt]), "positions": torch.arange(len(prompt))[None]}), []
    for place, token in enumerate(reply, len(prompt)):
        guesser.follow({"ids": torch.tensor([[token]]), "positions": torch.tensor([[place]])})
        guess = guesser.guess(3)
        assert guess is None or guess["positions"].tolist() == [[place + 1, place + 2, place + 3]]
        found.append(guess and guess["ids"][0].tolist())
    return found


def test_a_text_goes_on_as_it_last_did_after_the_same_three_tokens():
    assert guesses([5, 1, 2, 3, 9, 9, 1, 2, 3, 7, 8, 6, 0], [1, 2, 3, 7]) == [None, None, [7, 8, 6], [8, 6, 0]]


def test_a_short_cycle_is_repeated():
    assert guesses([4, 2, 4, 2], [4]) == [[2, 4, 2]]


def test_guesses_stop_after_three_misses_until_one_would_have_been_right():
    reply = [1, 2, 3, 10, 1, 2, 3, 11, 1, 2, 3, 12, 1, 2, 3, 12, 1]
    made = [place for place, guess in enumerate(guesses([1, 2, 3, 9], reply)) if guess]
    assert made == [2, 6, 10, 15, 16]


def test_ids_that_count_on_by_chance_are_not_taken_for_positions_for_good():
    assert guesses([1], [2, 3, 4, 1, 2, 3]) == [*[None] * 5, [4, 1, 2]]
