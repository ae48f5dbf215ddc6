"""Load the user's prior probability maps."""

from ...core.errors import InputError
from ...io.maps import load_map
from ..pipeline import PRIORS, PipelineState, Stage


class UserPriors(Stage, kind="given priors"):
    """Sets the scan's priors from `count` maps, which are saved as files."""

    order = PRIORS

    count: int

    def run(self, state: PipelineState) -> None:
        prior_inputs, volume = state.inputs["priors"], state.scan.volume
        if len(prior_inputs) != self.count:
            raise InputError(
                f"The model needs {self.count} prior maps, not {len(prior_inputs)}."
            )
        maps = [
            load_map(prior, volume, f"prior {i}", nearest=False)
            for i, prior in enumerate(prior_inputs, 1)
        ]
        notes = [note for _, map_notes in maps for note in map_notes]
        state.update_scan(*notes, priors=tuple(array for array, _ in maps))
