"""A record of what runners draft. Wrong drafts never show in the output."""

from pdserve.engine.speculation.verifier import SpeculativeRunner


def on_drafts(patch, report):
    """Has every runner call `report(seed, position, drafts)` for each row that drafts."""
    accept = SpeculativeRunner._accept

    def reporting(runner, slots, counts, shape):
        tokens, _, positions = (x[: shape.tokens].view(shape.chunks, -1).tolist() for x in runner._verified)
        for row, (slot, count) in enumerate(zip(slots, counts, strict=True)):
            if count:
                report(int(runner._table.seed[slot]), positions[row][0] + 1, tokens[row][1 : count + 1])
        return accept(runner, slots, counts, shape)

    patch(SpeculativeRunner, "_accept", reporting)
