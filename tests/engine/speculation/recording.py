"""A record of what runners draft. Wrong drafts never show in the output."""

from pdserve.engine.sampling.sampler import Sampler


def on_drafts(patch, report):
    """Has every runner call `report(seed, position, drafts)` for each row that drafts."""
    sample = Sampler.sample

    def reporting(sampler, hidden, rows, slots, out, wait, drafts=None):
        for row, (slot, count) in enumerate(zip(slots, drafts.counts, strict=True) if drafts else ()):
            if count:
                position = int(rows[1].view(len(out), -1)[row, 0])
                report(int(sampler._table.seed[slot]), position, drafts.tokens[row, :count].tolist())
        return sample(sampler, hidden, rows, slots, out, wait, drafts)

    patch(Sampler, "sample", reporting)
