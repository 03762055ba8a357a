import pytest

from twinpool.proto.settings import EngineSettings
from twinpool.workers.calibration import time_steps


@pytest.mark.parametrize(("num_blocks", "max_model_len"), [(1, 2), (1, 512), (7, 64), (999, 8192)])
def test_warm_up_steps_stay_within_the_cache_and_the_context(num_blocks, max_model_len):
    plans = []
    timings = time_steps(plans.append, EngineSettings(max_model_len=max_model_len), num_blocks)
    assert [work for work, _ in timings] == [plan.work for plan in plans] != []
    for chunk in (chunk for plan in plans for chunk in plan.chunks):
        end = chunk.start + len(chunk.token_ids)
        assert chunk.start < end <= min(max_model_len, 16 * len(chunk.block_ids))
        assert max(chunk.block_ids) < num_blocks
