"""The suffix cache as its definition reads: count substrings by looking at all of them."""

import math

from hvd.cache.features import classify_tokens


def count(sequences, string):
    return len(ends(sequences, string))


def ends(sequences, string):
    return [
        (number, end)
        for number, sequence in enumerate(sequences)
        for end in range(len(string), len(sequence) + 1)
        if sequence[end - len(string) : end] == string
    ]


def best_next(sequences, string):
    """The most frequent next token; among equals, the latest."""
    following = [sequences[n][end] for n, end in ends(sequences, string) if end < len(sequences[n])]
    return max(reversed(following), key=following.count, default=None)


def grow(sequences, string, settings):
    most = min(
        settings.max_draft_tokens, math.floor(settings.factor * len(string) + settings.offset)
    )
    draft, probability, score = [], 1.0, 0.0
    while len(draft) < most and len(string) < settings.max_depth:
        token = best_next(sequences, string)
        if token is None:
            break
        probability *= count(sequences, [*string, token]) / count(sequences, string)
        if probability < settings.min_probability:
            break
        string = [*string, token]
        draft.append(token)
        score += probability
    return score, draft


class NaiveCache:
    def __init__(self, settings):
        self.settings = settings
        self.outputs = []

    def look_up(self, prompt, output):
        """The score, the draft and the length of the match."""
        context = prompt + output
        best = (0.0, [], 0)
        for sequences in ([context], [*self.outputs, output]):
            for match in range(min(len(context), self.settings.max_depth - 1), 0, -1):
                score, draft = grow(sequences, context[-match:], self.settings)
                if score > best[0]:
                    best = (score, draft, match)
        return best

    def finish(self, output):
        self.outputs.append(output)
        if sum(map(len, self.outputs)) > self.settings.max_tokens:
            while sum(map(len, self.outputs)) > self.settings.max_tokens * 3 // 4:
                self.outputs.pop(0)


CLASSES = classify_tokens([" ", "\n", "(", ",", "word", ".", "x", "y"])


def repetitive(rng, length, alphabet, earlier=()):
    """Random tokens, mixed with copies of what came before."""
    tokens = list(earlier)
    while len(tokens) < len(earlier) + length:
        if tokens and rng.random() < 0.3:
            start = rng.randrange(len(tokens))
            tokens += tokens[start : start + rng.randint(2, 90)]
        else:
            tokens.append(rng.randrange(alphabet))
    return tokens[len(earlier) :][:length]
