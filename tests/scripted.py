"""A drafter that knows the answer, or a wrong one."""

from hvd import Decoder
from hvd.base.tree import Tree


class Scripted:
    """It always proposes the next 8 tokens of a script."""

    taps, reads_predictions = (), False

    def __init__(self, prompt, script):
        self.whole = prompt + script

    def open(self, rows, successors, learns):
        return self

    def start(self, row, prefixes=()):
        pass

    def prefixes(self, row):
        return ()

    def propose(self, requests):
        return {row: self._chain(request) for row, request in requests.items()}

    def observe(self, row, block, scores, path, predictions):
        pass

    def _chain(self, request):
        draft = self.whole[len(request.tokens) :][: min(8, request.room)]
        return Tree.chain(request.tokens[-1], draft, "drafter", [1.0] * len(draft))


def scripted(model, prompt, script, tokenizer=None, method="drafter", **options):
    decoder = Decoder(model, tokenizer, method=method, **options)
    decoder._runtime.fallback = Scripted(prompt, script)
    return decoder
